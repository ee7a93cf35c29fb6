"""A schedule with a name of its own for each copy of a tensor, so that its steps can be merged."""

from collections.abc import Sequence
from typing import NamedTuple

from memstow.planning._graph import Graph, Op
from memstow.planning._schedule import Rules, Schedule, Step
from memstow.planning._schedule_check import check_schedule
from memstow.torch._compile.ir.program import TURN


class Merged(NamedTuple):
    """Steps that run as one. It frees none of its operands before it ends."""

    steps: range
    peak_bytes: int
    """What it adds to the bytes that were live before it, its results included."""


class Lifetimes:
    def __init__(self, graph: Graph, schedule: Schedule) -> None:
        self._live_bytes = schedule.live_bytes
        self._sizes: dict[str, int] = {}
        self._births: dict[str, int] = {}
        self._deaths: dict[str, int] = {}
        self._steps: list[Step] = []
        self._originals: dict[str, str] = {}
        latest: dict[str, str] = {}
        for time, (op, overwrites) in enumerate(schedule.steps):
            reads, old = [latest[name] for name in op.inputs], overwrites and latest[overwrites]
            for name in reads:
                end = len(schedule.steps) if op.name == TURN else time
                self._deaths[name] = max(self._deaths[name], end)
            for name in op.outputs:
                copy = latest[name] = f"{name} at {time}"
                self._sizes[copy], self._originals[copy] = graph.tensors[name], name
                self._births[copy] = self._deaths[copy] = time
            writes = [latest[name] for name in op.outputs]
            name = TURN if op.name == TURN else f"step {time}"
            inplace = [(old, writes[0])] if old else []
            self._steps.append(Step(Op(name, op.op, reads, writes, inplace=inplace), old))

    def live_before(self, time: int) -> int:
        op, overwrites = self._steps[time]
        made = sum(self._sizes[name] for name in op.outputs)
        return self._live_bytes[time] - made + (self._sizes[overwrites] if overwrites else 0)

    def longest_within(self, steps: range, limit: int) -> range:
        """The first of these steps, as many as stay within the limit while their operands live."""
        held = 0
        for time in steps:
            op, overwrites = self._steps[time]
            older = [name for name in set(op.inputs) if self._births[name] < steps.start]
            extra = self._sizes[overwrites] if overwrites in older else 0
            if self._live_bytes[time] + held + extra > limit:
                return range(steps.start, time)
            held += sum(self._sizes[name] for name in older if self._deaths[name] == time)
        return steps

    def results(self, steps: range) -> dict[str, int]:
        """The size of each tensor that these steps make and later ones read, by its first name."""
        return {self._originals[name]: self._sizes[name] for name in self._kept(steps)}

    def checked_peak(self, merged: Sequence[Merged]) -> int:
        """The peak once these steps are merged. The schedule's checker has to agree with it."""
        sizes, steps, live_bytes = dict(self._sizes), list(self._steps), list(self._live_bytes)
        for span, peak_bytes in sorted(merged, key=lambda each: -each.steps.start):
            read = (name for time in span for name in self._steps[time].op.inputs)
            operands = list(dict.fromkeys(name for name in read if self._births[name] < span.start))
            kept, name = self._kept(span), f"steps from {span.start}"
            sizes[name] = peak_bytes - sum(sizes[each] for each in kept)
            steps[span.start : span.stop] = [Step(Op(name, "", operands, [*kept, name]), None)]
            live_bytes[span.start : span.stop] = [self.live_before(span.start) + peak_bytes]
        ops = [step.op for step in steps]
        graph = Graph({name: sizes[name] for op in ops for name in op.outputs}, ops)
        check_schedule(graph, Rules(turn=TURN), Schedule(steps, max(live_bytes)))
        return max(live_bytes)

    def _kept(self, steps: range) -> list[str]:
        made = (name for time in steps for name in self._steps[time].op.outputs)
        return [name for name in made if self._deaths[name] >= steps.stop]
