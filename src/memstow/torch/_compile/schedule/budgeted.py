"""Plans a graph under a budget: measures each new shape, and keeps a plan for each."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from memstow._errors import BudgetError
from memstow.planning._schedule import Schedule, Scheduler
from memstow.planning._schedule_check import check_schedule
from memstow.runtime._caches import make_room
from memstow.torch._compile.ir.program import Program
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.schedule.audit import Audit
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._compile.schedule.plan import LoweredSchedule, Plan
from memstow.torch._compile.schedule.plan_cache import PlanCache, Stored
from memstow.torch._compile.schedule.profiler import Costs, KernelProfiler, profiling_lock
from memstow.torch._compile.schedule.reports import make_report, refusal
from memstow.torch._compile.schedule.searches import Searches

_SHAPES_PLANNED = 512
_LOWERED_KEPT = 16


class BudgetPlanner:
    """Scratch does not grow steadily with size, so only a measured shape is known to fit."""

    def __init__(self, program: Program, name: str, budget: int | str, cache: PlanCache) -> None:
        self._program = program
        self._name = name
        self._budget = budget
        self._cache = cache
        self._profiler = KernelProfiler(program, has_budget=True)
        self._plans: dict[Hashable, Plan] = {}
        self._searches = {each: Searches(budget, accumulates=each) for each in (False, True)}
        self._lowered: dict[Hashable, LoweredSchedule] = {}

    def plan_for(self, inputs: Sequence[Any], shape: Shape, *, accumulates: bool) -> Plan:
        """With `accumulates`, every parameter has a `.grad` to which its gradient will be added."""
        # This plan alone decides whether the budget is refused, since the first pass needs it.
        first = self._plan(inputs, shape, None)
        later = self._plan(inputs, shape, first) if accumulates else first
        is_lower = later.report.peak_bytes < first.report.peak_bytes
        return later if is_lower or self._fits(later) else first

    def _fits(self, plan: Plan) -> bool:
        return isinstance(self._budget, int) and plan.report.peak_bytes <= self._budget

    def _plan(self, inputs: Sequence[Any], shape: Shape, first: Plan | None) -> Plan:
        """The plan for a first pass, or given that, the plan for a pass that accumulates."""
        accumulates = first is not None
        key = shape.key, self._program.device.kernel_config(), accumulates
        if (plan := self._plans.get(key)) and not plan.is_outdated:
            return plan
        with profiling_lock():
            plan = self._plans.get(key)
            if plan is None:
                self._require_measurable()
                stored = self._cache.load(shape, accumulates=accumulates)
                if first and first.audit:
                    costs = first.audit.costs
                else:
                    costs = stored.costs if stored else self._profiler.costs(inputs, shape)
                plan = self._make(shape, costs, accumulates, stored, saves=True)
                make_room(self._plans, _SHAPES_PLANNED)
            elif plan.audit and plan.is_outdated:
                # What real values took is not saved, since the next process has other values.
                plan = self._make(shape, plan.audit.costs, accumulates, None, saves=False)
            self._plans[key] = plan
        return plan

    def _require_measurable(self) -> None:
        if not self._program.is_on_device:
            raise BudgetError(
                f"{self._name} cannot have a budget: its tensors are not on the CPU or on one GPU"
            )
        if not self._program.symbols.are_bounded:
            raise BudgetError(
                f"{self._name} cannot have a budget: a tensor's size depends on data and has no "
                "bound. Give it one with torch._check"
            )
        self._program.device.start_measuring()

    def _make(
        self, shape: Shape, costs: Costs, accumulates: bool, stored: Stored | None, *, saves: bool
    ) -> Plan:
        flow = Dataflow(self._program, shape, costs)
        graph, rules = flow.graph(holds_tangents=True, accumulates=accumulates), flow.rules()
        scheduler, searches = Scheduler(graph, rules), self._searches[accumulates]
        is_current = stored is not None and stored.costs == costs
        if stored and is_current and (schedule := stored.schedule(scheduler, graph, rules)):
            searches.remember(schedule)
        else:
            schedule = searches.schedule_for(flow, rules, scheduler)
            check_schedule(graph, rules, schedule)
            if saves:
                self._cache.save(shape, costs, schedule, accumulates=accumulates)
        if not accumulates and isinstance(self._budget, int) and schedule.peak_bytes > self._budget:
            raise refusal(self._name, self._budget, flow, graph, schedule)
        report = make_report(self._name, self._budget, flow, graph, rules, schedule)
        names = [step.op.name for step in schedule.steps]
        peak_with = functools.partial(_peak_with, self._program, shape, names, accumulates)
        audit = Audit(self._program.device, shape, costs, report, peak_with)
        return Plan(self._lower(schedule), report, audit, flow.gradient_bytes * accumulates)

    def _lower(self, schedule: Schedule) -> LoweredSchedule:
        """Shapes that share a schedule share its executables too."""
        key = tuple((op.name, overwrites) for op, overwrites in schedule.steps)
        if key not in self._lowered:
            make_room(self._lowered, _LOWERED_KEPT)
            self._lowered[key] = LoweredSchedule(self._program, schedule)
        return self._lowered[key]


def _peak_with(
    program: Program, shape: Shape, steps: Sequence[str], accumulates: bool, costs: Costs
) -> int:
    flow = Dataflow(program, shape, costs)
    graph = flow.graph(holds_tangents=True, accumulates=accumulates)
    return Scheduler(graph, flow.rules()).from_names(steps).peak_bytes
