"""The few kernels that memstow puts in a graph. Each is made of PyTorch's, and keeps their bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from memstow._locks import ProcessLock

_ALIGNMENT = 64

_generator_lock = ProcessLock()


def dropout_mask(
    sizes: Sequence[int],
    strides: Sequence[int],
    probability: float,
    device: torch.device,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The same draw as dropout's, at one byte an element."""
    return blank(sizes, strides, torch.uint8, device).bernoulli_(probability, generator=generator)


def dropout_scale(
    mask: Tensor, strides: Sequence[int], dtype: torch.dtype, probability: float
) -> Tensor:
    """What dropout multiplies by."""
    return blank(mask.shape, strides, dtype, mask.device).copy_(mask).div_(probability)


def safe_softmax(scores: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """Attention's softmax, which gives zeros for a row that is all masked, with no second copy."""
    is_masked = scores.amax(dim, keepdim=True).isneginf()
    weights = torch.softmax(scores, dim, out=out)
    return weights.masked_fill_(is_masked, 0) if is_masked.any() else weights


def blank(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def converted(
    source: Tensor, sizes: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.empty(sizes, dtype=dtype, device=device).copy_(source)


def exact_copy(tensor: Tensor) -> Tensor:
    """With the same strides and alignment, on both of which a kernel's rounding can depend."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    count = tensor.numel() and 1 + sum((size - 1) * stride for size, stride in axes)
    offset = tensor.data_ptr() % _ALIGNMENT // tensor.element_size()
    block = tensor.new_empty(_ALIGNMENT + count)
    block[offset : offset + count] = tensor.as_strided([count], [1])
    return block.as_strided(tensor.shape, tensor.stride(), offset)


def pack_pool_indices(
    indices: Tensor,
    width: int,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """Each index less that of its window's place. The difference is exact though both wrap."""
    rows, columns = (k * d + p for k, d, p in zip(window, dilation, padding, strict=True))
    dtype = torch.int16 if rows * width + columns < 2**15 else torch.int64
    return indices.to(dtype, copy=True).sub_(_window_places(indices, width, stride).to(dtype))


def unpack_pool_indices(packed: Tensor, width: int, stride: Sequence[int]) -> Tensor:
    return packed.to(torch.int64, copy=True).add_(_window_places(packed, width, stride))


def _window_places(pooled: Tensor, width: int, stride: Sequence[int]) -> Tensor:
    rows, columns = (torch.arange(size, device=pooled.device) for size in pooled.shape[-2:])
    return rows[:, None] * (stride[0] * width) + columns * stride[1]


def recording(
    draw: Callable[..., Any], default: torch.Generator
) -> Callable[..., tuple[Tensor, ...]]:
    """Also returns the generator's state from before the draw.

    It draws from a copy, since another thread could move the generator after its state was read.
    """

    def record(*operands: object) -> tuple[Tensor, ...]:
        with _generator_lock():
            generator = default.clone_state()
            state = generator.get_state()
            results = draw(*operands, generator=generator)
            default.set_state(generator.get_state())
        return (results, state) if isinstance(results, Tensor) else (*results, state)

    return record


def replaying(draw: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    def replay(state: Tensor, *operands: object) -> object:
        return draw(*operands, generator=torch.Generator(device).set_state(state))

    return replay


OWN = frozenset(
    {
        blank,
        converted,
        exact_copy,
        dropout_mask,
        dropout_scale,
        pack_pool_indices,
        safe_softmax,
        unpack_pool_indices,
    }
)
