"""Says once that a budget has made a job more than twice as slow."""

import time

from memstow._sizes import format_enough, format_size

# A short job is not worth a warning, and its times are mostly noise.
_LEAST_LOST_SECONDS = 3.0


class Slowdown:
    def __init__(self) -> None:
        self._start: float | None = None
        self._first_extra_seconds = 0.0
        self._has_spoken = False

    def check(self, extra_seconds: float, budget: int, ample_budget: int) -> str | None:
        """`extra_seconds` is the job's total. Returns what to say, if this is the time for it."""
        now = time.perf_counter()
        if self._start is None:
            # The first step is left out, since it also moves what was there before it.
            self._start, self._first_extra_seconds = now, extra_seconds
            return None
        seconds, lost_seconds = now - self._start, extra_seconds - self._first_extra_seconds
        if self._has_spoken or lost_seconds < max(_LEAST_LOST_SECONDS, seconds / 2):
            return None
        self._has_spoken = True
        factor = seconds / max(seconds - lost_seconds, seconds / 100)
        return (
            f"a budget of {format_size(budget)} makes this job about {factor:.1f} times as slow "
            f"as it would be with room. A budget of {format_enough(ample_budget)} would avoid that."
        )
