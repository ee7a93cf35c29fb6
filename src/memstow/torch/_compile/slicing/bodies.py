"""Turns the slices of a chain into programs, measures them, and makes the loop that runs them."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from memstow.planning._schedule import Schedule, Scheduler
from memstow.planning._schedule_check import check_schedule
from memstow.torch._compile.ir.program import Value
from memstow.torch._compile.ir.sized import SizedProgram
from memstow.torch._compile.ir.sketch import Sketch
from memstow.torch._compile.lowering import builders
from memstow.torch._compile.lowering.executable import Executable
from memstow.torch._compile.passes import cross_entropy
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._compile.schedule.profiler import (
    MADE_UP,
    SLACK_BYTES,
    KernelProfiler,
    KnownCosts,
    real_values,
)
from memstow.torch._compile.slicing.chains import Chain
from memstow.torch._compile.slicing.check import check_loop
from memstow.torch._compile.slicing.loop import Loop, Part, Slice, number
from memstow.torch._compile.slicing.pieces import SliceWriter, totals_of
from memstow.torch._compile.slicing.spans import spans_of
from memstow.torch._compile.translation.translator import translate_as_is


class Body:
    """The program of one slice, which all slices of the same geometry share."""

    def __init__(
        self, sketch: Sketch, inputs: Sequence[Any], known: KnownCosts, most_bytes: float
    ) -> None:
        """`inputs` has real tensors, or `MADE_UP`. No trial takes more than `most_bytes`."""
        cross_entropy.rewrite(module := sketch.graph())
        self.program = program = translate_as_is(module)
        self.shape = program.symbols.bind(())
        for kernel in program.forward:
            # What a body writes to is never real in a trial.
            if not kernel.is_functional:
                kernel.trial = kernel.call
        profiler = KernelProfiler(program, has_budget=True, known=known)
        self.costs = profiler.costs(inputs, self.shape, most_bytes=most_bytes)
        self.flow = Dataflow(program, self.shape, self.costs)
        self.graph, self._rules = self.flow.graph(), self.flow.rules()
        self._scheduler = Scheduler(self.graph, self._rules)
        self._listed = self._scheduler.as_listed()

    @property
    def is_measured(self) -> bool:
        return not any(cost.is_too_large for cost in self.costs.values())

    def schedule_within(self, room: int) -> Schedule:
        return self._listed if self._listed.peak_bytes <= room else self._reordered

    @functools.cached_property
    def _reordered(self) -> Schedule:
        return self._scheduler.reordered()

    def executable(self, schedule: Schedule) -> Executable:
        check_schedule(self.graph, self._rules, schedule)
        runs = [run for run in builders.kernel_runs(self.program, schedule) if run]
        return builders.forward_executable(self.program, runs, ())


class MeasuredLoop(NamedTuple):
    loop: Loop
    bodies: Sequence[tuple[Body, Schedule]]
    seconds: float

    @property
    def reserved_bytes(self) -> int:
        """What the loop holds beside its bodies and its results."""
        numbers = max(sum(isinstance(p, int) for p in each.inputs) for each in self.loop.slices)
        taken = self.bodies[0][0].program.device.bytes_taken
        wide = (t.spec.nbytes for t in self.loop.totals if t.spec != t.result)
        return sum(map(taken, wide)) + 2 * numbers * SLACK_BYTES

    @property
    def scratch_bytes(self) -> int:
        return self.reserved_bytes + max(schedule.peak_bytes for _, schedule in self.bodies)


class LoopMaker:
    """Makes the loops of one program at one shape."""

    def __init__(
        self,
        sized: SizedProgram,
        real: Mapping[Value, Any],
        known: KnownCosts,
        most_bytes: float,
    ) -> None:
        self._sized, self._real, self._known, self._most_bytes = sized, real, known, most_bytes
        self._bodies: dict[Hashable, Body] = {}

    def make(
        self, chain: Chain, count: int, room: int, *, channels_last: bool = False
    ) -> MeasuredLoop:
        """A loop of `count` slices. It may need more scratch than `room`."""
        program, totals = self._sized.program, totals_of(chain)
        operands = real_values(program, chain.operands, self._real)
        tensors = [*operands, *(MADE_UP for _ in totals)]
        positions: dict[Body, int] = {}
        slices = []
        for index in range(count):
            spans = spans_of(chain, index, count)
            writer = SliceWriter(
                chain,
                spans,
                totals,
                widens_products=program.device.widens_cheaply,
                channels_last=channels_last,
            )
            if (key := writer.sketch.key()) not in self._bodies:
                inputs = trial_inputs(writer.inputs, tensors)
                self._bodies[key] = Body(writer.sketch, inputs, self._known, self._most_bytes)
            shares = [spans.owned[member] for member in chain.members for _ in member.sinks]
            body = positions.setdefault(self._bodies[key], len(positions))
            slices.append(Slice(body, writer.inputs, shares))
        room -= sum(total.spec.nbytes for total in totals if total.spec != total.result)
        bodies = [(body, body.schedule_within(room)) for body in positions]
        loop = Loop(totals, slices, [(body.program, body.executable(s)) for body, s in bodies])
        extents = [member.extent for member in chain.members for _ in member.sinks]
        check_loop(loop, [*map(self._sized.spec, chain.operands)], extents)
        seconds = [body.flow.seconds_of(schedule) for body, schedule in bodies]
        return MeasuredLoop(loop, bodies, sum(seconds[each.body] for each in slices))


def trial_inputs(parts: Sequence[Part | int], tensors: Sequence[Any]) -> list[Any]:
    """A body's inputs, given the loop's tensors. Either may be `MADE_UP`."""

    def made(part: Part | int) -> Any:
        if isinstance(part, int):
            return number(part)
        return MADE_UP if tensors[part.tensor] is MADE_UP else part.of(tensors[part.tensor])

    return [*map(made, parts)]
