"""A schedule that is ready to run."""

import weakref
from collections.abc import Callable
from typing import Any

from memstow.planning._schedule import Schedule
from memstow.torch._compile.ir.program import Kernel, Program, Value
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.lowering import builders
from memstow.torch._compile.lowering.executable import Executable
from memstow.torch._compile.schedule.profiler import Costs, measure
from memstow.torch._explanation import GraphReport

_MOST_BACKWARD_VARIANTS = 32


class Plan:
    """A schedule lowered to a forward executable, with backward executables built on demand."""

    def __init__(
        self,
        program: Program,
        schedule: Schedule,
        report: GraphReport,
        *,
        accumulating: Schedule | None = None,
        profiling: tuple[Shape, Costs] | None = None,
    ) -> None:
        """Lowers `schedule`.

        `accumulating` is another schedule that saves the same tensors, for use when gradients are
        consumed on arrival. With `profiling`, kernels that have no cost yet are measured when they
        first run.
        """
        self.report = report
        self.new_costs: Costs = {}
        self.hooked_calls: weakref.WeakSet[object] = weakref.WeakSet()
        """The pending calls that an outer checkpoint will rerun, which need this same plan."""
        self._program = program
        self._profiling = profiling
        forward, backward = builders.split_at_turn(program, schedule)
        self._backward_runs = {
            False: backward,
            True: builders.split_at_turn(program, accumulating)[1] if accumulating else backward,
        }
        self._backwards: dict[tuple[object, ...], Executable] = {}
        self.saved = self.backward().needs | {program.shape.slot}
        """The slots that backward needs filled, which include those that forward must save."""
        self.forward = builders.forward_executable(
            program, forward, self.saved, self._wrap_for_profiling
        )

    @property
    def is_outdated(self) -> bool:
        """Whether new costs call for planning again, and no pending call still needs this plan."""
        return bool(self.new_costs) and not self.hooked_calls

    def backward(
        self,
        absent: tuple[Value, ...] = (),
        *,
        may_overwrite: builders.Overwriting = builders.Overwriting.ANY,
        accumulates: bool = False,
    ) -> Executable:
        key = absent, may_overwrite, accumulates
        if (executable := self._backwards.get(key)) is None:
            if len(self._backwards) >= _MOST_BACKWARD_VARIANTS:
                self._backwards.clear()
            executable = self._backwards[key] = builders.backward_executable(
                self._program,
                self._backward_runs[accumulates],
                self._wrap_for_profiling,
                absent=absent,
                may_overwrite=may_overwrite,
            )
        return executable

    def _wrap_for_profiling(
        self, kernel: Kernel, function: Callable[..., Any]
    ) -> Callable[..., Any]:
        if self._profiling is None or kernel.signature in self._profiling[1]:
            return function
        device, shape, new_costs = self._program.device, self._profiling[0], self.new_costs

        def run_and_profile(*operands: Any) -> Any:
            if kernel.signature in new_costs:
                return function(*operands)
            returned, new_costs[kernel.signature] = measure(
                device, kernel, function, operands, shape
            )
            return returned

        return run_and_profile
