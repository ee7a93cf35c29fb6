"""Puts the parts of a concatenation inside its result, and those of a split inside its input."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from memstow.planning._graph import Graph, Op
from memstow.planning._liveness import Lifetimes
from memstow.planning._trace import Buffer


@dataclass(eq=False)
class _Nest:
    """A buffer with those that lie inside it. It is placed as one, for as long as any is live."""

    outermost: int
    size: int
    lower: int
    upper: int
    last_rewrite: int
    """The last step at which an op works in place on any of it, or -1."""
    shifts: dict[int, int] = field(default_factory=dict)
    """For each buffer in it, the bytes from its start."""


def nested(graph: Graph, lifetimes: Lifetimes, alignment: int) -> Lifetimes:
    """The same buffers with parts inside their wholes, wherever that does not raise the peak."""
    nester = _Nester(graph, lifetimes, alignment)
    for step, op in enumerate(lifetimes.order):
        for whole in dict.fromkeys(whole for _, whole, _ in op.lies_within):
            nester.try_nesting(step, op, whole)
    nests = list(dict.fromkeys(nester.nest_of))
    names = lifetimes.tensors
    return Lifetimes(
        lifetimes.order,
        [Buffer(n.size, n.lower, n.upper, lifetimes.buffers[n.outermost].name) for n in nests],
        [[name for index in nest.shifts for name in names[index]] for nest in nests],
        {
            name: shift
            for nest in nests
            for index, shift in nest.shifts.items()
            if index != nest.outermost
            for name in names[index]
        },
    )


class _Nester:
    def __init__(self, graph: Graph, lifetimes: Lifetimes, alignment: int) -> None:
        self._alignment, self._outputs = alignment, set(graph.outputs)
        self._names = lifetimes.tensors
        self._buffer_of = {name: i for i, names in enumerate(self._names) for name in names}
        self.nest_of = [
            _Nest(index, *buffer[:3], -1, {index: 0})
            for index, buffer in enumerate(lifetimes.buffers)
        ]
        changes = [0] * (len(lifetimes.order) + 1)
        for buffer in lifetimes.buffers:
            changes[buffer.lower] += buffer.size
            changes[buffer.upper] -= buffer.size
        self._live = list(accumulate(changes))
        self._peak = max(self._live)
        self._made_at = {}
        for step, op in enumerate(lifetimes.order):
            aliases = {result for _, result in op.alias}
            for name in op.outputs:
                if name in self._buffer_of and name not in aliases:
                    self._made_at[name] = step
                    if step > (nest := self.nest_of[self._buffer_of[name]]).lower:
                        nest.last_rewrite = step

    def try_nesting(self, step: int, op: Op, whole: str) -> None:
        if whole not in self._buffer_of:
            return
        outer = self.nest_of[self._buffer_of[whole]]
        inner = dict(self._safe_parts(step, op, whole, outer))
        everything = [outer, *inner]
        lower, upper = min(n.lower for n in everything), max(n.upper for n in everything)
        live = [count + outer.size for count in self._live[lower:upper]]
        for nest in everything:
            for moment in range(nest.lower - lower, nest.upper - lower):
                live[moment] -= nest.size
        if max(live) > self._peak:
            return
        self._live[lower:upper] = live
        outer.lower, outer.upper = lower, upper
        outer.last_rewrite = max(nest.last_rewrite for nest in everything)
        start = outer.shifts[self._buffer_of[whole]]
        for nest, offset in inner.items():
            for index, shift in nest.shifts.items():
                outer.shifts[index], self.nest_of[index] = start + offset + shift, outer

    def _safe_parts(
        self, step: int, op: Op, whole: str, outer: _Nest
    ) -> Iterator[tuple[_Nest, int]]:
        is_split = whole in op.inputs
        for part, its_whole, offset in op.lies_within:
            if its_whole != whole or part not in self._buffer_of or offset % self._alignment:
                continue
            nest = self.nest_of[self._buffer_of[part]]
            source, result = (outer, nest) if is_split else (nest, outer)
            if nest is outer or nest.outermost != self._buffer_of[part]:
                continue
            if self._made_at.get(part if is_split else whole) != step or result.lower != step:
                continue
            # The caller may write to one output, which must change no other.
            if any(not self._outputs.isdisjoint(self._names[index]) for index in source.shifts):
                continue
            # While both hold the same bytes, no op may write over either.
            if source.upper == step + 1 or max(outer.last_rewrite, nest.last_rewrite) < step:
                yield nest, offset
