"""Keeps a job's peak and its split by category, and refuses or warns when the budget is passed."""

import enum
import sys
import traceback
import warnings
from collections.abc import Callable

import torch

from memstow._categories import TEMPORARIES, format_categories
from memstow._errors import BudgetError, BudgetWarning
from memstow._sizes import format_enough, format_size
from memstow.torch._fit.budget.limit import Budget
from memstow.torch._fit.settings import AUTO, MIN

# The split of the peak walks over all parameters, so it is redone only for a rise of this much.
_SPLIT_AGAIN_AT = 1.01
# The least with exact=False is an estimate, which should err on the side of a budget that works.
_INEXACT_MARGIN = 1.05
# After a warning, only a peak that is this many times as high gets another.
_CLEARLY_HIGHER = 1.1


class Cause(enum.Enum):
    """Why a peak was no lower."""

    OUTSIDE = enum.auto()
    """The program's own code ran, between steps."""
    SURPRISE = enum.auto()
    """Memory grew before room had been made."""
    EXHAUSTED = enum.auto()
    """Nothing was left to evict."""


class OutOfMemoryBudgetError(BudgetError, torch.OutOfMemoryError):
    """A step needs more than there is. Handlers of either error catch this."""


class Ledger:
    def __init__(self, budget: Budget, advice: Callable[[], str], device: torch.device) -> None:
        self._budget, self._advice = budget, advice
        # Batch-size finders, such as accelerate's and Lightning's, look for PyTorch's own words.
        self._last_words = (
            " (In PyTorch's words, DefaultCPUAllocator: can't allocate memory.)"
            if device.type == "cpu"
            else " (In PyTorch's words, CUDA out of memory.)"
        )
        self.has_made_progress = False
        """From then on, only the device's own end stops the run."""
        self.has_refused = False
        self.peak_bytes = 0
        self._split: dict[str, int] = {}
        self._split_at = 0
        self.added_outside_bytes = 0
        """How much more the program holds between steps than it did before the first."""
        self._least_bytes = 0
        self._is_refused = False
        self._overshoot: tuple[int, bool] | None = None
        self._warned_bytes = 0

    @property
    def is_over(self) -> bool:
        """Whether `settle` has anything to say."""
        return self._is_refused or self._overshoot is not None

    def by_category(self) -> dict[str, int]:
        """The split of `peak_bytes`. Temporaries are whatever the other categories leave."""
        return {**self._split, TEMPORARIES: self.peak_bytes - sum(self._split.values())}

    def note_peak(self, peak_bytes: int, split: Callable[[], dict[str, int]]) -> None:
        if peak_bytes > self.peak_bytes:
            if peak_bytes > _SPLIT_AGAIN_AT * self._split_at:
                self._split, self._split_at, left = {}, peak_bytes, peak_bytes
                for category, nbytes in split().items():
                    self._split[category] = max(0, min(nbytes, left))
                    left -= self._split[category]
            self.peak_bytes = peak_bytes

    def note(
        self,
        peak_bytes: int,
        cause: Cause,
        split: Callable[[], dict[str, int]],
        promised_bytes: int = 0,
        margin_bytes: int = 0,
    ) -> None:
        """Takes in the peak of some work that has ended.

        `promised_bytes` is state that is yet to be made. `margin_bytes` is how much more that work
        might take under a larger budget, which leads to other choices.
        """
        self.note_peak(peak_bytes, split)
        needed = peak_bytes + promised_bytes
        if needed <= self._budget.bytes:
            return
        if cause is Cause.EXHAUSTED:
            self.require(needed, margin_bytes)
        elif cause is Cause.SURPRISE:
            self._budget.note_least(needed)
        self.note_overshoot(peak_bytes, cause)

    def note_overshoot(self, peak_bytes: int, cause: Cause) -> None:
        if peak_bytes > self._budget.bytes and self._budget.setting != MIN:
            excess = peak_bytes - self._budget.bytes
            is_outside = cause is Cause.OUTSIDE or self.added_outside_bytes >= excess
            self._overshoot = max(self._overshoot or (0, False), (peak_bytes, is_outside))

    def require(self, needed: int, margin_bytes: int = 0) -> None:
        """Notes that the step takes this many bytes, whatever is evicted."""
        self._least_bytes = max(self._least_bytes, needed + margin_bytes)
        self._budget.note_least(needed)
        # "auto" has a margin, so a step that passed it and lived goes on.
        if isinstance(self._budget.setting, int) and not self.has_made_progress:
            self._is_refused |= needed - self.added_outside_bytes > self._budget.bytes

    def settle(self, inexact_bytes: int = 0) -> None:
        """Raises or warns for whatever has passed the budget since the last call.

        `inexact_bytes` is an estimate of the least with `exact=False`, if that could go lower.
        """
        is_refused, least, overshoot = self._is_refused, self._least_bytes, self._overshoot
        self.excuse()
        self.has_refused = is_refused = is_refused and not self.has_made_progress
        if is_refused:
            # A run with that budget makes other choices, whose small tensors differ a little.
            least += least // 100 + 2**14
            inexact = int(inexact_bytes * _INEXACT_MARGIN)
            is_lower = 0 < inexact < least
            lower = (
                " With exact=False (--inexact), which changes rounding, it would need about "
                f"{format_enough(inexact)}."
            )
            raise OutOfMemoryBudgetError(
                f"this step cannot be held to {self._describe_budget()}: it needs "
                f"{format_enough(least)}. {self._describe_peak()}{lower * is_lower}"
                f"{self._advice()}{self._last_words}",
                least,
                inexact if is_lower else None,
            )
        if overshoot and overshoot[0] > _CLEARLY_HIGHER * self._warned_bytes:
            peak_bytes, is_outside = overshoot
            self._warned_bytes = peak_bytes
            cause = (
                "Code outside the model took the memory, and fit cannot lower that."
                if is_outside
                else f"Nothing more could be freed.{self._advice()} The run goes on."
                if least
                else "The step took more than earlier ones. Later steps will allow for it."
            )
            warn(
                f"live tensors reached {format_size(peak_bytes)}, which passes "
                f"{self._describe_budget()}. {cause} {self._describe_peak()}"
            )

    def excuse(self) -> None:
        """Forgets what has passed the budget, when another error gives the reason."""
        self._is_refused, self._least_bytes, self._overshoot = False, 0, None

    def refusal_before_running(self, parts: dict[str, int]) -> BudgetError:
        """The error for a budget that is too small even without activations."""
        least, self.has_refused = sum(parts.values()), True
        return BudgetError(
            f"this model cannot be held to {self._describe_budget()}: it needs "
            f"{format_enough(least)} before any activation ({format_categories(parts)})."
            f"{self._advice()}",
            least,
        )

    def refusal_for(self, error: BaseException, peak_bytes: int) -> BudgetError:
        """The error for a step in which the device itself ran out of memory."""
        self.excuse()
        self.peak_bytes, self.has_refused = max(self.peak_bytes, peak_bytes), True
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


def warn(message: str) -> None:
    warnings.warn(message, BudgetWarning, stacklevel=_user_s_stack_level())


def _user_s_stack_level() -> int:
    """Points a warning at the innermost line that is neither memstow's nor PyTorch's."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), start=1):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("memstow", "torch"):
            return level
    return 1
