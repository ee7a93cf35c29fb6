"""Cross-entropy by rows, with the bits of the whole.

PyTorch's own holds three tensors the size of the logits in its backward pass, in float32. This
holds only the logits themselves, and turns them into their gradient if the program has let them go.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from memstow.torch._fit.levers import Snapshots
from memstow.torch._internals import keeps_graph, plain_cross_entropy
from memstow.torch._tensors import is_plain

_nll_loss = torch.ops.aten.nll_loss.default
_NO_REDUCTION, _IGNORED = 0, -100

# A multiple of 16 rows keeps each row's alignment, by which a GPU's softmax chooses its path.
_ROW_MULTIPLE = 16
# A CPU's slice should fit its cache. A GPU's should be large enough to hide the kernel launches.
_SLICE_BYTES_ON_CPU, _SLICE_BYTES = 4 * 2**20, 128 * 2**20
# With fewer rows, the slices take as much memory as they save.
_LEAST_ROWS = 3 * _ROW_MULTIPLE


class Precision(NamedTuple):
    """The types in which the two halves of the loss are computed."""

    softmax: torch.dtype
    loss: torch.dtype


def can_go_by_rows(logits: Tensor, target: Tensor) -> bool:
    """Whether these are enough rows of logits, with one class index for each."""
    return (
        is_plain(logits)
        and is_plain(target)
        and logits.dim() == 2
        and logits.is_floating_point()
        and target.dtype is torch.int64
        and (target.shape, target.device) == (logits.shape[:1], logits.device)
        and logits.shape[1] > 0
        and len(logits) >= _LEAST_ROWS
    )


def precision_of(logits: Tensor, *, as_float: bool) -> Precision | None:
    """The types that PyTorch would use here. None means that no choice gives its bits."""
    kind = logits.device.type
    autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    return _find_precision(torch.float32 if as_float else logits.dtype, logits.device, autocast)


@functools.cache
def _find_precision(
    dtype: torch.dtype, device: torch.device, _autocast: object
) -> Precision | None:
    """Tries each choice on a small sample, since autocast's rules differ by device and version."""
    with torch.no_grad():
        logits = (5 * torch.arange(16 * 40.0, device=device).sin()).view(16, 40).to(dtype)
        target = torch.arange(16, device=device)
        expected = plain_cross_entropy(logits, target, None, _NO_REDUCTION, _IGNORED, 0.0)
        with torch._C._DisableAutocast():
            for softmax in (dtype, torch.float32):
                logs = logits.to(softmax).log_softmax(1).to(expected.dtype)
                if torch.equal(_nll_loss(logs, target, None, _NO_REDUCTION, _IGNORED), expected):
                    return Precision(softmax, expected.dtype)
    return None


def rows_per_slice(logits: Tensor) -> int:
    nbytes = _SLICE_BYTES_ON_CPU if logits.is_cpu else _SLICE_BYTES
    fitting = min(nbytes // (4 * logits.shape[1]), len(logits) // 16)
    return max(1, fitting // _ROW_MULTIPLE) * _ROW_MULTIPLE


def cross_entropy_by_rows(
    logits: Tensor,
    target: Tensor,
    reduction: int,
    ignore_index: int,
    precision: Precision,
    snapshots: Snapshots,
) -> Tensor:
    saver = snapshots if logits.requires_grad and torch.is_grad_enabled() else None
    with torch._C._DisableAutocast():
        picked, _ = _PickedLogSoftmax.apply(logits, target, ignore_index, precision, saver)  # type: ignore[no-untyped-call]
        # PyTorch's own kernel then sums the same numbers in the same order as it would have.
        column = torch.where(target == ignore_index, _IGNORED, 0)
        return _nll_loss(picked, column, None, reduction, _IGNORED)  # type: ignore[no-any-return]


def _slices(logits: Tensor) -> list[slice]:
    rows = rows_per_slice(logits)
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _PickedLogSoftmax(Function):
    """Returns each row's log-probability of its target, as a column.

    Its second result takes no memory, and stands for all the log-probabilities. Second derivatives
    flow through that one, so that they are summed at the same place as in PyTorch's own graph.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        ignore_index: int,
        precision: Precision,
        snapshots: Snapshots | None,
    ) -> tuple[Tensor, Tensor]:
        picked = logits.new_empty((len(logits), 1), dtype=precision.loss)
        for rows in _slices(logits):
            logs = logits[rows].to(precision.softmax).log_softmax(1)
            losses = _nll_loss(
                logs.to(precision.loss), target[rows], None, _NO_REDUCTION, ignore_index
            )
            picked[rows, 0] = -losses
        whole = logits.new_zeros((), dtype=precision.softmax).expand(logits.shape)
        ctx.snapshots, ctx.precision = snapshots, precision
        ctx.places = torch.where(target == ignore_index, 0, target)[:, None]
        if snapshots:
            ctx.save_for_backward(snapshots.snapshot(logits), whole)
        ctx.set_materialize_grads(False)
        return picked, whole

    @staticmethod
    def backward(ctx: Any, of_picked: Tensor | None, of_whole: Tensor | None) -> tuple[Any, ...]:
        (logits, whole), softmax_type = ctx.saved_tensors, ctx.precision.softmax

        def logs_of(rows: slice) -> Tensor:
            part: Tensor = logits.detach()[rows]
            return part.to(softmax_type).log_softmax(1)

        def gradient_of(logs: Tensor, rows: slice) -> Tensor:
            dense = None if of_whole is None else of_whole[rows]
            if of_picked is not None:
                spread = torch.zeros_like(logs).scatter(
                    1, ctx.places[rows], of_picked[rows].to(softmax_type)
                )
                dense = spread if dense is None else dense + spread
            assert dense is not None
            return torch._log_softmax_backward_data(dense, logs, 1, softmax_type)

        if of_picked is None and of_whole is None:
            return (None,) * 5
        with torch._C._DisableAutocast():
            incoming = (each for each in (of_picked, of_whole) if each is not None)
            # Under `is_grads_batched`, the gradients have a hidden extra dimension.
            if torch.is_grad_enabled() or not all(map(is_plain, incoming)):
                everything = slice(None)
                logs = _WithValues.apply(whole, logs_of(everything))  # type: ignore[no-untyped-call]
                return gradient_of(logs, everything).to(logits.dtype), *(None,) * 4
            is_dense = logits.is_contiguous() and not logits.storage_offset()
            is_spent = is_dense and not keeps_graph() and ctx.snapshots.take(logits)
            gradient = logits.detach() if is_spent else logits.new_empty(logits.shape)
            for rows in _slices(logits):
                gradient[rows] = gradient_of(logs_of(rows), rows)
        return gradient, *(None,) * 4


class _WithValues(Function):
    """Gives real values to a tensor that only marked a place in the graph."""

    @staticmethod
    def forward(ctx: Any, marker: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
