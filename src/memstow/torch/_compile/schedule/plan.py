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
    def __init__(
        self,
        program: Program,
        schedule: Schedule,
        report: GraphReport,
        *,
        accumulating: Schedule | None = None,
        learning: tuple[Shape, Costs] | None = None,
    ) -> None:
        """`accumulating` saves the same tensors, and suits gradients that are used up at once.

        With `learning`, kernels that have no cost yet are measured when they first run.
        """
        self.report = report
        self.learned: Costs = {}
        self.hooked_calls: weakref.WeakSet[object] = weakref.WeakSet()
        """A checkpoint around the graph will run these again, and needs the same plan then."""
        self._program = program
        self._learning = learning
        forward, backward = builders.halves(program, schedule)
        self._backward_runs = {
            False: backward,
            True: builders.halves(program, accumulating)[1] if accumulating else backward,
        }
        self._backwards: dict[tuple[object, ...], Executable] = {}
        self.saved = self.backward().needs | {program.shape.slot}
        """The slots that backward takes from forward, among others."""
        self.forward = builders.forward_executable(program, forward, self.saved, self._watch)

    @property
    def is_outdated(self) -> bool:
        return bool(self.learned) and not self.hooked_calls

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
                self._watch,
                absent=absent,
                may_overwrite=may_overwrite,
            )
        return executable

    def _watch(self, kernel: Kernel, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._learning is None or kernel.signature in self._learning[1]:
            return function
        device, shape, learned = self._program.device, self._learning[0], self.learned

        def learn(*operands: Any) -> Any:
            if kernel.signature in learned:
                return function(*operands)
            returned, learned[kernel.signature] = measure(device, kernel, function, operands, shape)
            return returned

        return learn
