"""Finds the blocks that outlive a stretch of code."""

import contextlib
import gc
from collections import Counter
from collections.abc import Iterator, Sequence

from memstow import _core
from memstow._errors import Leak, LeakError
from memstow._sizes import format_size
from memstow._text import printable
from memstow.runtime._devices import Device

_LINES_SHOWN = 30
_SOURCES = {
    "torch": "PyTorch",
    "numpy": "NumPy",
    "cupy": "CuPy",
    "direct": "alloc",
    "workspace": "workspace",
}


@contextlib.contextmanager
def watching_for_leaks(device: Device) -> Iterator[None]:
    with contextlib.closing(_core.LeakCheck(device.device_allocator)) as check:
        yield
        if _leaks_of(check):
            # Garbage that only a cycle holds is no leak.
            gc.collect()
        leaks = _leaks_of(check)
    if leaks:
        raise LeakError(_describe(leaks, device.name), leaks)


def _leaks_of(check: _core.LeakCheck) -> list[Leak]:
    found = [Leak(nbytes, source.name, origin) for nbytes, source, origin in check.survivors()]
    # A variable may still name the last workspace that a line borrowed. The thread would keep that
    # memory anyway, so only several from one line count as a leak.
    loans = Counter(leak.origin for leak in found if leak.source == "workspace")
    return [leak for leak in found if leak.source != "workspace" or loans[leak.origin] > 1]


def _describe(leaks: Sequence[Leak], device: str) -> str:
    groups = sorted(Counter(leaks).items(), key=lambda group: -group[0].nbytes * group[1])
    blocks = "1 block" if len(leaks) == 1 else f"{len(leaks):,} blocks"
    lines = [f"{blocks} leaked on {device}, {_exact(sum(leak.nbytes for leak in leaks))} in all:"]
    for (nbytes, source, origin), count in groups[:_LINES_SHOWN]:
        times = f"{count:,} times " if count > 1 else ""
        place = printable(origin) or "an unknown line"
        lines.append(f"  {times}{_exact(nbytes)} from {_SOURCES[source]} at {place}")
    if rest := sum(count for _, count in groups[_LINES_SHOWN:]):
        lines.append(f"  and {rest:,} more, which the error's `leaks` lists")
    return "\n".join(lines)


def _exact(nbytes: int) -> str:
    return f"{nbytes} bytes" + (f" ({format_size(nbytes)})" if nbytes >= 1024 else "")
