"""Follows a sliced dimension through the views between a kernel's result and its reader."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from memstow._text import words
from memstow.torch._compile.ir.program import Value
from memstow.torch._compile.ir.sized import Operation, SizedProgram
from memstow.torch._compile.ir.sketch import Ref, Sketch
from memstow.torch._compile.slicing.ways import Axis

aten = torch.ops.aten

_RESHAPES = words("_unsafe_view alias detach lift_fresh squeeze unsqueeze view")


class View(NamedTuple):
    """One view. With no `target`, it is a reshape."""

    source: tuple[int, ...]
    sizes: tuple[int, ...]
    target: Any = None
    arguments: Sequence[Any] = ()
    dims: Sequence[int | None] = ()
    """For each of its dimensions, the source's dimension that it shows."""

    def inward(self, axis: Axis) -> Axis | None:
        """The source's axis that this axis of the view shows."""
        if self.target is None:
            return _reshaped(axis, self.sizes, self.source)
        dim = self.dims[axis.dim]
        if dim is None or (self.source[dim] != self.sizes[axis.dim] and axis[1:] != (1, 1)):
            return None
        return axis._replace(dim=dim)

    def outward(self, axis: Axis) -> Axis | None:
        if self.target is None:
            return _reshaped(axis, self.source, self.sizes)
        found = axis._replace(dim=self.dims.index(axis.dim)) if axis.dim in self.dims else None
        return found if found and self.inward(found) else None

    def shift(self, axis: Axis) -> int:
        """Where the view starts in its source, along this axis."""
        is_along = self.target is aten.slice.Tensor and self.arguments[0] == axis.dim
        return int(self.arguments[1]) if is_along else 0

    def write(self, sketch: Sketch, source: Ref, axis: Axis, length: int) -> Ref:
        """Makes this view of a slice, which has been shifted already."""
        if self.target is None:
            return sketch.reshape(source, axis.sliced(self.sizes, length))
        if self.target is aten.expand.default:
            return sketch.call(self.target, source, axis.sliced(self.sizes, length))
        if self.target is aten.slice.Tensor and self.arguments[0] == axis.dim:
            return source
        return sketch.call(self.target, source, *self.arguments)


class Path(NamedTuple):
    """The views from a root to an operand, each with the axis that is sliced in it."""

    root: Axis
    shift: int
    views: Sequence[tuple[View, Axis]]


def views_of(sized: SizedProgram, value: Value) -> list[View] | None:
    """The views that lead from a value's root to it. None if one has no rule."""
    views: list[View] = []
    while value.recipe:
        call, index = value.recipe, 0
        if call.target is operator.getitem:
            parts, position = call.operands
            if parts.recipe is None or not position.is_constant:
                return None
            call, index = parts.recipe, sized.argument(position)
        op = sized.operation(call, [value])
        if not op or not op.operands or not (view := _view(op, index)):
            return None
        views.append(view)
        value = op.operands[0].value
    return views[::-1]


def inward(views: Sequence[View], axis: Axis) -> Path | None:
    steps, shift = [], 0
    for view in reversed(views):
        steps.append((view, axis))
        shift += view.shift(axis)
        if (found := view.inward(axis)) is None:
            return None
        axis = found
    return Path(axis, shift, steps[::-1])


def outward(views: Sequence[View], axis: Axis) -> Axis | None:
    for view in views:
        if (found := view.outward(axis)) is None:
            return None
        axis = found
    return axis


def _view(op: Operation, index: int) -> View | None:
    """`index` says which of the op's results it is."""
    source, sizes = op.operands[0].sizes, op.result.sizes
    dims = list(range(len(source)))
    if op.result.spec.dtype != op.operands[0].spec.dtype or not source or 0 in sizes:
        return None
    match op.name:
        case name if name in _RESHAPES:
            return View(source, sizes)
        case "t" | "transpose" | "permute":
            if op.name == "transpose":
                dims[op["dim0"]], dims[op["dim1"]] = dims[op["dim1"]], dims[op["dim0"]]
            else:
                dims = dims[::-1] if op.name == "t" else [dims[dim] for dim in op["dims"]]
            return View(source, sizes, aten.permute.default, [dims], dims)
        case "expand":
            added = len(sizes) - len(source)
            kept = [dim if source[dim] == sizes[added + dim] else None for dim in dims]
            return View(source, sizes, aten.expand.default, (), [None] * added + kept)
        case "select" | "unbind":
            dim = dims.pop(op["dim"])
            place = op["index"] if op.name == "select" else index
            return View(source, sizes, aten.select.int, [dim, place], dims)
        case "slice":
            dim = dims[op["dim"]]
            start = slice(op["start"], op["end"]).indices(source[dim])[0]
            return _slice(source, sizes, dim, start, op["step"])
        case "split" | "split_with_sizes" if index >= 0:
            lengths = op["split_sizes"] or [op["split_size"]] * index
            return _slice(source, sizes, dims[op["dim"]], sum(lengths[:index]), 1)
    return None


def _slice(
    source: tuple[int, ...], sizes: tuple[int, ...], dim: int, start: int, step: int
) -> View:
    dims: list[int | None] = list(range(len(source)))
    # Readers of parts that lie far apart would each make a slice compute all that lies between.
    if step != 1 or 2 * sizes[dim] <= source[dim]:
        dims[dim] = None
    stop = start + (sizes[dim] - 1) * step + 1
    return View(source, sizes, aten.slice.Tensor, [dim, start, stop, step], dims)


def _reshaped(axis: Axis, old: Sequence[int], new: Sequence[int]) -> Axis | None:
    """The same axis under other sizes, if it lies within one of their dimensions."""
    before, extent = math.prod(old[: axis.dim]) * axis.outer, axis.extent(old)
    start = 1
    for dim, size in enumerate(new):
        if before % start == 0 and start * size % (before * extent) == 0:
            return Axis(dim, before // start, start * size // (before * extent))
        start *= size
    return None
