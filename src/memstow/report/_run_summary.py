"""The lines with which `memstow run` ends."""

from collections.abc import Sequence

from memstow._sizes import format_size
from memstow.runtime._stats import Stats


def describe_run(own: Stats | None, children: Sequence[Stats]) -> list[str]:
    lines = []
    if own is not None:
        lines.append(_describe(own))
    if len(children) == 1:
        lines.append(f"1 child process: {_describe(children[0])}")
    elif children:
        largest = max(children, key=lambda child: child.peak_reserved_bytes)
        lines.append(f"largest of {len(children)} child processes: {_describe(largest)}")
    if not lines:
        lines.append("no tensors to report: the program did not import torch or NumPy")
    return lines


def _describe(stats: Stats) -> str:
    return (
        f"peak {format_size(stats.peak_live_bytes)} live, "
        f"{format_size(stats.peak_reserved_bytes)} reserved, "
        f"{format_size(stats.peak_rss_bytes)} process RSS; {stats.allocations:,} allocations"
    )
