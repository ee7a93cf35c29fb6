"""Plans a graph that has no budget."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from memstow._errors import HookError
from memstow.planning._schedule import Scheduler
from memstow.planning._schedule_check import check_schedule
from memstow.torch._compile.ir.program import Program
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._compile.schedule.plan import LoweredSchedule, Plan
from memstow.torch._compile.schedule.plan_cache import PlanCache
from memstow.torch._compile.schedule.profiler import KernelProfiler, profiling_lock
from memstow.torch._compile.schedule.reports import make_report

# A plan is reused until the tensors have grown by this factor.
_REPLAN_GROWTH = 1.5


class UnbudgetedPlanner:
    """A plan is valid for every shape, so this rarely makes a new one."""

    def __init__(self, program: Program, name: str, cache: PlanCache) -> None:
        self._program = program
        self._name = name
        self._cache = cache
        self._profiler = KernelProfiler(program, has_budget=False)
        self._sizes = Counter(
            value.layout.nbytes for k in program.kernels for value in k.results if value.layout
        )
        self._plan: Plan | None = None
        self._ceiling = 0.0
        self._last_shape: Shape | None = None

    def plan_for(self, inputs: Sequence[Any], shape: Shape, *, accumulates: bool) -> Plan:
        """One plan has a backward pass for accumulating too, so `accumulates` does not matter."""
        if self._plan is None or shape is not self._last_shape:
            total = sum(shape(size) * count for size, count in self._sizes.items())
            with profiling_lock():
                if self._plan is None or total > self._ceiling:
                    self._plan, self._ceiling = self._make(inputs, shape), total * _REPLAN_GROWTH
                self._last_shape = shape
        return self._plan

    def _make(self, inputs: Sequence[Any], shape: Shape) -> Plan:
        program = self._program
        # Without a C++ compiler there is no hook. The backend still works, but cannot measure
        # scratch.
        try:
            program.device.start_measuring()
            is_measured = True
        except HookError:
            is_measured = False
        stored = self._cache.load(shape) if is_measured else None
        costs = stored.costs if stored else self._profiler.costs(inputs, shape)
        flow = Dataflow(program, shape, costs)
        graph, rules = flow.graph(), flow.rules()
        scheduler = Scheduler(graph, rules)
        listed = best = scheduler.as_listed()
        if is_measured and (known := stored and stored.schedule(scheduler, graph, rules)):
            best = known
        elif is_measured:
            best = scheduler.reordered()
            self._cache.save(shape, costs, best)
        for schedule in (listed, best):
            check_schedule(graph, rules, schedule)
        report = make_report(self._name, None, flow, graph, best)
        return Plan(LoweredSchedule.of(program, best, accumulating=listed), report)
