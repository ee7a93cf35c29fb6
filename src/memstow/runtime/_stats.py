"""An allocator's counters, beside what the system says of the process."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from memstow._sizes import format_size


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of the memory counters.

    Tensors that memstow did not allocate show only in the RSS figures.
    """

    live_bytes: int
    """Bytes in use, as requested. Those that a budget has offloaded are left out."""
    peak_live_bytes: int
    reserved_bytes: int
    """Bytes taken from the system, in use or idle."""
    peak_reserved_bytes: int
    allocations: int
    """Blocks handed out so far, not counting empty ones."""
    device_calls: int
    """Times that memory was mapped, moved or given back."""
    page_moves: int
    """Idle 2 MiB pages that were moved in place of taking fresh ones."""
    rss_bytes: int
    """The resident size of the whole process."""
    peak_rss_bytes: int
    """The process's own high-water mark, which `reset_peak` leaves alone."""
    offloaded_bytes: int = 0
    """Bytes of tensors and arrays that a budget has moved from main memory to files."""

    def __str__(self) -> str:
        rows = [
            ("live", self.live_bytes, self.peak_live_bytes),
            ("reserved", self.reserved_bytes, self.peak_reserved_bytes),
            ("process RSS", self.rss_bytes, self.peak_rss_bytes),
        ]
        return "\n".join(
            [
                f"{'':12}{'now':>12}{'peak':>12}",
                *(
                    f"{name:12}{format_size(now):>12}{format_size(top):>12}"
                    for name, now, top in rows
                ),
                f"{self.allocations:,} allocations, {self.device_calls:,} device calls, "
                f"{self.page_moves:,} pages moved",
                *[f"{format_size(self.offloaded_bytes)} offloaded"] * bool(self.offloaded_bytes),
            ]
        )


def with_rss(counters: Mapping[str, int]) -> Stats:
    kib = dict(re.findall(rb"(Vm\w+):\s*(\d+)", Path("/proc/self/status").read_bytes()))
    now = int(kib.get(b"VmRSS", 0)) * 1024
    peak = max(now, int(kib.get(b"VmHWM", 0)) * 1024)
    return Stats(**counters, rss_bytes=now, peak_rss_bytes=peak)
