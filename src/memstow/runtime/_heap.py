"""The process's heap: its settings and counters."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Self

from memstow import _core
from memstow._errors import ArgumentError, DeviceError
from memstow._sizes import format_size, parse_size
from memstow.runtime._stats import Stats, process_rss

_PAGE_BYTES = 2 * 1024**2
_FOREVER_SECONDS = 1e9


@dataclass(frozen=True)
class HeapSettings:
    limit_bytes: int | None
    heed_headroom: bool
    huge_pages: bool
    idle_seconds: float | None

    @classmethod
    def parse(
        cls, limit: int | float | str | None, idle_seconds: float | None, huge_pages: bool
    ) -> Self:
        if not isinstance(huge_pages, bool):
            raise ArgumentError(f"huge_pages must be True or False; got {huge_pages!r}")
        return cls(*parse_limit(limit), huge_pages, _parse_idle_seconds(idle_seconds))

    def apply(self) -> None:
        _core.configure(self.limit_bytes, self.heed_headroom, self.huge_pages, self.idle_seconds)


def parse_limit(limit: int | float | str | None) -> tuple[int | None, bool]:
    """A fixed limit in bytes, and whether the limit is "auto"."""
    if limit is None:
        return None, False
    if isinstance(limit, str) and limit.strip().lower() == "auto":
        return None, True
    limit_bytes = parse_size(limit, "limit")
    if limit_bytes < _PAGE_BYTES:
        raise ArgumentError(
            f"a limit of {format_size(limit_bytes)} is less than one 2 MiB page; "
            'give a unit, as in "512MiB", or "auto"'
        )
    return limit_bytes, False


def _parse_idle_seconds(seconds: object) -> float | None:
    if seconds is None:
        return None
    number = float(seconds) if isinstance(seconds, Real) and not isinstance(seconds, bool) else -1
    if math.isnan(number) or number < 0:
        raise ArgumentError(f"idle_seconds must be a number from 0, or None; got {seconds!r}")
    return number if number < _FOREVER_SECONDS else None


def require_host(device: object) -> None:
    """Accepts "cpu", and any object that prints as that, such as torch.device("cpu")."""
    if str(device) not in ("cpu", "cpu:0"):
        raise DeviceError(f'memstow has no device {str(device)!r}; the only one is "cpu"')


def stats(device: object = "cpu") -> Stats:
    """The heap's counters, all zero before `install`. Printing the result gives a table."""
    require_host(device)
    rss, peak_rss = process_rss()
    return Stats(**_core.stats(), rss_bytes=rss, peak_rss_bytes=peak_rss)


def reset_peak(device: object = "cpu") -> None:
    """Start the peaks of live and reserved bytes again from their present values."""
    require_host(device)
    _core.reset_peak()


def release(device: object = "cpu") -> int:
    """Return idle memory to the system now, and say by how much reserved bytes fell.

    This also trims the C library's own heap, which the result does not count.
    """
    require_host(device)
    return _core.release()


def memory_info(device: object = "cpu") -> tuple[int, int]:
    """(free, total) bytes, within this process's cgroup limit. Page cache counts as free."""
    require_host(device)
    return _core.memory_info()
