"""Plans a graph shape by shape, as a budget and compiled kernels both need."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from cachetools import FIFOCache

from memstow._errors import BudgetError
from memstow._locks import ProcessLock
from memstow.planning._schedule import Scheduler
from memstow.planning._schedule_check import check_schedule
from memstow.torch._compile import internals
from memstow.torch._compile.fusion.fuser import Fuser
from memstow.torch._compile.ir.program import Program
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.options import INDUCTOR, Options
from memstow.torch._compile.planners.drafts import Draft
from memstow.torch._compile.schedule.audit import Audit
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._compile.schedule.plan import LoweredSchedule, Plan
from memstow.torch._compile.schedule.plan_cache import PlanCache
from memstow.torch._compile.schedule.profiler import Costs, KernelProfiler, profiling_lock
from memstow.torch._compile.schedule.reports import refusal
from memstow.torch._compile.schedule.searches import Searches
from memstow.torch._compile.slicing.slicer import Slicer

_SHAPES_PLANNED = 512
_LOWERED_KEPT = 16
# Inductor takes long for each shape, so later shapes keep PyTorch's own kernels.
_SHAPES_FUSED = 8

# A shape that has its plan must not wait for `profiling_lock` while another is planned.
_plans_lock = ProcessLock()


class _Request(NamedTuple):
    inputs: Sequence[Any]
    shape: Shape
    accumulates: bool


class BudgetPlanner:
    """Scratch does not grow steadily with size, so only a measured shape is known to fit."""

    def __init__(self, program: Program, name: str, options: Options, cache: PlanCache) -> None:
        self._program, self._name, self._options, self._cache = program, name, options, cache
        self._budget = options.budget
        self._profiler = KernelProfiler(program, has_budget=True)
        self._plans: FIFOCache[Hashable, Plan] = FIFOCache(_SHAPES_PLANNED)
        self._searches = {each: Searches(self._budget, accumulates=each) for each in (False, True)}
        self._lowered: FIFOCache[Hashable, LoweredSchedule] = FIFOCache(_LOWERED_KEPT)
        self._slicer = Slicer(program, self._profiler)
        self._fuser = Fuser()
        self._fused_keys: set[Hashable] = set()
        self._frozen: tuple[list[tuple[int, int]], list[Any]] = [], []
        self._freezing_count = 0

    def plan_for(self, inputs: Sequence[Any], shape: Shape, *, accumulates: bool) -> Plan:
        """With `accumulates`, every parameter has a `.grad` to which its gradient will be added."""
        if self._options.freeze:
            self._forget_changed_weights(inputs)
        # This plan alone decides whether the budget is refused, since the first pass needs it.
        first = self._plan(_Request(inputs, shape, False), None)
        later = self._plan(_Request(inputs, shape, True), first) if accumulates else first
        is_lower = later.report.peak_bytes < first.report.peak_bytes
        return later if is_lower or self._fits(later.report.peak_bytes) else first

    def _forget_changed_weights(self, inputs: Sequence[Any]) -> None:
        given = dict(zip(self._program.inputs, inputs, strict=True))
        weights = [given[value] for value in self._program.weights if value.layout]
        if (identities := [*map(internals.identity_of, weights)]) != self._frozen[0]:
            with profiling_lock():
                # The weights are held, so that no other tensor can come to have their addresses.
                self._frozen = identities, [each.detach() for each in weights]
                self._plans, self._fuser = FIFOCache(_SHAPES_PLANNED), Fuser()
                self._freezing_count += 1

    def _fits(self, peak_bytes: int) -> bool:
        return isinstance(self._budget, int) and peak_bytes <= self._budget

    def _plan(self, request: _Request, first: Plan | None) -> Plan:
        """The plan for a first pass, or given that, the plan for a pass that accumulates."""
        key = request.shape.key, self._program.device.kernel_config(), request.accumulates
        with _plans_lock():
            plan = self._plans.get(key)
        if plan and not plan.is_outdated:
            return plan
        with profiling_lock():
            plan = self._plans.get(key)
            if plan is None:
                self._require_measurable()
                plan = self._make(request, first.audit.costs if first and first.audit else None)
            elif plan.audit and plan.is_outdated:
                plan = self._make(request, plan.audit.costs, earlier=plan)
            with _plans_lock():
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

    def _make(self, request: _Request, costs: Costs | None, *, earlier: Plan | None = None) -> Plan:
        """`costs` come from real runs, and `earlier` is the plan that those have outdated."""
        # What real values took is not stored, since the next process has other values.
        uses_cache = earlier is None
        # The slicer cannot tell which kernel of a chain took more, so it aims that much lower.
        surplus = (
            earlier.surplus_bytes + earlier.audit.excess_bytes
            if earlier and earlier.audit and earlier.report.sliced
            else 0
        )
        if self._options.exact or self._budget is None:
            draft = self._unsliced(request, costs, uses_cache=uses_cache)
        else:
            draft = self._sliced_if_need_be(request, costs, surplus, uses_cache=uses_cache)
        if (
            isinstance(self._budget, int)
            and not request.accumulates
            and draft.peak_bytes + surplus * bool(draft.sliced) > self._budget
        ):
            raise self._refusal(request, draft, self._budget, surplus)
        return self._finish(request, draft, surplus)

    def _unsliced(self, request: _Request, costs: Costs | None, *, uses_cache: bool) -> Draft:
        inputs, shape, accumulates = request
        stored = self._cache.load(shape, accumulates=accumulates) if uses_cache else None
        costs = costs or (stored.costs if stored else self._profiler.costs(inputs, shape))
        flow = Dataflow(self._program, shape, costs)
        graph, rules = flow.graph(holds_tangents=True, accumulates=accumulates), flow.rules()
        scheduler, searches = Scheduler(graph, rules), self._searches[accumulates]
        is_current = stored is not None and stored.costs == costs
        if stored and is_current and (schedule := stored.schedule(scheduler, graph, rules)):
            searches.remember(schedule)
        else:
            schedule = searches.schedule_for(flow, rules, scheduler)
            check_schedule(graph, rules, schedule)
            if uses_cache:
                self._cache.save(shape, costs, schedule, accumulates=accumulates)
        return Draft(self._program, shape, costs, flow, graph, schedule)

    def _sliced_if_need_be(
        self, request: _Request, costs: Costs | None, surplus: int, *, uses_cache: bool
    ) -> Draft:
        """A draft that fits, and is sliced only if nothing else does. Failing that, the lowest."""
        inputs, shape, accumulates = request
        unsliced = None
        if isinstance(budget := self._budget, int):
            stored = self._cache.load(shape, accumulates=accumulates) if uses_cache else None
            costs = (
                costs
                or (stored and stored.costs)
                or self._profiler.costs(inputs, shape, most_bytes=budget)
            )
            if not any(cost.is_too_large for cost in costs.values()):
                unsliced = self._unsliced(request, costs, uses_cache=uses_cache)
                if unsliced.peak_bytes <= budget:
                    return unsliced
            if sliced := self._slicer.within(
                inputs, shape, costs, budget - surplus, accumulates=accumulates
            ):
                return Draft.of(sliced, shape)
        sliced = self._slicer.lowest(inputs, shape, accumulates=accumulates)
        drafts = [Draft.of(sliced, shape)] if sliced else []
        # Trials of whole kernels would take at least this much.
        if not drafts or drafts[0].peak_bytes >= Dataflow(self._program, shape, {}).widest_bytes:
            drafts.insert(0, unsliced or self._unsliced(request, None, uses_cache=uses_cache))
        return min(drafts, key=lambda draft: not self._fits(draft.peak_bytes) and draft.peak_bytes)

    def _refusal(self, request: _Request, least: Draft, budget: int, surplus: int) -> BudgetError:
        sliced = self._options.exact and self._slicer.lowest(*request[:2], accumulates=False)
        return refusal(
            self._name,
            budget,
            least.flow,
            least.graph,
            dataclasses.replace(least.schedule, peak_bytes=least.peak_bytes + surplus),
            Draft.of(sliced, request.shape).peak_bytes if sliced else None,
        )

    def _finish(self, request: _Request, draft: Draft, surplus: int) -> Plan:
        inputs, shape, accumulates = request
        report, costs = draft.report(self._name, self._budget), draft.costs
        key = shape.key, self._freezing_count
        if self._options.kernels == INDUCTOR and len(self._fused_keys | {key}) <= _SHAPES_FUSED:
            self._fused_keys.add(key)
            # With no budget, compiled kernels may take what eager would.
            limit = report.peak_bytes_before if self._budget is None else self._budget
            limit = max(limit - surplus if isinstance(limit, int) else 0, draft.peak_bytes)
            fused = draft.fused(self._fuser, inputs, limit, freezes=self._options.freeze)
            lowered, costs = (
                LoweredSchedule(draft.program, fused.forward, fused.backward),
                costs | fused.costs,
            )
            report = dataclasses.replace(
                report,
                peak_bytes=fused.peak_bytes,
                fused=fused.kernel_count,
                seconds=max(report.seconds - fused.saved_seconds, 0.0),
            )
        else:
            lowered = self._lower(draft)
        names = [step.op.name for step in draft.schedule.steps]
        peak_with = functools.partial(_peak_with, draft.program, shape, names, accumulates)
        audit = Audit(self._program.device, shape, costs, report, peak_with)
        consumed_bytes = draft.flow.gradient_bytes * accumulates
        return Plan(lowered, report, audit, consumed_bytes, surplus)

    def _lower(self, draft: Draft) -> LoweredSchedule:
        """Shapes that share a schedule share its executables too, unless it has chains."""
        if draft.sliced:
            return LoweredSchedule.of(draft.program, draft.schedule)
        key = tuple((op.name, overwrites) for op, overwrites in draft.schedule.steps)
        if key not in self._lowered:
            self._lowered[key] = LoweredSchedule.of(self._program, draft.schedule)
        return self._lowered[key]


def _peak_with(
    program: Program, shape: Shape, steps: Sequence[str], accumulates: bool, costs: Costs
) -> int:
    flow = Dataflow(program, shape, costs)
    graph = flow.graph(holds_tangents=True, accumulates=accumulates)
    return Scheduler(graph, flow.rules()).from_names(steps).peak_bytes
