"""Writes down what one slice of a chain computes, as a sketch."""

from collections.abc import Callable, Sequence

import torch

from memstow._text import words
from memstow.torch._compile.ir import kernels
from memstow.torch._compile.ir.sized import Operation, Use
from memstow.torch._compile.ir.sketch import Ref, Sketch
from memstow.torch._compile.slicing.chains import Chain, Member
from memstow.torch._compile.slicing.loop import NUMBER, Part, Total
from memstow.torch._compile.slicing.spans import Spans, hull, needed_of_root
from memstow.torch._compile.slicing.ways import Axis, Piece, Whole
from memstow.torch._compile.slicing.wiring import Cut

aten = torch.ops.aten

# A sum up to this size is added up in float64, since eager's is then nearly exact.
_MOST_BYTES_IN_FLOAT64 = 2**14
_TAKE_CHANNELS_LAST = words("""
    _native_batch_norm_legit_no_training avg_pool2d convolution max_pool2d_with_indices
""")


def totals_of(chain: Chain) -> list[Total]:
    totals, results = [], chain.results
    for member in chain.members:
        way = member.cut.way
        for index in member.sinks:
            spec = _result(member, index).spec
            if way.results[index] is not Whole.SUMMED:
                totals.append(Total(spec))
                continue
            is_small = spec.nbytes <= _MOST_BYTES_IN_FLOAT64
            wide = torch.promote_types(spec.dtype, torch.float64 if is_small else torch.float32)
            total = Total(spec, wide if spec.dtype.is_floating_point else spec.dtype)
            if isinstance(way.divisor, Use) and index == 0:
                total = total._replace(weights=results.index(way.divisor.value))
            elif isinstance(way.divisor, int):
                total = total._replace(divisor=way.divisor)
            totals.append(total)
    return totals


def make_piece(
    sketch: Sketch,
    op: Operation,
    cut: Cut,
    span: range,
    fetch: Callable[[Use], Ref],
    number: Callable[[int], Ref],
    *,
    channels_last: bool = False,
) -> Piece:
    """`fetch` gives the part of an operand that this span needs."""
    way = cut.way

    def operand(use: Use) -> Ref:
        dim = way.blanks.get(use, way.operands.get(use))
        if dim is None:
            return fetch(use)
        spec = use.spec.resized(cut.axis(dim).sliced(use.sizes, len(way.needed(use, span))))
        if use in way.blanks:
            return sketch.call(kernels.blank, *spec)
        part = sketch.expect(fetch(use), spec.sizes)
        if channels_last and use.rank == 4 and op.name in _TAKE_CHANNELS_LAST:
            return sketch.restride(part, spec._replace(strides=(3, 0, 2, 1)).resized(spec.sizes))
        return (
            part if way.takes_any_strides or not use.spec.is_dense else sketch.restride(part, spec)
        )

    first = way.results[op.results.index(op.result)]
    sizes = _sizes(cut, first, len(span), op.result)
    return Piece(sketch, op, op.with_operands(operand), span, sizes, number)


class SliceWriter:
    """Makes the `sketch` of one slice, and lists what its `inputs` are."""

    def __init__(
        self,
        chain: Chain,
        spans: Spans,
        totals: Sequence[Total],
        *,
        widens_products: bool,
        channels_last: bool,
    ) -> None:
        self.sketch = Sketch()
        self.inputs: list[Part | int] = []
        self._widens_products = widens_products
        self._channels_last = channels_last
        self._positions = {v: i for i, v in enumerate([*chain.operands, *chain.results])}
        self._totals = dict(zip(chain.results, totals, strict=True))
        self._parts: dict[Part, Ref] = {}
        self._made: dict[Member, tuple[range, Sequence[Ref]]] = {}
        for member in chain.members:
            self._write(member, spans.owned.get(member), spans.wanted.get(member))

    def _write(self, member: Member, owned: range | None, wanted: range | None) -> None:
        way = member.cut.way
        summed = [index for index in member.sinks if way.results[index] is Whole.SUMMED]
        filled = [index for index in member.sinks if index not in summed]
        span = hull(owned if filled else None, wanted)
        if span:
            self._made[member] = span, self._checked(member, self._piece(member, span))
        if owned is None:
            return
        for index in filled:
            self._fill(member, index, owned)
        if summed:
            self._add_up(member, summed, owned, span)

    def _piece(self, member: Member, span: range, *, widens: bool = False) -> Piece:
        def fetch(use: Use) -> Ref:
            part = self._fetch(member, span, use)
            if widens and use.spec.dtype.is_floating_point and use.spec.dtype.itemsize < 4:
                return self.sketch.call(aten._to_copy.default, part, dtype=torch.float32)
            return part

        return make_piece(
            self.sketch,
            member.node.op,
            member.cut,
            span,
            fetch,
            self._number,
            channels_last=self._channels_last,
        )

    def _checked(self, member: Member, piece: Piece) -> list[Ref]:
        """Writes a piece, and has PyTorch confirm the sizes of its results."""
        cut, refs = member.cut, list(member.cut.way.write(piece))
        for index, (result, dim) in enumerate(zip(piece.op.results, cut.way.results, strict=True)):
            if result and dim is not Whole.SAME:
                sizes = _sizes(cut, dim, len(piece.span), result)
                refs[index] = self.sketch.expect(refs[index], sizes)
        return refs

    def _fetch(self, member: Member, span: range, use: Use) -> Ref:
        cut, sketch = member.cut, self.sketch
        if use not in cut.way.operands:
            return self._part(use, None, range(0))
        axis, needed = cut.axis(cut.way.operands[use]), cut.way.needed(use, span)
        if use not in member.links:
            return sketch.reshape(
                self._part(use, axis, needed), axis.sliced(use.sizes, len(needed))
            )
        maker, index, path = member.links[use]
        part = self._narrowed(maker, index, needed_of_root(member, use, span))
        for view, view_axis in path.views:
            part = view.write(sketch, part, view_axis, len(needed))
        return part

    def _narrowed(self, member: Member, index: int, span: range) -> Ref:
        """A span of one of a member's results."""
        made, results = self._made[member]
        if span == made:
            return results[index]
        dim, cut = member.cut.way.results[index], member.cut
        assert isinstance(dim, int)
        axis, sizes, sketch = cut.axis(dim), _result(member, index).sizes, self.sketch
        split = sketch.reshape(results[index], [*sizes[:dim], cut.outer, -1, *sizes[dim + 1 :]])
        start, stop = ((each - made.start) * cut.inner for each in (span.start, span.stop))
        part = sketch.call(aten.slice.Tensor, split, dim + 1, start, stop)
        return sketch.reshape(part, axis.sliced(sizes, len(span)))

    def _fill(self, member: Member, index: int, owned: range) -> None:
        result, dim = _result(member, index), member.cut.way.results[index]
        if isinstance(dim, int):
            axis, source = member.cut.axis(dim), self._narrowed(member, index, owned)
            source = self.sketch.reshape(source, Part(0, axis, owned).spec(result.spec).sizes)
            self.sketch.call(aten.copy_.default, self._part(result, axis, owned), source)
        elif 0 not in result.sizes:
            total = self._part(result, None, range(0))
            self.sketch.call(aten.copy_.default, total, self._made[member][1][index])

    def _add_up(self, member: Member, indices: list[int], owned: range, made: range) -> None:
        """A halo must not count twice, so the sums are computed again if `made` has one."""
        way, sketch = member.cut.way, self.sketch
        results = [_result(member, index) for index in indices]
        is_half = any(r.spec.dtype.is_floating_point and r.spec.dtype.itemsize < 4 for r in results)
        widens = is_half and (self._widens_products or not way.is_product)
        totals = [self._totals[result.value].spec for result in results]
        places = [
            self._part(Use(r.value, t), None, range(0))
            for r, t in zip(results, totals, strict=True)
        ]
        if way.add_into and totals[0].dtype is (torch.float32 if widens else results[0].spec.dtype):
            way.add_into(self._piece(member, owned, widens=widens), places[0])
            return
        if made == owned and not widens:
            refs = self._made[member][1]
        else:
            refs = self._checked(member, self._piece(member, owned, widens=widens))
        for index, place in zip(indices, places, strict=True):
            sketch.call(aten.add_.Tensor, place, refs[index])

    def _part(self, use: Use, axis: Axis | None, span: range) -> Ref:
        part = Part(self._positions[use.value], axis, span)
        if part not in self._parts:
            self._parts[part] = self.sketch.input(part.spec(use.spec))
            self.inputs.append(part)
        return self._parts[part]

    def _number(self, value: int) -> Ref:
        self.inputs.append(value)
        return self.sketch.input(NUMBER)


def _result(member: Member, index: int) -> Use:
    result = member.node.op.results[index]
    assert result is not None
    return result


def _sizes(cut: Cut, dim: int | Whole, length: int, result: Use) -> tuple[int, ...]:
    return cut.axis(dim).sliced(result.sizes, length) if isinstance(dim, int) else result.sizes
