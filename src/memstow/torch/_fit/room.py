"""Makes room at each boundary of a step, and measures the stretch that follows it."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from memstow.planning._eviction import Candidate, Peaks, choose_evictions, state_allowance
from memstow.planning._growth import Estimate, Forecast
from memstow.torch._fit.budget import Budget
from memstow.torch._fit.ledger import Ledger, Stretch
from memstow.torch._fit.meter import Meter
from memstow.torch._fit.offload import Offloader
from memstow.torch._fit.recomputer import Recomputer
from memstow.torch._fit.settings import AUTO
from memstow.torch._fit.tape import Call, Tape, Tier

# Growth varies a little between steps of one shape, for example with the routing of experts.
_GROWTH_MARGIN = 1.1
# Replaying a container is slow, so it is not done to free less than this share of the budget.
_LEAST_SHARE_FOR_RUNS = 1 / 100
# With "auto", a first step keeps this share of the budget, so that a small job is left alone.
_SHARE_KEPT_UNMEASURED = 1 / 16
_MOST_OPEN_CALLS = 16

AMPLE_ROOM = 4
"""With this many times the memory that a step was measured to take, `fit` leaves it alone."""

_Eviction = tuple[Candidate, Callable[[int], None]]


class _OpenCall(NamedTuple):
    """A call of a model whose peaks are being measured, and the levels from which they count."""

    forecast: Forecast
    base: Peaks


class RoomKeeper:
    def __init__(
        self,
        budget: Budget,
        meter: Meter,
        ledger: Ledger,
        tape: Tape,
        recomputer: Recomputer,
        offloader: Offloader,
    ) -> None:
        self._budget, self._meter, self._ledger = budget, meter, ledger
        self._tape, self._recomputer, self._offloader = tape, recomputer, offloader
        self._open_calls: deque[_OpenCall] = deque(maxlen=_MOST_OPEN_CALLS)
        self._update_peaks = deque([Peaks(0, 0)])
        self.largest_block_growth = self.largest_forward_growth = self.typical_input_bytes = 0
        """Figures of the current pass, from which the growth of new stretches is guessed."""
        self.last_allowance = self._last_growth = 0
        self._stretch = self._stretch_from_here(meter.take().live_bytes, is_outside=True)

    def limit(self) -> int:
        """The live bytes that the budget allows now."""
        return self._budget.bytes - self._offloader.promised_bytes

    def reach(
        self,
        key: Hashable,
        forecast: Forecast | None,
        input_bytes: int,
        guess: int,
        *,
        is_block: bool = False,
        is_outside: bool = False,
        is_repeatable: bool = False,
    ) -> None:
        """Ends one stretch and begins the next, with room for the growth that is forecast.

        With no forecast, all that is cheap to evict is evicted. `guess` then decides the rest.
        """
        live_bytes = self.end_stretch()
        estimate = (forecast and forecast.growth(key, input_bytes)) or Estimate(guess, math.inf)
        self.begin_stretch(estimate, live_bytes, is_outside=is_outside)
        stretch = self._stretch
        stretch.key, stretch.forecast = key, forecast
        stretch.input_bytes, stretch.is_block = input_bytes, is_block
        stretch.is_repeatable = is_repeatable

    def expect(self, growth: int, *, is_outside: bool = False) -> None:
        """Ends one stretch and begins the next, whose growth is known and need not be recorded."""
        self.begin_stretch(Estimate(growth, growth), self.end_stretch(), is_outside=is_outside)

    def try_out(self, call: Call) -> bool:
        """Gives a block that has just returned its trial, if it needs one. False if it fails."""
        if not self._recomputer.needs_trial(call):
            return True
        earlier = self._stretch
        live_bytes = self.end_stretch()
        if self._is_roomy(live_bytes, self._last_growth):
            return True
        self.begin_stretch(Estimate(self._last_growth, self._last_growth), live_bytes)
        if self._last_growth > earlier.expected_growth // 2:
            self._stretch.expected_growth = 0
        self._recomputer.verify(call)
        return call.replay is not None

    def end_replay(self, optional_bytes: int) -> int:
        """Ends the stretch of a container's replay, which could have brought back so much less."""
        self._stretch.unused_run_bytes += optional_bytes
        self.end_stretch()
        return self._last_growth

    def replay_scratch_bytes(self) -> int:
        """A container's replay takes the memory of its largest part, and its own variables."""
        return self.largest_forward_growth + 3 * self.typical_input_bytes

    def live_bytes(self) -> int:
        return self._meter.live_bytes()

    def end_stretch(self) -> int:
        """Records the stretch so far, and returns the live bytes."""
        live_bytes, peak_bytes = self._meter.take()
        stretch = self._stretch
        growth = self._last_growth = peak_bytes - stretch.start_bytes
        if stretch.forecast is not None:
            stretch.forecast.note_growth(stretch.key, growth, stretch.input_bytes)
        if stretch.is_block:
            self.largest_block_growth = max(self.largest_block_growth, growth)
        if stretch.is_repeatable:
            self.largest_forward_growth = max(
                self.largest_forward_growth, growth + stretch.input_bytes
            )
        self._ledger.note(stretch, peak_bytes, self._offloader.promised_bytes)
        peaks = _levels(stretch, int(stretch.start_bytes + growth * _GROWTH_MARGIN))
        self._update_peaks[-1] = self._update_peaks[-1].at_least(peaks)
        for forecast, base in self._open_calls:
            forecast.note_peaks(Peaks(peaks.demand - base.demand, peaks.floor - base.floor))
        self._stretch = self._stretch_from_here(live_bytes, is_outside=stretch.is_outside)
        return live_bytes

    def begin_stretch(self, growth: Estimate, live_bytes: int, *, is_outside: bool = False) -> None:
        is_exhausted = False
        if (excess := self._excess(growth, live_bytes)) > 0:
            wanted = live_bytes - excess
            live_bytes = self._evict_down_to(wanted, live_bytes, self._cheap_evictions())
            is_exhausted = live_bytes > wanted
            wanted = self.limit() - growth.likely * _GROWTH_MARGIN
            site = self._tape.site
            if site is None and growth.safe > growth.likely:
                # After this stretch there must still be room for a container's trial.
                wanted -= self.replay_scratch_bytes()
            # During a block's backward pass, its activations fill the room that a trial needs.
            is_crowded = site and site.call.tier is Tier.BLOCK and not site.call.evicted_bytes
            self._recomputer.may_try_runs = not is_crowded
            if live_bytes > wanted and self._are_runs_worth_it():
                live_bytes = self._evict_down_to(wanted, live_bytes, self._evictions(Tier.RUN))
        self._stretch = self._stretch_from_here(live_bytes, is_outside=is_outside)
        self._stretch.expected_growth = int(growth.likely * _GROWTH_MARGIN)
        self._stretch.is_exhausted = is_exhausted or not self.evictable_bytes()
        if excess <= 0 or live_bytes <= wanted:
            # Runs were left alone because the growth was expected to fit.
            self._stretch.unused_run_bytes = self._tape.held_bytes[Tier.RUN]

    def _excess(self, growth: Estimate, live_bytes: int) -> float:
        limit = self.limit()
        if growth.safe == math.inf and self._is_roomy(live_bytes, growth.likely):
            return 0
        return live_bytes + growth.safe * _GROWTH_MARGIN - limit

    def _is_roomy(self, live_bytes: int, growth: int) -> bool:
        """Whether an "auto" budget is so far off that an unmeasured step need not be frugal."""
        is_far = live_bytes + AMPLE_ROOM * growth < self.limit() / 2
        is_small = self.evictable_bytes() + growth < self.limit() * _SHARE_KEPT_UNMEASURED
        return self._budget.setting == AUTO and is_far and is_small

    def evictable_bytes(self) -> int:
        """The bytes that are cheap to evict: blocks' activations and optimizer state."""
        return self._tape.held_bytes[Tier.BLOCK] + self._offloader.movable_bytes()

    def _are_runs_worth_it(self) -> bool:
        nbytes = self._tape.held_bytes[Tier.RUN] + self._tape.evicted_bytes[Tier.RUN]
        return nbytes > self.limit() * _LEAST_SHARE_FOR_RUNS

    def _cheap_evictions(self) -> list[_Eviction]:
        state = Candidate(self._offloader.movable_bytes(), self._offloader.seconds_per_byte)
        return [(state, self._offloader.evict), *self._evictions(Tier.BLOCK)]

    def _evictions(self, tier: Tier) -> list[_Eviction]:
        calls, candidates = self._recomputer.candidates(tier)
        return [
            (candidate, partial(self._recomputer.evict, call))
            for call, candidate in zip(calls, candidates, strict=True)
        ]

    def _evict_down_to(self, wanted: float, live_bytes: int, evictions: list[_Eviction]) -> int:
        """Returns the live bytes afterwards. An eviction may free less than it promised."""
        while chosen := choose_evictions([each for each, _ in evictions], live_bytes - wanted):
            # A trial replay takes memory too. It comes just before that memory is freed.
            self._stretch = self._stretch_from_here(live_bytes)
            self._stretch.is_exhausted, self._stretch.expected_growth = True, self._budget.bytes
            for index, nbytes in chosen:
                evictions[index][1](nbytes)
            live_bytes, peak_bytes = self._meter.take()
            if peak_bytes > self._stretch.start_bytes:
                self._ledger.note(self._stretch, peak_bytes, self._offloader.promised_bytes)
            tried = {index for index, _ in chosen}
            evictions = [each for index, each in enumerate(evictions) if index not in tried]
        return live_bytes

    def _stretch_from_here(self, live_bytes: int, *, is_outside: bool = False) -> Stretch:
        tape = self._tape
        return Stretch(
            start_bytes=live_bytes,
            is_outside=is_outside,
            movable_state_bytes=self._offloader.movable_bytes(),
            block_bytes=tape.held_bytes[Tier.BLOCK],
            evicted_run_bytes=tape.evicted_bytes[Tier.RUN],
            beyond_plain_bytes=tape.beyond_plain_bytes,
        )

    def start_measuring(self, forecast: Forecast) -> None:
        """From now until `stop_measuring`, peaks count towards this forecast's profile."""
        stretch = self._stretch
        if not self._tape.calls:
            self.largest_block_growth = self.largest_forward_growth = self.typical_input_bytes = 0
        self._open_calls.append(_OpenCall(forecast, _levels(stretch, stretch.start_bytes)))

    def stop_measuring(self, forecast: Forecast | None = None) -> None:
        """Stops for one forecast, or for all."""
        others = [each for each in self._open_calls if forecast and each.forecast is not forecast]
        self._open_calls = deque(others, maxlen=_MOST_OPEN_CALLS)

    def allowance_for_state(self, step_floor: int, optimizer_count: int) -> int:
        """How much state may stay on the device after an update that itself needs `step_floor`."""
        peaks = Peaks(step_floor, step_floor)
        for each in self._update_peaks:
            peaks = peaks.at_least(each)
        # Optimizers that take turns, as a GAN's do, each follow a different part of the work.
        self._update_peaks.append(Peaks(0, 0))
        while len(self._update_peaks) > optimizer_count:
            self._update_peaks.popleft()
        costs = self._offloader.seconds_per_byte, self._recomputer.seconds_per_byte
        self.last_allowance = state_allowance(self._budget.bytes * 99 // 100, peaks, *costs)
        return self.last_allowance


def _levels(stretch: Stretch, nbytes: int) -> Peaks:
    """What `nbytes` in this stretch would have been with no block evicted, and with all."""
    nbytes -= stretch.movable_state_bytes
    floor = nbytes - stretch.block_bytes + stretch.evicted_run_bytes
    return Peaks(max(floor, nbytes - stretch.beyond_plain_bytes), floor)
