"""Predicts a chain's time and memory from its kernels' costs, without building it."""

import functools
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from memstow._errors import PlanError
from memstow.torch._compile.ir.program import Value
from memstow.torch._compile.ir.sized import Use
from memstow.torch._compile.ir.sketch import Ref, Sketch
from memstow.torch._compile.schedule.profiler import MADE_UP, Cost, Costs, KnownCosts, real_values
from memstow.torch._compile.slicing.bodies import Body
from memstow.torch._compile.slicing.chains import Chain, Member
from memstow.torch._compile.slicing.loop import NUMBER
from memstow.torch._compile.slicing.pieces import make_piece, totals_of
from memstow.torch._compile.slicing.spans import even_count, spans_of
from memstow.torch._compile.slicing.ways import Way, Whole
from memstow.torch._compile.slicing.wiring import Cut, Node, Wiring

MOST_SLICES = 128
# Slices are never so thin that their halos multiply the work by more than this.
_MOST_REDUNDANCY = 2.5
# These two only rank candidates. The best are then measured.
_SECONDS_PER_CALL, _SECONDS_PER_BYTE = 15e-6, 2e-10
_UNMEASURED = Cost(0, 0.0, (), True)


class Estimate(NamedTuple):
    scratch_bytes: int
    seconds: float
    redundancy: float
    """The bytes that all slices make, as a multiple of those that the whole kernels make."""


class ChainModel:
    """Estimates one chain for any count of slices."""

    def __init__(self, chain: Chain, costs: Costs) -> None:
        self._chain, self.extent = chain, chain.extent
        self._figures = [_figures(member, costs) for member in chain.members]
        wide = (total.spec for total in totals_of(chain) if total.spec != total.result)
        self._reserved_bytes = sum(spec.nbytes for spec in wide)
        self._last_read = {
            link[:2]: step for step, m in enumerate(chain.members) for link in m.links.values()
        }
        self._estimates: dict[int, Estimate] = {}

    def at(self, count: int) -> Estimate:
        if count not in self._estimates:
            self._estimates[count] = self._estimate(count)
        return self._estimates[count]

    @functools.cached_property
    def counts(self) -> list[int]:
        """The counts that give slices of different lengths, the lowest first."""
        most = min(self.extent, MOST_SLICES)
        counts = sorted({even_count(self._chain, count) for count in range(2, most + 1)})
        while len(counts) > 1 and self.at(counts[-1]).redundancy > _MOST_REDUNDANCY:
            del counts[-max(1, len(counts) // 4) :]
        return counts or [1]

    def _estimate(self, count: int) -> Estimate:
        members = self._chain.members
        spans = spans_of(self._chain, (count - 1) // 2, count)
        # The slices at the two ends have half the halo, and the last may be short.
        own_share = -(-self.extent // count) / self.extent
        halo_count = count - 1 if count > 2 else count
        changes, extras = [0.0] * (len(members) + 1), []
        seconds = work = 0.0
        for step, (member, figures) in enumerate(zip(members, self._figures, strict=True)):
            share = len(spans.made(member)) / member.extent
            repeats = 1 + max(share - own_share, 0) * halo_count
            seconds += figures.seconds * repeats + figures.seconds_per_slice * count
            work += sum(figures.result_bytes) * repeats
            for index, size in enumerate(figures.result_bytes):
                changes[step] += size * share
                changes[self._last_read.get((member, index), step) + 1] -= size * share
            is_in_place = any(
                use.value.storage in member.node.kernel.in_place
                and self._last_read[link[:2]] == step
                for use, link in member.links.items()
            )
            overwritten = figures.result_bytes[0] * is_in_place
            extras.append(figures.fixed_bytes + (figures.scratch_bytes - overwritten) * share)
        peak = max(live + extra for live, extra in zip(accumulate(changes), extras, strict=False))
        whole = sum(sum(figures.result_bytes) for figures in self._figures)
        return Estimate(int(peak) + self._reserved_bytes, seconds, work / whole if whole else 1)


class _Figures(NamedTuple):
    """A kernel's cost, split into what shrinks with a slice and what each slice pays in full."""

    result_bytes: list[int]
    scratch_bytes: int
    fixed_bytes: int
    seconds: float
    seconds_per_slice: float


def _figures(member: Member, costs: Costs) -> _Figures:
    op, way = member.node.op, member.cut.way
    cost = costs.get(member.node.kernel.signature, _UNMEASURED)
    results = [
        (r.spec.nbytes if r else 0, dim) for r, dim in zip(op.results, way.results, strict=True)
    ]
    whole_bytes = _unsliced_bytes(member.node, way)
    summed_bytes = sum(size for size, dim in results if dim is Whole.SUMMED)
    # A kernel's scratch is mostly copies of its operands and results in another layout.
    fixed_scratch = min(cost.scratch_bytes, whole_bytes + summed_bytes)
    copied = [use for use in way.operands if use not in member.links and not way.takes_any_strides]
    return _Figures(
        result_bytes=[size if isinstance(dim, int) else 0 for size, dim in results],
        scratch_bytes=cost.scratch_bytes
        - fixed_scratch
        + sum(use.spec.nbytes for use in (*way.blanks, *copied)),
        fixed_bytes=fixed_scratch + (0 if way.add_into else summed_bytes),
        seconds=cost.seconds,
        seconds_per_slice=_SECONDS_PER_CALL + _SECONDS_PER_BYTE * (whole_bytes + 2 * summed_bytes),
    )


def _unsliced_bytes(node: Node, way: Way) -> int:
    whole = (use for use in node.op.operands if use not in way.operands and use not in way.blanks)
    return sum(use.spec.nbytes for use in whole)


def probed_cost(
    wiring: Wiring,
    node: Node,
    real: Mapping[Value, Any],
    known: KnownCosts,
    most_bytes: float,
) -> Cost | None:
    """Estimates the cost of a kernel that is too large for a trial, from that of one slice."""
    op = node.sliceable
    if op is None or not node.ways:
        return None
    way = min(
        node.ways,
        key=lambda each: (
            _unsliced_bytes(node, each) > most_bytes / 4,
            Whole.SUMMED in each.results,
            -each.size(op),
        ),
    )
    cut, sketch, inputs = Cut(way), Sketch(), []
    held_bytes = sum(each.spec.nbytes for each in (*way.operands, *filter(None, op.results)))
    extent = cut.extent(op)
    length = max(1, min(extent // 8, int(extent * most_bytes / 4 / held_bytes)))
    span = range((extent - length) // 2, (extent + length) // 2)

    def fetch(use: Use) -> Ref:
        if use not in way.operands:
            inputs.extend(real_values(wiring.sized.program, [use.value], real))
            return sketch.input(use.spec)
        inputs.append(MADE_UP)
        sizes = cut.axis(way.operands[use]).sliced(use.sizes, len(way.needed(use, span)))
        return sketch.input(use.spec.resized(sizes))

    def number(_: int) -> Ref:
        inputs.append(MADE_UP)
        return sketch.input(NUMBER)

    sketch.outputs = list(way.write(make_piece(sketch, op, cut, span, fetch, number)))
    try:
        body = Body(sketch, inputs, known, most_bytes)
    except PlanError:
        return None
    scratch = max(
        (cost.scratch_bytes for cost in body.costs.values() if not cost.is_too_large), default=0
    )
    fixed, scale = min(scratch, _unsliced_bytes(node, way)), extent / length
    seconds = sum(cost.seconds for cost in body.costs.values())
    return Cost(fixed + int((scratch - fixed) * scale), seconds * scale, (), True)
