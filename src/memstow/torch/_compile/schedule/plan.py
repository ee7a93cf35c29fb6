"""A schedule that is ready to run."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from memstow.planning._schedule import Schedule
from memstow.torch._compile.ir.program import Program, Value
from memstow.torch._compile.lowering import builders
from memstow.torch._compile.lowering.executable import Executable
from memstow.torch._compile.schedule.audit import Audit
from memstow.torch._explanation import GraphReport

_MOST_BACKWARD_VARIANTS = 32


class LoweredSchedule:
    """A schedule's forward executable, with backward ones built on demand."""

    def __init__(
        self,
        program: Program,
        forward: Sequence[builders.KernelRun],
        backward: Sequence[builders.KernelRun],
        accumulating: Sequence[builders.KernelRun] | None = None,
    ) -> None:
        """`accumulating` needs the same saved tensors, and serves when gradients are consumed."""
        self._program = program
        self._backward_runs = {False: backward, True: accumulating or backward}
        self._has_two_orders = accumulating is not None
        self._backwards: dict[tuple[object, ...], Executable] = {}
        self.saved = self.backward().needs | {program.shape.slot}
        """The slots that backward needs filled, which include those that forward must save."""
        self.forward = builders.forward_executable(program, forward, self.saved)

    @classmethod
    def of(cls, program: Program, schedule: Schedule, accumulating: Schedule | None = None) -> Self:
        def halves(each: Schedule) -> tuple[list[builders.KernelRun], list[builders.KernelRun]]:
            return builders.split_at_turn(each, builders.kernel_runs(program, each))

        return cls(program, *halves(schedule), halves(accumulating)[1] if accumulating else None)

    def backward(
        self,
        absent: tuple[Value, ...] = (),
        *,
        may_overwrite: builders.Overwriting = builders.Overwriting.ANY,
        accumulates: bool = False,
    ) -> Executable:
        key = absent, may_overwrite, accumulates and self._has_two_orders
        if (executable := self._backwards.get(key)) is None:
            if len(self._backwards) >= _MOST_BACKWARD_VARIANTS:
                self._backwards.clear()
            executable = self._backwards[key] = builders.backward_executable(
                self._program,
                self._backward_runs[accumulates],
                absent=absent,
                may_overwrite=may_overwrite,
            )
        return executable


@dataclass(eq=False)
class Plan:
    """How the calls of one shape run, and what that is expected to take."""

    lowered: LoweredSchedule
    report: GraphReport
    audit: Audit | None = None
    """Under a budget, what compares the plan with its real runs."""
    consumed_bytes: int = 0
    """The gradients that its peak leaves out, since each is to be added to `.grad` on arrival."""
    surplus_bytes: int = 0
    """How far below the budget it aims, since real runs of earlier chains took that much more."""
    hooked_calls: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)
    """The pending calls that an outer checkpoint will rerun, which need this same plan."""

    @property
    def is_outdated(self) -> bool:
        """Whether real costs call for planning again, and no pending call still needs this plan."""
        if self.audit is None or self.hooked_calls:
            return False
        # Planning these again takes long, and would change the rounding from call to call.
        is_settled = self.report.sliced or self.report.fused
        return self.audit.is_over_budget if is_settled else self.audit.has_new_costs
