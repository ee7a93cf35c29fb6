"""The ways to slice an image's rows, or a signal's time, through ops that read neighbouring rows.

A band of the result needs a slightly larger band of the operand. The extra rows are its *halo*.
Each op is called with no padding of its own in that dimension, so only a band that lies at the
image's edge is padded, and every window sees just what it sees in the whole image.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from memstow.torch._compile.ir import kernels, ops
from memstow.torch._compile.ir.sized import Operation, Use
from memstow.torch._compile.ir.sketch import Ref
from memstow.torch._compile.slicing.ways import Piece, Way, Whole

aten = torch.ops.aten

# How many rows on each side of its own an upsampled row is made from.
_UPSAMPLING_HALOS = {
    "_upsample_nearest_exact2d": 0,
    "upsample_nearest2d": 0,
    "upsample_bilinear2d": 1,
    "upsample_bicubic2d": 2,
}


def ways_of(op: Operation) -> list[Way]:
    name = op.name.removesuffix("_backward")
    rule = _upsampling if name in _UPSAMPLING_HALOS else RULES.get(name)
    way = rule(op) if rule else None
    if way is None:
        return []
    way.has_offsets = True
    return [way]


class _Window(NamedTuple):
    """Relates the rows of a convolution's input (fine) to those of its result (coarse)."""

    size: int
    """From its first row to its last, dilation included."""
    stride: int
    padding: int
    fine: int
    coarse: int

    def reach(self, coarse: range) -> range:
        """The fine rows under these windows. Those beyond the image are padding."""
        start = coarse.start * self.stride - self.padding
        return range(start, start + (len(coarse) - 1) * self.stride + self.size)

    def read(self, coarse: range) -> range:
        return _clamped(self.reach(coarse), self.fine)

    def touching(self, fine: range) -> range:
        """The windows that lie over any of these rows."""
        first = -((self.size - 1 - fine.start - self.padding) // self.stride)
        last = (fine.stop - 1 + self.padding) // self.stride
        return _clamped(range(first, last + 1), self.coarse)


def _clamped(rows: range, count: int) -> range:
    """The rows that exist, or the nearest one if none does. No kernel takes an empty band."""
    start = min(max(rows.start, 0), count - 1)
    return range(start, max(min(rows.stop, count), start + 1))


def _moved(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def _refit(piece: Piece, band: Ref, dim: int, have: range, want: range, fill: float = 0) -> Ref:
    """Pads and crops a band that holds the rows `have`, so that it holds the rows `want`.

    `dim` counts from the end.
    """
    before, after = max(have.start - want.start, 0), max(want.stop - have.stop, 0)
    if before or after:
        pad = [0, 0] * (-1 - dim) + [before, after]
        band = piece.sketch.call(aten.constant_pad_nd.default, band, pad, fill)
    if (start := want.start - (have.start - before)) or have.stop > want.stop:
        band = piece.sketch.call(aten.slice.Tensor, band, dim, start, start + len(want))
    return band


def _each(numbers: Any, count: int) -> list[int]:
    """One number for each dimension, where an op also accepts one for all."""
    return (list(ops.leaves(numbers)) * count)[:count]


def _without_first(numbers: Any, count: int) -> list[int]:
    return [0, *_each(numbers, count)[1:]]


def _gathering(
    window: _Window, name: str, source: Use, dim: int, fill: float, **changes: Any
) -> tuple[dict[Use, Callable[[range], range]], Callable[[Piece], list[Ref]]]:
    """What is needed, and what to write, where each coarse row is made from fine rows."""

    def write(piece: Piece) -> list[Ref]:
        have, want = window.read(piece.span), window.reach(piece.span)
        band = _refit(piece, piece.arguments[name], dim - source.rank, have, want, fill)
        return piece.call(**{name: band}, **changes)

    return {source: window.read}, write


def _spreading(window: _Window, dim: int, **changes: Any) -> Callable[..., list[Ref]]:
    """What to write where each coarse row adds to the fine rows under its window."""

    def write(piece: Piece, **more: Any) -> list[Ref]:
        first, *rest = piece.call(**changes, **more)
        have = window.reach(window.touching(piece.span))
        return [_refit(piece, first, dim - len(piece.sizes), have, piece.span), *rest]

    return write


def _convolution(op: Operation) -> Way | None:
    is_backward, source = op.name.endswith("backward"), op["input"]
    result = op["grad_output"] if is_backward else op.result
    count = source.rank - 2
    fine, coarse = (result, source) if op["transposed"] else (source, result)
    stride, padding, dilation, extra = (
        _each(op[name], count)[0] for name in ("stride", "padding", "dilation", "output_padding")
    )
    size = dilation * (op["weight"].sizes[2] - 1) + 1
    window = _Window(size, stride, padding, fine.sizes[2], coarse.sizes[2])
    bare = {name: _without_first(op[name], count) for name in ("padding", "output_padding")}
    if is_backward:
        return _convolution_backward(op, window, bare)
    if not op["transposed"]:
        needs, write = _gathering(window, "input", source, 2, 0, **bare)
        return Way({source: 2}, [2], write, needs, takes_any_strides=True)
    # A row that no window touches would hold the bias.
    if size < stride or extra > padding:
        return None
    return Way({source: 2}, [2], _spreading(window, 2, **bare), {source: window.touching})


def _convolution_backward(op: Operation, window: _Window, bare: dict[str, Any]) -> Way | None:
    gradient, source = op["grad_output"], op["input"]
    for_input, *for_parameters = op["output_mask"]
    results = 2, Whole.SUMMED, Whole.SUMMED
    if for_input and any(for_parameters):
        return None
    if op["transposed"]:
        # The bias's gradient sums the fine rows, so their bands must not overlap or leave gaps.
        is_tiled = window.size == window.stride and window.fine == window.coarse * window.stride
        if for_parameters[1] and not (is_tiled and not window.padding):
            return None
        needs, write = _gathering(window, "grad_output", gradient, 2, 0, **bare)
        if for_input:
            return Way({gradient: 2}, results, write, needs, blanks={source: 2})
        return Way({source: 2, gradient: 2}, results, write, needs, is_product=True)
    if for_input:
        needs = {
            gradient: window.touching,
            source: lambda rows: window.reach(window.touching(rows)),
        }
        return Way({gradient: 2}, results, _spreading(window, 2, **bare), needs, {source: 2})
    needs, write = _gathering(window, "input", source, 2, 0, **bare)
    return Way({gradient: 2, source: 2}, results, write, needs, is_product=True)


def _pool_window(op: Operation) -> _Window:
    coarse = op["grad_output"] or op.result
    size, stride, padding, dilation = (
        _each(each, 2)[0]
        for each in (
            op["kernel_size"],
            op["stride"] or op["kernel_size"],
            op["padding"],
            op["dilation"] or 1,
        )
    )
    return _Window(
        dilation * (size - 1) + 1, stride, padding, op["self"].sizes[-2], coarse.sizes[-2]
    )


def _pool_backward(op: Operation, window: _Window, write: Callable[[Piece], list[Ref]]) -> Way:
    dim, source = op.result.rank - 2, op["self"]
    read = [each for each in op.operands if each is not source]
    needs: dict[Use, Callable[[range], range]] = dict.fromkeys(read, window.touching)
    needs[source] = lambda rows: window.reach(window.touching(rows))
    return Way(dict.fromkeys(read, dim), [dim], write, needs, {source: dim})


def _average_pool(op: Operation) -> Way | None:
    window, dim = _pool_window(op), op.result.rank - 2
    # Otherwise a window at the edge has a divisor of its own.
    if op["ceil_mode"] or (window.padding and not op["count_include_pad"]):
        return None
    padding = _without_first(op["padding"], 2)
    if op.name.endswith("backward"):
        return _pool_backward(op, window, _spreading(window, dim, padding=padding))
    needs, write = _gathering(window, "self", op["self"], dim, 0, padding=padding)
    return Way({op["self"]: dim}, [dim], write, needs)


def _max_pool(op: Operation) -> Way | None:
    """Its indices count from the start of the whole plane, in a band too."""
    window, source = _pool_window(op), op["self"]
    dim, width, padding = source.rank - 2, source.sizes[-1], _without_first(op["padding"], 2)
    if not source.spec.dtype.is_floating_point:
        return None
    if op.name.endswith("backward"):
        spread = _spreading(window, dim, padding=padding)

        def write_backward(piece: Piece) -> list[Ref]:
            start = window.reach(window.touching(piece.span)).start
            return spread(piece, indices=_plus(piece, piece.arguments["indices"], -start * width))

        return _pool_backward(op, window, write_backward)
    needs, gather = _gathering(window, "self", source, dim, -math.inf, padding=padding)

    def write(piece: Piece) -> list[Ref]:
        values, indices = gather(piece)
        start, call = window.reach(piece.span).start, piece.sketch.call
        indices = _plus(piece, indices, start * width)
        if start < 0:
            # A window that holds only -inf picks its first row, which must not be one of padding.
            inside = call(aten.remainder.Scalar, indices, _each(op["dilation"], 2)[0] * width)
            indices = call(aten.where.self, call(aten.lt.Scalar, indices, 0), inside, indices)
        return [values, indices]

    return Way({source: dim}, [dim, dim], write, needs)


def _plus(piece: Piece, indices: Ref, offset: int) -> Ref:
    return piece.sketch.call(aten.add.Tensor, indices, piece.number(offset))


def packs_as_traced(op: Operation) -> bool:
    """Whether a pool's packed indices fit the type that was traced. A very wide image's do not."""
    settings = (op[name] for name in ("width", "window", "padding", "dilation"))
    return kernels.packed_type(*settings) is op.result.spec.dtype


def _packing(op: Operation) -> Way | None:
    """Packed indices count from their own window, and a band's first window is not the plane's."""
    dim, step = op.result.rank - 2, op["stride"][0] * op["width"]

    def pack(piece: Piece) -> list[Ref]:
        return piece.call(
            indices=_plus(piece, piece.arguments["indices"], -piece.span.start * step)
        )

    def unpack(piece: Piece) -> list[Ref]:
        return [_plus(piece, piece.call()[0], piece.span.start * step)]

    if op.target is kernels.unpack_pool_indices:
        return Way({op["packed"]: dim}, [dim], unpack)
    return Way({op["indices"]: dim}, [dim], pack) if packs_as_traced(op) else None


def _upsampling(op: Operation) -> Way | None:
    is_backward, source = op.name.endswith("backward"), op.operands[0]
    coarse, fine = (op.result, source) if is_backward else (source, op.result)
    factor, rest = divmod(fine.sizes[2], coarse.sizes[2])
    # With any other factor, the position of a row is rounded, and differently in a band.
    if (
        rest
        or factor.bit_count() != 1
        or op["align_corners"]
        or op["scales_h"] not in (None, factor)
    ):
        return None
    halo = _UPSAMPLING_HALOS[op.name.removesuffix("_backward")]

    def coarse_rows(span: range) -> range:
        own = span if is_backward else range(span.start // factor, -(-span.stop // factor))
        return _clamped(range(own.start - halo, own.stop + halo), coarse.sizes[2])

    def fine_rows(span: range) -> range:
        return range(coarse_rows(span).start * factor, coarse_rows(span).stop * factor)

    def write(piece: Piece) -> list[Ref]:
        rows = coarse_rows(piece.span)
        sizes = {"output_size": [len(rows) * factor, fine.sizes[3]]}
        if is_backward:
            sizes["input_size"] = [*coarse.sizes[:2], len(rows), coarse.sizes[3]]
        have = rows if is_backward else fine_rows(piece.span)
        return [_refit(piece, piece.call(**sizes)[0], -2, have, piece.span)]

    return Way({source: 2}, [2], write, {source: fine_rows if is_backward else coarse_rows})


def _placed(source: Use, dim: int, offset: int, fill: float, write: Callable[[Piece], Ref]) -> Way:
    """The way for an op that puts its operand at an offset, and fills the rest."""

    def read(span: range) -> range:
        return _clamped(_moved(span, -offset), source.sizes[dim])

    def refitted(piece: Piece) -> list[Ref]:
        have = _moved(read(piece.span), offset)
        return [_refit(piece, write(piece), dim - source.rank, have, piece.span, fill)]

    return Way({source: dim}, [dim], refitted, {source: read}, takes_any_strides=True)


def _constant_pad(op: Operation) -> Way | None:
    """Slices the outermost of the dimensions that it pads."""
    pad = list(op["pad"])
    while pad and not any(pad[-2:]):
        del pad[-2:]
    if not pad:
        return None

    def pad_the_others(piece: Piece) -> Ref:
        return piece.call(pad=pad[:-2])[0] if any(pad[:-2]) else piece.arguments["self"]

    return _placed(op["self"], op.result.rank - len(pad) // 2, pad[-2], op["value"], pad_the_others)


def _slice_backward(op: Operation) -> Way | None:
    source, dim = op["grad_output"], op["dim"] % op.result.rank
    if op["step"] != 1 or not source.sizes[dim]:
        return None
    start = slice(op["start"], op["end"]).indices(op.result.sizes[dim])[0]
    return _placed(source, dim, start, 0, lambda piece: piece.arguments["grad_output"])


def _mirror_pad(op: Operation) -> Way | None:
    """Reflection and replication. A band at an edge is padded by the op itself."""
    *others, before, after = op["padding"]
    is_backward, source = op.name.endswith("backward"), op["self"]
    dim = source.rank - len(op["padding"]) // 2
    count = source.sizes[dim]
    if min(before, after) < 0 or max(before, after) >= count:
        return None

    def inner(span: range) -> tuple[range, Sequence[int]]:
        """The unpadded rows that a span involves, and how they are padded."""
        rows = span if is_backward else _clamped(_moved(span, -before), count)
        at_start = span.start <= before if is_backward else span.start < before
        at_end = span.stop >= count - after if is_backward else span.stop > before + count
        start = 0 if at_start else min(rows.start, count - after - 1) if at_end else rows.start
        stop = count if at_end else max(rows.stop, before + 1) if at_start else rows.stop
        return range(start, stop), [before * at_start, after * at_end]

    def outer(span: range) -> range:
        rows, padding = inner(span)
        return range(rows.start + before - padding[0], rows.stop + before + padding[1])

    def write(piece: Piece) -> list[Ref]:
        rows, padding = inner(piece.span)
        band, have = (
            piece.call(padding=[*others, *padding])[0],
            rows if is_backward else outer(piece.span),
        )
        return [_refit(piece, band, dim - source.rank, have, piece.span)]

    needs: dict[Use, Callable[[range], range]] = {source: lambda span: inner(span)[0]}
    if is_backward:
        gradient = op["grad_output"]
        return Way({gradient: dim}, [dim], write, needs | {gradient: outer}, {source: dim})
    return Way({source: dim}, [dim], write, needs)


RULES: dict[str, Callable[[Operation], Way | None]] = {
    "avg_pool2d": _average_pool,
    "constant_pad_nd": _constant_pad,
    "convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "pack_pool_indices": _packing,
    "reflection_pad1d": _mirror_pad,
    "reflection_pad2d": _mirror_pad,
    "replication_pad1d": _mirror_pad,
    "replication_pad2d": _mirror_pad,
    "slice": _slice_backward,
    "unpack_pool_indices": _packing,
}
"""By the name of the op, which also stands for its backward op."""
