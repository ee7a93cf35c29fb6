"""Turns the user's budget, which may be "auto" or "min", into bytes."""

import math
import time
from collections.abc import Callable

from memstow.torch._fit.settings import AUTO, MIN

# Reading the system's figures takes a fraction of a millisecond.
_SECONDS_BETWEEN_READS = 0.1


class Budget:
    def __init__(self, setting: int | str, read_room: Callable[[], int]) -> None:
        self.setting, self._read_room = setting, read_room
        self._bytes = setting if isinstance(setting, int) else 0
        self._read_at = -math.inf

    @property
    def bytes(self) -> int:
        """With "auto" this follows the free memory, which shrinks as data workers start."""
        if self.setting == AUTO and time.monotonic() > self._read_at + _SECONDS_BETWEEN_READS:
            self._bytes = self._read_room()
            self._read_at = time.monotonic()
        return self._bytes

    def note_least(self, least_bytes: int) -> None:
        """With "min", the budget is the highest peak that nothing could have lowered."""
        if self.setting == MIN:
            self._bytes = max(self._bytes, least_bytes)
