"""Finds a schedule for each new shape, and reuses an earlier shape's if that is about as good."""

from collections import deque

from memstow.planning._schedule import Rules, Schedule, Scheduler
from memstow.torch._compile.schedule.dataflow import Dataflow

_SCHEDULES_KEPT = 16
# The first few shapes each get the best schedule, unless the graph is so deep that this is slow.
_EXACT_SEARCHES, _DEEP_STEPS = 3, 1500
# Later searches aim this far below the budget, so that their schedules fit larger shapes too.
_MARGIN = 0.1
# A schedule made for another shape is not reused if it leaves more than this share of the budget
# unused, since it would recompute more than it needs to.
_MOST_UNUSED = 0.25
# The lowest schedule of one shape serves another whose peak is within this factor.
_MOST_GROWTH = 1.25


class Searches:
    """The schedules that were found for one graph and budget."""

    def __init__(self, budget: int | str | None, *, accumulates: bool) -> None:
        self._budget, self._accumulates = budget, accumulates
        self._found: deque[Schedule] = deque(maxlen=_SCHEDULES_KEPT)

    def remember(self, schedule: Schedule) -> Schedule:
        self._found.append(schedule)
        return schedule

    def schedule_for(self, flow: Dataflow, rules: Rules, scheduler: Scheduler) -> Schedule:
        """A fast schedule that fits the budget, or failing that, the one with the lowest peak."""
        if self._budget is None:
            return scheduler.as_listed()
        if isinstance(self._budget, str):
            return self._least(flow, scheduler)
        return self._within(self._budget, flow, rules, scheduler)

    def _least(self, flow: Dataflow, scheduler: Scheduler) -> Schedule:
        is_deep = any(len(schedule.steps) > _DEEP_STEPS for schedule in self._found)
        if is_deep or len(self._found) >= _EXACT_SEARCHES:
            reused = {old.peak_bytes: scheduler.like(old) for old in self._found}
            old_peak, best = min(reused.items(), key=lambda pair: pair[1].peak_bytes)
            if old_peak / _MOST_GROWTH <= best.peak_bytes <= old_peak * _MOST_GROWTH:
                return best
            if is_deep:
                return self.remember(scheduler.improved(best, flow.seconds))
        return self.remember(scheduler.within(0, flow.seconds))

    def _within(self, budget: int, flow: Dataflow, rules: Rules, exact: Scheduler) -> Schedule:
        # The caller's loss is computed outside the graph, but counts towards the peak that the
        # caller sees, so room is left for it where the budget allows.
        headroom = min(3 * flow.tangent_bytes, budget // 8)
        graph = flow.graph(holds_tangents=True, accumulates=self._accumulates, headroom=headroom)
        with_headroom = Scheduler(graph, rules)
        if (listed := with_headroom.as_listed()).peak_bytes <= budget:
            return exact.like(listed)
        near = [
            schedule
            for schedule in map(with_headroom.like, self._found)
            if (1 - _MOST_UNUSED) * budget <= schedule.peak_bytes <= budget
        ]
        if near:
            return exact.like(min(near, key=flow.seconds_of))
        margin = _MARGIN if len(self._found) >= _EXACT_SEARCHES else 0
        schedule = with_headroom.within(int(budget * (1 - margin)), flow.seconds)
        fits = schedule.peak_bytes <= budget
        schedule = exact.like(schedule) if fits else exact.within(budget, flow.seconds)
        return self.remember(schedule) if schedule.peak_bytes <= budget else schedule
