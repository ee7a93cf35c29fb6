"""Gives each call of a graph a plan, and decides when a new one is worth making."""

import contextlib
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from memstow._errors import BudgetError, HookError
from memstow._sizes import format_enough, format_size
from memstow.planning._graph import Graph
from memstow.planning._schedule import Rules, Schedule, Scheduler
from memstow.planning._schedule_check import check_schedule
from memstow.runtime._caches import make_room
from memstow.torch._compile.ir.program import Program
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._compile.schedule.plan import Plan
from memstow.torch._compile.schedule.profiler import Costs, KernelProfiler, profiling_lock
from memstow.torch._explanation import GraphReport
from memstow.torch._hooks.install import install_if_absent, is_installed

MIN_BUDGET = "min"

# With no budget, a plan is reused until the tensors have grown by this factor.
_REPLAN_GROWTH = 1.5
_SHAPES_PLANNED = 512
_SCHEDULES_KEPT = 16
# After this many searches, each new one aims `_MARGIN` below the budget, so that its schedule fits
# somewhat larger shapes too.
_EXACT_SEARCHES = 3
_MARGIN = 0.1
# A schedule made for another shape is not reused if it leaves more than this share of the budget
# unused, since it would recompute more than it needs to.
_MOST_UNUSED = 0.25


class UnbudgetedPlanner:
    """Plans a graph that has no budget. A plan is valid for every shape, so it rarely replans."""

    def __init__(self, program: Program, name: str) -> None:
        self._program = program
        self._name = name
        self._profiler = KernelProfiler(program, has_budget=False)
        self._sizes = Counter(
            value.layout.nbytes for k in program.kernels for value in k.results if value.layout
        )
        self._plan: Plan | None = None
        self._ceiling = 0.0
        self._last_shape: Shape | None = None

    def plan_for(self, inputs: Sequence[Any], shape: Shape) -> Plan:
        if self._plan is None or shape is not self._last_shape:
            total = sum(shape(size) * count for size, count in self._sizes.items())
            with profiling_lock():
                if self._plan is None or total > self._ceiling:
                    self._plan, self._ceiling = self._make(inputs, shape), total * _REPLAN_GROWTH
                self._last_shape = shape
        return self._plan

    def _make(self, inputs: Sequence[Any], shape: Shape) -> Plan:
        # Without a C++ compiler there is no hook. The backend still works, but cannot measure
        # scratch.
        with contextlib.suppress(HookError):
            install_if_absent()
        flow = Dataflow(self._program, shape, self._profiler.costs(inputs, shape))
        graph, rules = flow.graph(), flow.rules()
        scheduler = Scheduler(graph, rules)
        listed = scheduler.as_listed()
        best = scheduler.reordered() if is_installed() else listed
        for schedule in (listed, best):
            check_schedule(graph, rules, schedule)
        report = _report(self._name, None, flow, graph, rules, best)
        return Plan(self._program, best, report, accumulating=listed)


class _Entry(NamedTuple):
    plan: Plan
    costs: Costs


class BudgetPlanner:
    """Plans a graph under a budget. It profiles each new shape, so its plans are known to fit."""

    def __init__(self, program: Program, name: str, budget: int | str) -> None:
        self._program = program
        self._name = name
        self._budget = budget
        self._profiler = KernelProfiler(program, has_budget=True)
        self._entries: dict[Hashable, _Entry] = {}
        self._schedules: deque[Schedule] = deque(maxlen=_SCHEDULES_KEPT)

    def plan_for(self, inputs: Sequence[Any], shape: Shape) -> Plan:
        key = shape.key, self._program.device.kernel_config()
        if (entry := self._entries.get(key)) and not entry.plan.is_outdated:
            return entry.plan
        with profiling_lock():
            entry = self._entries.get(key)
            if entry is None:
                self._require_measurable()
                entry = self._make(shape, self._profiler.costs(inputs, shape))
                make_room(self._entries, _SHAPES_PLANNED)
            elif entry.plan.is_outdated:
                entry = self._make(shape, entry.costs | entry.plan.new_costs)
            self._entries[key] = entry
        return entry.plan

    def _require_measurable(self) -> None:
        if not self._program.is_on_device:
            raise BudgetError(f"{self._name} cannot have a budget: its tensors are not on the CPU")
        if not self._program.symbols.are_bounded:
            raise BudgetError(
                f"{self._name} cannot have a budget: a tensor's size depends on data and has no "
                "bound. Give it one with torch._check"
            )
        install_if_absent()

    def _make(self, shape: Shape, costs: Costs) -> _Entry:
        flow = Dataflow(self._program, shape, costs)
        graph, rules = flow.graph(holds_tangents=True), flow.rules()
        scheduler = Scheduler(graph, rules)
        if isinstance(self._budget, str):
            schedule = self._least(scheduler, flow.seconds)
        else:
            schedule = self._within(self._budget, flow, rules, scheduler)
        check_schedule(graph, rules, schedule)
        report = _report(self._name, self._budget, flow, graph, rules, schedule)
        return _Entry(Plan(self._program, schedule, report, profiling=(shape, costs)), costs)

    def _least(self, scheduler: Scheduler, seconds: Mapping[str, float]) -> Schedule:
        """A schedule with the lowest peak, or after a few searches, an earlier one of like size."""
        if len(self._schedules) >= _EXACT_SEARCHES:
            peaks = [(old.peak_bytes, scheduler.like(old)) for old in self._schedules]
            near = [
                new
                for old, new in peaks
                if old / _REPLAN_GROWTH <= new.peak_bytes <= old * _REPLAN_GROWTH
            ]
            if near:
                return min(near, key=lambda schedule: schedule.peak_bytes)
        self._schedules.append(scheduler.within(0, seconds))
        return self._schedules[-1]

    def _within(self, budget: int, flow: Dataflow, rules: Rules, exact: Scheduler) -> Schedule:
        """A fast schedule that fits the budget, reused if possible.

        Raises BudgetError if none fits.
        """
        # The caller's loss is computed outside the graph, but counts towards the peak that the
        # caller sees, so room is left for it where the budget allows.
        headroom = min(3 * flow.tangent_bytes, budget // 8)
        with_headroom = Scheduler(flow.graph(holds_tangents=True, headroom=headroom), rules)
        if (listed := with_headroom.as_listed()).peak_bytes <= budget:
            return exact.like(listed)
        near = [
            schedule
            for schedule in map(with_headroom.like, self._schedules)
            if (1 - _MOST_UNUSED) * budget <= schedule.peak_bytes <= budget
        ]
        if near:
            return exact.like(min(near, key=lambda s: _seconds(s, flow.seconds)))
        margin = _MARGIN if len(self._schedules) >= _EXACT_SEARCHES else 0
        schedule = with_headroom.within(int(budget * (1 - margin)), flow.seconds)
        fits = schedule.peak_bytes <= budget
        schedule = exact.like(schedule) if fits else exact.within(budget, flow.seconds)
        if schedule.peak_bytes > budget:
            raise BudgetError(
                f"{self._name} needs a budget of at least {format_enough(schedule.peak_bytes)} "
                f"for these shapes, and was given {format_size(budget)}",
                schedule.peak_bytes,
            )
        self._schedules.append(schedule)
        return schedule


def _seconds(schedule: Schedule, seconds: Mapping[str, float]) -> float:
    return sum(seconds.get(op.name, 0) for op, _ in schedule.steps)


def _report(
    name: str,
    budget: int | str | None,
    flow: Dataflow,
    graph: Graph,
    rules: Rules,
    schedule: Schedule,
) -> GraphReport:
    """Summarizes a schedule for `memstow.explain`, beside the peak that eager would have."""
    once = {op.name for op in graph.ops}
    counts: Counter[str] = Counter()
    times: dict[str, float] = {}
    for op, _ in schedule.steps:
        if op.name not in once:
            counts[op.op] += 1
            times[op.op] = times.get(op.op, 0) + flow.seconds[op.name]
        once.discard(op.name)
    before = Scheduler(*flow.as_in_eager(graph)).as_listed()
    return GraphReport(
        name=name,
        is_training=rules.turn is not None,
        budget=budget,
        peak_bytes_before=before.peak_bytes,
        peak_bytes=schedule.peak_bytes,
        in_place=sum(step.overwrites is not None for step in schedule.steps),
        recomputed={kind: counts[kind] for kind in sorted(times, key=times.__getitem__)[::-1]},
        seconds=_seconds(schedule, flow.seconds) - sum(times.values()),
        extra_seconds=sum(times.values()),
    )
