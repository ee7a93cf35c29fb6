"""How well a static step's plans are serving it."""

from dataclasses import dataclass

from memstow import _core
from memstow._sizes import format_size

_State = _core.StepState
_STATES = {
    _State.NEW: "new",
    _State.REPLAYING: "replaying",
    _State.PLANNED: "planned: no plan covered the last call, so one was made from it",
    _State.NOTHING_TO_PLAN: "idle: the last call freed no block of 64 KiB or more that it had made",
    _State.OBSTRUCTED: "missing: the last call began like another, or found its places taken",
    _State.OUT_OF_TIME: "missing: calls keep changing, and planning has used up its time",
    _State.RESTING: "dropped: plans kept missing, so calls use the heap alone for a while",
    _State.TOO_LONG: "dropped: the last call made too many blocks to record",
    _State.FAILED: "failed: the last call raised an exception, so it was not planned",
    _State.JOINED: "joined: it ran inside another step, whose plans cover it",
    _State.INTERRUPTED: "waiting: the last call tuned an algorithm, so it was not planned",
    _State.OFF_HEAP: "dropped: steps are planned on the heap, and another allocator is installed",
    _State.TAKEN: "waiting: a step on another thread had the arena, so it used the heap",
}


@dataclass(frozen=True, kw_only=True)
class StepStats:
    """How well a static step's plans are working. Printing it gives a table."""

    calls: int
    plans: int
    """How many plans it holds: one for each pattern of allocations that it remembers."""
    arena_bytes: int
    """What its largest plan needs. All steps share one arena."""
    lower_bound: int
    """The most bytes of temporaries that are live at once in any of its plans."""
    state: str
    """A word for how the last call went, and after a colon, why."""
    hit_rate: float
    """In the last call, the share of temporaries' bytes that got their planned place."""

    def __str__(self) -> str:
        excess = self.arena_bytes / self.lower_bound - 1 if self.lower_bound else 0
        bound = f"{excess:.2%} above the bound of {format_size(self.lower_bound)}"
        rows = {
            "state": self.state,
            "calls": f"{self.calls:,}",
            "plans": f"{self.plans:,}",
            "arena": f"{format_size(self.arena_bytes)}, {bound if excess else 'at the bound'}",
            "hit rate": f"{self.hit_rate:.1%} of the last call's bytes",
        }
        return "\n".join(f"{label:10}{text}" for label, text in rows.items())


def stats_of(step: _core.Step) -> StepStats:
    calls, plans, arena_bytes, lower_bound, state, hit_rate = step.counters()
    return StepStats(
        calls=calls,
        plans=plans,
        arena_bytes=arena_bytes,
        lower_bound=lower_bound,
        state=_STATES[state],
        hit_rate=hit_rate,
    )
