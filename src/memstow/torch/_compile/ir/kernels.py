"""The few kernels that memstow adds to a graph. They call PyTorch's, and are bit-exact."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from memstow.torch._compile import internals

_ALIGNMENT = 64


def dropout_mask(
    sizes: Sequence[int],
    strides: Sequence[int],
    probability: float,
    device: torch.device,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws the same random mask as dropout does, at one byte per element."""
    return blank(sizes, strides, torch.uint8, device).bernoulli_(probability, generator=generator)


def dropout_scale(
    mask: Tensor, strides: Sequence[int], dtype: torch.dtype, probability: float
) -> Tensor:
    """Rebuilds from a mask the tensor that dropout multiplies by."""
    return blank(mask.shape, strides, dtype, mask.device).copy_(mask).div_(probability)


def safe_softmax(scores: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """Attention's softmax, which gives zeros for a row that is all masked, with no second copy."""
    is_masked = scores.amax(dim, keepdim=True).isneginf()
    weights = torch.softmax(scores, dim, out=out)
    return weights.masked_fill_(is_masked, 0) if is_masked.any() else weights


def blank(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """An uninitialized tensor, for an operand of which only the shape is read."""
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def converted(
    source: Tensor, sizes: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A contiguous copy of `source`, broadcast to these sizes and cast to this dtype."""
    return torch.empty(sizes, dtype=dtype, device=device).copy_(source)


def exact_copy(tensor: Tensor) -> Tensor:
    """Copies a tensor with its strides and alignment, which can both affect a kernel's rounding."""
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
    """Stores max pooling's indices relative to their windows, in 16 bits where they fit.

    Both terms may overflow 16 bits, but they wrap alike, so their difference is exact.
    """
    rows, columns = (k * d + p for k, d, p in zip(window, dilation, padding, strict=True))
    dtype = torch.int16 if rows * width + columns < 2**15 else torch.int64
    return indices.to(dtype, copy=True).sub_(_window_places(indices, width, stride).to(dtype))


def unpack_pool_indices(packed: Tensor, width: int, stride: Sequence[int]) -> Tensor:
    return packed.to(torch.int64, copy=True).add_(_window_places(packed, width, stride))


def _window_places(pooled: Tensor, width: int, stride: Sequence[int]) -> Tensor:
    """The flat index at which each pooling window starts, ignoring padding."""
    rows, columns = (torch.arange(size, device=pooled.device) for size in pooled.shape[-2:])
    return rows[:, None] * (stride[0] * width) + columns * stride[1]


def recording(
    draw: Callable[..., Any], rehearse: Callable[..., Any], shared: torch.Generator
) -> Callable[..., tuple[Tensor, ...]]:
    """Wraps a random op so that it also returns the state of the generator that it drew from.

    `rehearse` advances a generator as far as `draw` does. It shows whether another thread has drawn
    in between, which would make the state wrong. The shared generator is never rewound.
    """

    def record(*operands: object) -> tuple[Tensor, ...]:
        private = shared.clone_state()
        state = private.get_state()
        rehearse(*operands, generator=private)
        results = draw(*operands, generator=shared)
        if not torch.equal(shared.get_state(), private.get_state()):
            del results
            seed = torch.empty((), dtype=torch.int64).random_(generator=shared)
            state = private.manual_seed(int(seed)).get_state()
            results = draw(*operands, generator=private)
        return (results, state) if isinstance(results, Tensor) else (*results, state)

    return record


def rehearsal_of(op: object, draw: Callable[..., Any]) -> Callable[..., Any]:
    """The cheapest call that advances a generator as far as `draw` does."""
    if op is not dropout_mask or not _dropout_takes_one_seed():
        return draw
    return lambda sizes, _, *rest, **options: draw([min(1, *sizes, 1)], [1], *rest, **options)


@functools.cache
def _dropout_takes_one_seed() -> bool:
    """With MKL, a mask of any size takes only a seed from PyTorch's generator."""
    generators = torch.Generator(), torch.Generator()
    with internals.real_tensors():
        for size, generator in enumerate(generators, 1):
            dropout_mask([size], [1], 0.5, generator.device, generator=generator)
        return torch.equal(*(generator.get_state() for generator in generators))


def replaying(draw: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Wraps a random op so that it draws from a recorded state, which is its first operand."""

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
