"""Keeps a job's peak and its split by category, and refuses or warns when the budget is passed."""

import sys
import traceback
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from memstow._categories import (
    ACTIVATIONS,
    GRADIENTS,
    INPUTS,
    OTHER,
    STATE,
    TEMPORARIES,
    WEIGHTS,
    format_categories,
)
from memstow._errors import BudgetError, BudgetWarning
from memstow._sizes import format_enough, format_size
from memstow.planning._growth import Forecast
from memstow.torch._fit.budget import Budget
from memstow.torch._fit.settings import AUTO, MIN
from memstow.torch._fit.whole_logits import WholeLogits

# The split of the peak walks over all parameters, so it is redone only for a rise of this much.
_SPLIT_AGAIN_AT = 1.01
# The least with exact=False is an estimate, which should err on the side of a budget that works.
_INEXACT_MARGIN = 1.05


@dataclass(slots=True)
class Stretch:
    """The time between two boundaries, and the state of memory at its start."""

    start_bytes: int
    is_outside: bool
    """Whether it runs the user's code outside the model, such as a loss or a data loader."""
    movable_state_bytes: int
    block_bytes: int
    """The activations that recomputing blocks would free."""
    evicted_run_bytes: int
    beyond_plain_bytes: int
    key: Hashable = None
    forecast: Forecast | None = None
    """Where its growth is recorded, if anywhere."""
    input_bytes: int = 0
    is_block: bool = False
    is_repeatable: bool = False
    """Whether it is a part of the forward pass that a container's replay may run again."""
    expected_growth: int = 0
    is_exhausted: bool = False
    """Whether nothing was left that is cheap to evict."""
    unused_run_bytes: int = 0
    """The activations that recomputing runs could still have freed."""


class Holdings(NamedTuple):
    """The bytes on the device that have a known owner."""

    weights: int
    gradients: int
    state: int
    inputs: int


class OutOfMemoryBudgetError(BudgetError, torch.OutOfMemoryError):
    """The device itself ran out. Handlers of either error catch this."""


class Ledger:
    def __init__(
        self,
        budget: Budget,
        holdings: Callable[[], Holdings],
        advice: Callable[[], str],
        *,
        is_exact: bool,
    ) -> None:
        self._budget, self._holdings, self._advice = budget, holdings, advice
        self.peak_bytes = 0
        self._split: dict[str, int] = {}
        self._split_at = 0
        self._other_bytes = 0
        self._first_other_bytes: int | None = None
        self._least_bytes = 0
        self._is_refused = False
        self._overshoot: tuple[int, bool] | None = None
        self.has_warned = False
        self.whole_logits = WholeLogits()
        self.inexact_bytes = 0
        """An estimate of the least with `exact=False` for the current call, if it has one."""
        self._peak_without_logits = 0
        self._is_exact = is_exact

    def by_category(self) -> dict[str, int]:
        """The split of `peak_bytes`. Temporaries are whatever the other categories leave."""
        return {**self._split, TEMPORARIES: self.peak_bytes - sum(self._split.values())}

    def begin_pass(self, live_bytes: int) -> None:
        """Notes how much the program holds besides the model, its state and its inputs."""
        self._other_bytes = max(0, live_bytes - sum(self._holdings()))
        if self._first_other_bytes is None:
            self._first_other_bytes = self._other_bytes

    def note(self, stretch: Stretch, peak_bytes: int, promised_bytes: int) -> None:
        """Takes in a stretch that has ended. `promised_bytes` is state that is yet to be made."""
        if peak_bytes > self.peak_bytes:
            if peak_bytes > _SPLIT_AGAIN_AT * self._split_at:
                self._split_peak(stretch, peak_bytes)
            self.peak_bytes = peak_bytes
        needed = peak_bytes + promised_bytes
        evictable_bytes = stretch.block_bytes + stretch.movable_state_bytes
        lowest = self.whole_logits.without(needed - evictable_bytes)
        self._peak_without_logits = max(self._peak_without_logits, lowest)
        if needed <= self._budget.bytes:
            return
        least = needed
        if peak_bytes - stretch.start_bytes > stretch.expected_growth:
            # With a larger budget, a first step would not see this coming and would keep these.
            least += stretch.evicted_run_bytes
        if stretch.is_exhausted:
            self._budget.note_least(needed)
            self.require(
                least, needed=0 if stretch.is_outside else needed - stretch.unused_run_bytes
            )
        if peak_bytes > self._budget.bytes and self._budget.setting != MIN:
            is_outside = (
                stretch.is_outside or self._added_outside() >= peak_bytes - self._budget.bytes
            )
            self._overshoot = max(self._overshoot or (0, False), (peak_bytes, is_outside))

    def _split_peak(self, stretch: Stretch, peak_bytes: int) -> None:
        weights, gradients, state, inputs = self._holdings()
        wanted = {
            WEIGHTS: weights,
            GRADIENTS: gradients,
            STATE: state,
            INPUTS: inputs,
        }
        wanted[OTHER] = self._other_bytes
        wanted[ACTIVATIONS] = max(0, stretch.start_bytes - sum(wanted.values()))
        if stretch.is_block:
            wanted[ACTIVATIONS] += peak_bytes - stretch.start_bytes
        self._split, self._split_at, left = {}, peak_bytes, peak_bytes
        for category, nbytes in wanted.items():
            self._split[category] = min(nbytes, left)
            left -= self._split[category]

    def _added_outside(self) -> int:
        return max(0, self._other_bytes - (self._first_other_bytes or 0))

    def require(self, least_bytes: int, *, needed: int) -> None:
        """Notes that the step takes `needed` bytes, and that a budget of `least_bytes` would do."""
        self._least_bytes = max(self._least_bytes, least_bytes)
        self._budget.note_least(needed)
        # "auto" has a margin, so a step that passed it and lived goes on.
        if isinstance(self._budget.setting, int):
            self._is_refused |= needed - self._added_outside() > self._budget.bytes

    def settle(self) -> None:
        """Raises or warns for whatever has passed the budget since the last call."""
        is_refused, least, overshoot = self._is_refused, self._least_bytes, self._overshoot
        inexact = int((self.inexact_bytes or self._peak_without_logits) * _INEXACT_MARGIN)
        self._is_refused, self._least_bytes, self._overshoot = False, 0, None
        self.inexact_bytes = self._peak_without_logits = 0
        self.whole_logits.end()
        if is_refused:
            # A run with that budget makes other choices, whose small tensors differ a little.
            least += least // 200 + 2**14
            is_lower = self._is_exact and inexact < least
            lower = (
                " With exact=False (--inexact), which changes rounding, it would need about "
                f"{format_enough(inexact)}."
            )
            raise BudgetError(
                f"this step cannot be held to {self._describe_budget()}: it needs "
                f"{format_enough(least)}. {self._describe_peak()}{lower * is_lower}"
                f"{self._advice()}",
                least,
                inexact if is_lower else None,
            )
        if overshoot and not self.has_warned:
            self.has_warned = True
            peak_bytes, is_outside = overshoot
            cause = (
                "Code outside the model took the memory, and fit cannot lower that."
                if is_outside
                else "The step took more than earlier ones. Later steps will allow for it."
            )
            warnings.warn(
                f"live tensors reached {format_size(peak_bytes)}, which passes "
                f"{self._describe_budget()}. {cause} {self._describe_peak()}",
                BudgetWarning,
                stacklevel=_user_s_stack_level(),
            )

    def refusal_before_running(self, parts: dict[str, int]) -> BudgetError:
        """The error for a budget that is too small even without activations."""
        least = sum(parts.values())
        return BudgetError(
            f"this model cannot be held to {self._describe_budget()}: it needs "
            f"{format_enough(least)} before any activation ({format_categories(parts)})."
            f"{self._advice()}",
            least,
        )

    def refusal_for(self, error: BaseException, peak_bytes: int) -> BudgetError:
        """The error for a step in which the device itself ran out of memory."""
        self._is_refused, self._least_bytes, self._overshoot = False, 0, None
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        least = self.peak_bytes + 1
        return OutOfMemoryBudgetError(
            f"this step cannot be held to {self._describe_budget()}: it ran out of memory, and "
            f"needs more than {format_size(least)}. {self._describe_peak()}{self._advice()} "
            f"The allocator said: {error}",
            least,
        )

    def _describe_budget(self) -> str:
        source = " (what the device has room for)" if self._budget.setting == AUTO else ""
        return f"a budget of {format_size(self._budget.bytes)}{source}"

    def _describe_peak(self) -> str:
        split = format_categories(self.by_category())
        return f"The peak of {format_size(self.peak_bytes)} was {split}."


def _user_s_stack_level() -> int:
    """Points a warning at the innermost line that is neither memstow's nor PyTorch's."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), start=1):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("memstow", "torch"):
            return level
    return 1
