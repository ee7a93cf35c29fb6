"""Remembers which passes have fitted, so that others like them need not be recorded."""

from collections.abc import Hashable
from typing import NamedTuple

from cachetools import LRUCache

# A pass that was expected to fit may take this much more before recording starts after all.
_VARIATION = 1.03
# What is saved before recording starts cannot be dropped. So an unknown pass may use only this
# share of the room without it.
_SHARE_AT_RISK = 1 / 16
_MOST_KINDS = 1024

AMPLE_ROOM = 4
"""With this many times the memory that a pass takes, `fit` leaves even its loss alone."""


class Expectation(NamedTuple):
    unrecorded_bytes: int
    """How far memory may grow before ops are recorded."""
    is_ample: bool


class History:
    def __init__(self, *, is_hopeful: bool) -> None:
        """`is_hopeful` says that even the first pass is likely to fit."""
        self._growths: LRUCache[Hashable, tuple[float, int]] = LRUCache(_MOST_KINDS)
        self._largest_growth: float | None = 0 if is_hopeful else None

    def expect(self, kind: Hashable, room: int) -> Expectation:
        at_risk = int(room * _SHARE_AT_RISK)
        growth, calls = self._growths.get(kind, (None, 0))
        if growth is None:
            is_small = self._largest_growth is not None and self._largest_growth <= at_risk
            return Expectation(max(at_risk, 0) * is_small, is_small)
        # A loop that calls a cell may go on for longer, which its first call does not show.
        if growth * (_VARIATION if calls == 1 else AMPLE_ROOM) > room:
            return Expectation(0, False)
        return Expectation(max(int(growth * _VARIATION), at_risk), growth * AMPLE_ROOM <= room)

    def note(self, kind: Hashable, growth: float, calls: int) -> None:
        """`growth` is infinite if the pass did not show how much it would take."""
        self._growths[kind] = growth, calls
        self._largest_growth = max(self._largest_growth or 0, growth)
