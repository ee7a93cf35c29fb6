"""The few kernels that memstow adds to a graph. They call PyTorch's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64
_MEAN = 1
# Two unrelated masks that should differ in this many places are equal less than once in 10**19.
_EXPECTED_DIFFERENCES = 45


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


def cross_entropy_gradient(
    logits: Tensor,
    of_loss: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of a matrix of logits, with the arguments of `nll_loss_backward`."""
    counts = target != ignore_index
    places = target * counts
    scale = of_loss / total_weight if reduction == _MEAN else of_loss
    scale = torch.where(counts, scale if weight is None else scale * weight[places], 0)[:, None]
    return torch.softmax(logits, 1, out=out).mul_(scale).scatter_add_(1, places[:, None], -scale)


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


def reshaped(source: Tensor, sizes: Sequence[int]) -> Tensor:
    """A view that does not fail, but copies, if the strides are not those that were predicted."""
    return source.reshape(sizes)


def relabelled(source: Tensor, strides: Sequence[int]) -> Tensor:
    """A view with other strides for its dimensions of size one, by which kernels guess a layout."""
    axes = zip(source.shape, source.stride(), strides, strict=True)
    return source.as_strided(source.shape, [new if size == 1 else old for size, old, new in axes])


def restrided(source: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy with these strides."""
    return blank(source.shape, strides, source.dtype, source.device).copy_(source)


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
    dtype = packed_type(width, window, padding, dilation)
    return indices.to(dtype, copy=True).sub_(_window_places(indices, width, stride).to(dtype))


def packed_type(
    width: int, window: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> torch.dtype:
    rows, columns = (k * d + p for k, d, p in zip(window, dilation, padding, strict=True))
    return torch.int16 if rows * width + columns < 2**15 else torch.int64


def unpack_pool_indices(packed: Tensor, width: int, stride: Sequence[int]) -> Tensor:
    return packed.to(torch.int64, copy=True).add_(_window_places(packed, width, stride))


def _window_places(pooled: Tensor, width: int, stride: Sequence[int]) -> Tensor:
    """The flat index at which each pooling window starts, ignoring padding."""
    rows, columns = (torch.arange(size, device=pooled.device) for size in pooled.shape[-2:])
    return rows[:, None] * (stride[0] * width) + columns * stride[1]


def recording(
    draw: Callable[..., Any], shared: torch.Generator, *, is_mask: bool
) -> Callable[..., tuple[Tensor, ...]]:
    """Wraps a random op so that it also returns the state of the generator that it drew from.

    Another thread may draw just after that state is read. Drawing again from the state shows
    whether one did, and for a dropout mask a short draw is enough. `shared` is never rewound.
    """

    def record(*operands: Any) -> tuple[Tensor, ...]:
        private = shared.clone_state()
        state = private.get_state()
        results = draw(*operands, generator=shared)
        if not (is_mask and _starts_as_drawn(results, operands[2], private)):
            end = shared.get_state()
            del results
            results = draw(*operands, generator=private.set_state(state))
            if not torch.equal(private.get_state(), end):
                del results
                seed = torch.empty((), dtype=torch.int64).random_(generator=shared)
                state = private.manual_seed(int(seed)).get_state()
                results = draw(*operands, generator=private)
        return (results, state) if isinstance(results, Tensor) else (*results, state)

    return record


def _starts_as_drawn(mask: Tensor, probability: float, generator: torch.Generator) -> bool:
    """Whether a mask begins with this generator's draws, for too long to do so by chance."""
    chance_to_differ = 2 * probability * (1 - probability)
    if chance_to_differ * mask.numel() < _EXPECTED_DIFFERENCES:
        return False
    count = int(_EXPECTED_DIFFERENCES / chance_to_differ)
    drawn = dropout_mask([count], [1], probability, mask.device, generator=generator)
    return torch.equal(mask.as_strided([count], [1]), drawn)


def replaying(draw: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Wraps a random op so that it draws from a recorded state, which is its first operand."""

    def replay(state: Tensor, *operands: object) -> object:
        return draw(*operands, generator=torch.Generator(device).set_state(state))

    return replay


OWN = frozenset(
    {
        blank,
        converted,
        cross_entropy_gradient,
        exact_copy,
        dropout_mask,
        dropout_scale,
        pack_pool_indices,
        restrided,
        safe_softmax,
        unpack_pool_indices,
    }
)
