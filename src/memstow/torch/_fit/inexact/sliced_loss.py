"""The last projection and its cross-entropy, computed together on a few rows at a time.

Whole logits never exist. The backward pass makes each slice of them again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional

from memstow.torch._device import interface_for
from memstow.torch._internals import plain_cross_entropy

# At most this many float32 tensors of a slice's size are live at once, besides one for each step.
_TENSORS_PER_SLICE = 4
# Each slice reads the whole weight, so a thinner one would spend its time on that.
_LEAST_ROWS = 32
_NO_REDUCTION = 0

Step = Callable[[Tensor], Tensor]
"""Something that the model does to each logit alone, such as scaling it."""


class Criterion(NamedTuple):
    """The arguments of cross-entropy."""

    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float


def slice_bytes(rows: int, classes: int, step_count: int) -> int:
    return rows * classes * 4 * (_TENSORS_PER_SLICE + step_count)


def rows_within(room: int, classes: int, step_count: int) -> int:
    return max(_LEAST_ROWS, room // slice_bytes(1, classes, step_count))


def projected_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    steps: Sequence[Step],
    criterion: Criterion,
    rows_per_slice: int,
) -> Tensor:
    """The loss of `linear(hidden, weight, bias)`, in at least float32. `hidden` is a matrix."""
    target = criterion.target.reshape(-1)
    with torch._C._DisableAutocast():
        rows = criterion._replace(target=target)
        losses: Tensor = _RowLosses.apply(hidden, weight, bias, steps, rows, rows_per_slice)  # type: ignore[no-untyped-call]
        if criterion.reduction == "none":
            return losses.view(criterion.target.shape)
        if criterion.reduction == "sum":
            return losses.sum()
        counts = target != criterion.ignore_index
        if criterion.weight is not None:
            counts = criterion.weight[target * counts].to(losses.dtype) * counts
        return losses.sum() / counts.sum()


def _losses(logits: Tensor, steps: Sequence[Step], criterion: Criterion, rows: slice) -> Tensor:
    for step in steps:
        logits = step(logits)
    wide = torch.promote_types(logits.dtype, torch.float32)
    weight = None if criterion.weight is None else criterion.weight.to(wide)
    settings = _NO_REDUCTION, criterion.ignore_index, criterion.label_smoothing
    return plain_cross_entropy(logits.to(wide), criterion.target[rows], weight, *settings)  # type: ignore[no-any-return]


class _RowLosses(Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        steps: Sequence[Step],
        criterion: Criterion,
        count: int,
    ) -> Tensor:
        ctx.slices = [slice(start, start + count) for start in range(0, len(hidden), count)]
        ctx.steps, ctx.criterion = steps, criterion._replace(target=criterion.target.clone())
        ctx.save_for_backward(hidden, weight, bias)
        return torch.cat(
            [
                _losses(functional.linear(hidden[rows], weight, bias), steps, criterion, rows)
                for rows in ctx.slices
            ]
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        for_hidden, for_weight, for_bias = ctx.needs_input_grad[:3]
        wide = torch.promote_types(weight.dtype, torch.float32)
        of_hidden = torch.empty_like(hidden) if for_hidden else None
        of_weight = torch.zeros_like(weight, dtype=wide) if for_weight else None
        of_bias = torch.zeros_like(bias, dtype=wide) if for_bias else None
        widens = wide is weight.dtype or interface_for(weight.device).widens_cheaply
        with torch._C._DisableAutocast():
            for rows in ctx.slices:
                logits = functional.linear(hidden[rows], weight, bias).requires_grad_()
                with torch.enable_grad():
                    losses = _losses(logits, ctx.steps, ctx.criterion, rows)
                (of_logits,) = torch.autograd.grad(losses, logits, of_losses[rows])
                if of_hidden is not None:
                    of_hidden[rows] = of_logits @ weight
                if of_weight is not None and widens:
                    of_weight.addmm_(of_logits.T.to(wide), hidden[rows].to(wide))
                elif of_weight is not None:
                    of_weight += of_logits.T @ hidden[rows]
                if of_bias is not None:
                    of_bias += of_logits.sum(0, dtype=wide)
                del logits, losses, of_logits
        return of_hidden, of_weight, of_bias, None, None, None
