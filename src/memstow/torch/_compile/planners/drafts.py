"""A schedule for one shape, with or without chains, and how it becomes a plan."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from memstow.planning._graph import Graph
from memstow.planning._schedule import Schedule
from memstow.planning._schedule_check import check_schedule
from memstow.torch._compile.fusion.fuser import Fused, Fuser
from memstow.torch._compile.ir.program import Call, Program, Value
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.ir.sized import SizedProgram
from memstow.torch._compile.lowering.builders import forward_executable
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._compile.schedule.profiler import MADE_UP, Costs, real_roots, real_values
from memstow.torch._compile.schedule.reports import make_report
from memstow.torch._compile.slicing.bodies import MeasuredLoop, trial_inputs
from memstow.torch._compile.slicing.chains import Chain
from memstow.torch._compile.slicing.loop import Part
from memstow.torch._compile.slicing.search import Sliced
from memstow.torch._explanation import GraphReport, SliceReport


class Draft(NamedTuple):
    program: Program
    shape: Shape
    costs: Costs
    flow: Dataflow
    graph: Graph
    schedule: Schedule
    sliced: Sliced | None = None

    @classmethod
    def of(cls, sliced: Sliced, shape: Shape) -> "Draft":
        flow, graph, scheduler = sliced.outline.problem(sliced.costs)
        schedule = scheduler.like(sliced.schedule)
        check_schedule(graph, flow.rules(), schedule)
        return cls(sliced.outline.program, shape, sliced.costs, flow, graph, schedule, sliced)

    @property
    def peak_bytes(self) -> int:
        return self.schedule.peak_bytes

    def report(self, name: str, budget: int | str | None) -> GraphReport:
        if self.sliced is None:
            return make_report(name, budget, self.flow, self.graph, self.schedule)
        whole, loops = self.sliced.whole, self.sliced.loops
        repeated = sum(loop.seconds * _repeated_share(c, whole) for c, loop in loops.items())
        report = make_report(
            name,
            budget,
            self.flow,
            self.graph,
            self.schedule,
            whole=whole,
            repeated_seconds=repeated,
        )
        again = (m.node.kernel.kind for c in loops for m in c.members if m.is_recomputed)
        bodies = (loop.bodies[0][1] for loop in loops.values())
        return dataclasses.replace(
            report,
            in_place=report.in_place
            + sum(bool(s.overwrites) for body in bodies for s in body.steps),
            recomputed=dict(Counter(report.recomputed) + Counter(again)),
            sliced=tuple(_describe(chain, loop) for chain, loop in loops.items()),
        )

    def fused(self, fuser: Fuser, inputs: Sequence[Any], limit: int, *, freezes: bool) -> Fused:
        """Compiles stretches, those inside its chains too, without passing this limit."""
        real = real_roots(self.program, inputs, self.shape)
        frozen = {root: real[root] for root in self.program.weights if freezes and root in real}
        inner: list[Fused] = []
        peak_bytes = 0
        if self.sliced:
            spare = self.sliced.outline.spare_bytes(self.schedule, limit)
            for chain, measured in self.sliced.loops.items():
                room = measured.scratch_bytes - measured.reserved_bytes + spare[chain]
                inner += (bodies := self._fuse_loop(fuser, chain, (real, frozen), room))
                peak_bytes = max(peak_bytes, limit - room + max(each.peak_bytes for each in bodies))
        sized = SizedProgram(self.program, self.shape)
        outer = fuser.fuse(sized, self.graph, self.schedule, self.flow.seconds, real, limit, frozen)
        return outer._replace(
            peak_bytes=max(outer.peak_bytes, peak_bytes),
            kernel_count=outer.kernel_count + sum(each.kernel_count for each in inner),
            saved_seconds=outer.saved_seconds + sum(each.saved_seconds for each in inner),
        )

    def _fuse_loop(
        self, fuser: Fuser, chain: Chain, roots: Sequence[Mapping[Value, Any]], room: int
    ) -> list[Fused]:
        """`roots` has the program's real roots, and then those of them that are frozen."""
        assert self.sliced is not None
        measured = self.sliced.loops[chain]
        loop, found, bodies = measured.loop, [], []
        real_tensors, frozen_tensors = (
            [
                *real_values(
                    self.program, chain.operands, {**each, self.program.shape: self.shape}
                ),
                *(MADE_UP for _ in loop.totals),
            ]
            for each in roots
        )
        for position, (body, schedule) in enumerate(measured.bodies):
            slices = [each for each in loop.slices if each.body == position]
            parts, program = slices[0].inputs, body.program
            real = real_roots(program, trial_inputs(parts, real_tensors), body.shape)
            # Only a whole weight is the same in every slice.
            frozen = {
                value: frozen_tensors[part.tensor]
                for value, part in zip(program.inputs, parts, strict=True)
                if roots[1]
                and isinstance(part, Part)
                and part.axis is None
                and frozen_tensors[part.tensor] is not MADE_UP
            }
            sized = SizedProgram(program, body.shape)
            fused = fuser.fuse(sized, body.graph, schedule, body.flow.seconds, real, room, frozen)
            bodies.append((program, forward_executable(program, fused.forward, ())))
            # A chain's kernels are counted once, however many bodies it has.
            count = 0 if position else fused.kernel_count
            found.append(
                fused._replace(kernel_count=count, saved_seconds=fused.saved_seconds * len(slices))
            )
        kernel = self.sliced.outline.kernels[chain]
        kernel.call = Call(dataclasses.replace(loop, bodies=bodies), chain.operands)
        return found


def _repeated_share(chain: Chain, whole: Dataflow) -> float:
    """The share of a chain's time that goes to kernels which have run before."""
    seconds = {member: whole.seconds[member.node.kernel.name] for member in chain.members}
    repeated = sum(each for member, each in seconds.items() if member.is_recomputed)
    return repeated / sum(seconds.values()) if repeated else 0.0


def _describe(chain: Chain, measured: MeasuredLoop) -> SliceReport:
    sliced = (
        (result, dim, member)
        for member in chain.members
        for result, dim in (
            *zip(member.node.op.results, member.cut.way.results, strict=True),
            *member.cut.way.operands.items(),
        )
        if result and isinstance(dim, int)
    )
    largest, dim, _ = max(sliced, key=lambda each: each[0].spec.nbytes)
    kinds = Counter(member.node.kernel.kind for member in chain.members)
    return SliceReport(
        chain.is_backward, dict(kinds.most_common()), largest.sizes, dim, len(measured.loop.slices)
    )
