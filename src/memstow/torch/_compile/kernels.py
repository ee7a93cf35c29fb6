"""The few kernels that memstow puts in a graph. Each is made of PyTorch's, and keeps their bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from memstow._locks import ProcessLock

GENERATOR_STATE_BYTES = 5056

_generator_lock = ProcessLock()


def dropout_mask(
    sizes: Sequence[int],
    strides: Sequence[int],
    probability: float,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The same draw as dropout's, at one byte an element."""
    mask = torch.empty_strided(sizes, strides, dtype=torch.uint8, device="cpu")
    return mask.bernoulli_(probability, generator=generator)


def dropout_scale(
    mask: Tensor, strides: Sequence[int], dtype: torch.dtype, probability: float
) -> Tensor:
    """What dropout multiplies by."""
    scale = torch.empty_strided(mask.shape, strides, dtype=dtype, device="cpu")
    return scale.copy_(mask).div_(probability)


def safe_softmax(scores: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """Attention's softmax, which gives zeros for a row that is all masked, with no second copy."""
    is_masked = scores.amax(dim, keepdim=True).isneginf()
    weights = torch.softmax(scores, dim, out=out)  # type: ignore[call-overload]
    return weights.masked_fill_(is_masked, 0) if is_masked.any() else weights  # type: ignore[no-any-return]


def recording(draw: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    """Also returns the generator's state from before the draw.

    It draws from a copy, since another thread could move the generator after its state was read.
    """

    def record(*operands: object) -> tuple[Tensor, ...]:
        with _generator_lock():
            generator = torch.default_generator.clone_state()
            state = generator.get_state()
            results = draw(*operands, generator=generator)
            torch.default_generator.set_state(generator.get_state())
        return (results, state) if isinstance(results, Tensor) else (*results, state)

    return record


def replaying(draw: Callable[..., Any]) -> Callable[..., Any]:
    def replay(state: Tensor, *operands: object) -> object:
        return draw(*operands, generator=torch.Generator().set_state(state))

    return replay


OWN = frozenset({dropout_mask, dropout_scale, safe_softmax})
