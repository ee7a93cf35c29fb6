"""Offsets for buffers with known lifetimes."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real

from memstow import _core
from memstow._errors import ArgumentError, PlanError
from memstow._sizes import parse_alignment
from memstow.planning._trace import Buffer, Columns, to_columns

# Checking the result takes about this long for each buffer, which comes off the search's time.
_CHECK_SECONDS_A_BUFFER = 1e-6


@dataclass(frozen=True)
class Packing:
    """The result of `pack`: an offset for each buffer, and the arena's height.

    Each size counts as rounded up to the alignment, in the height and in the bound.
    """

    offsets: list[int] = field(repr=False)
    """Each buffer's offset, in the order of the input."""
    height: int
    lower_bound: int
    """The most bytes that are live at once."""
    optimal: bool
    """Whether the height is proved to be the least, which can lie above the bound."""


def pack(
    buffers: Iterable[Buffer], alignment: int | str = 1, timeout: float | None = 10
) -> Packing:
    """Place buffers in one arena, so that no two hold the same byte at the same time.

    It stops at the lower bound, at a proof that nothing is lower, or after `timeout` seconds; a
    first answer is always finished. A call that ends before its timeout repeats exactly. Other
    threads run meanwhile, and Ctrl-C ends it.
    """
    deadline = deadline_after(timeout)
    return checked_packing(to_columns(buffers), parse_alignment(alignment), deadline)


def checked_packing(
    columns: Columns, alignment: int, deadline: float, tolerance: float = 0
) -> Packing:
    """Packs buffers, and verifies that no two of them collide."""
    packing = pack_columns(columns, alignment, deadline, tolerance=tolerance)
    if collisions := _core.find_collisions(*columns, packing.offsets, 1):
        raise PlanError(f"a fault in memstow: buffers {collisions[0]} overlap")
    return packing


def pack_columns(
    columns: Columns,
    alignment: int,
    deadline: float,
    sufficient_height: int = 0,
    tolerance: float = 0,
) -> Packing:
    """Packs buffers without verifying the result, which the caller must do.

    The search may stop at `sufficient_height`, or within the fraction `tolerance` of the bound.
    """
    seconds = deadline - time.monotonic() - _CHECK_SECONDS_A_BUFFER * len(columns.sizes)
    try:
        return Packing(*_core.pack(*columns, alignment, seconds, sufficient_height, tolerance))
    except ValueError as error:
        raise ArgumentError(str(error)) from None


def deadline_after(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise ArgumentError(f"timeout must be a number of seconds from 0, or None; got {timeout!r}")
    return time.monotonic() + float(timeout)
