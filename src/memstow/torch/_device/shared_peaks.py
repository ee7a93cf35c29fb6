"""Lets memstow and its user each have a peak from PyTorch's one set of a device's counters.

The only way to learn the peak of a stretch of work is to reset the counters before it, and PyTorch
cannot set them back afterwards. So memstow remembers the peaks that it resets, and wraps the
functions behind `torch.accelerator.max_memory_allocated` and its kin to include them.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

Stats = dict[str, Any]


class SharedPeaks:
    """Wraps PyTorch's functions for one type of device, for the rest of the process."""

    def __init__(self, kind: str) -> None:
        # A device's own module may have a second pair, and before torch 2.9 it has the only one.
        readers = _existing(f"_{kind}_memoryStats", "_accelerator_getDeviceStats")
        resets = _existing(f"_{kind}_resetPeakMemoryStats", "_accelerator_resetPeakStats")
        self._read, self._reset = getattr(torch._C, readers[0]), getattr(torch._C, resets[0])
        self._lock = threading.RLock()
        self._owed_to_user: dict[int, Stats] = {}
        self._owed_to_memstow: dict[int, int] = {}
        for names, wrapper in ((readers, self._read_for_user), (resets, self._reset_for_user)):
            for name in names:
                setattr(torch._C, name, functools.partial(wrapper, getattr(torch._C, name)))

    def take(self, index: int) -> tuple[int, int]:
        """A device's allocated bytes now, and their peak since the last call."""
        with self._lock:
            stats = self._read(index)
            self._reset(index)
            allocated = stats["allocated_bytes"]["all"]
            peak = max(allocated["peak"], self._owed_to_memstow.pop(index, 0))
            self._owed_to_user[index] = _with_peaks_of(stats, self._owed_to_user.get(index, {}))
            return allocated["current"], peak

    def _read_for_user(self, read: Callable[[int], Stats], index: int) -> Stats:
        with self._lock:
            return _with_peaks_of(read(index), self._owed_to_user.get(index, {}))

    def _reset_for_user(self, reset: Callable[[int], None], index: int) -> None:
        with self._lock:
            peak = self._read(index)["allocated_bytes"]["all"]["peak"]
            self._owed_to_memstow[index] = max(peak, self._owed_to_memstow.get(index, 0))
            self._owed_to_user.pop(index, None)
            reset(index)


def _with_peaks_of(stats: Stats, earlier: Stats) -> Stats:
    """Raises each peak in the nested dictionaries of `stats` to the earlier one, in place."""
    if "peak" in stats:
        stats["peak"] = max(stats["peak"], earlier.get("peak", 0))
    else:
        for key, part in stats.items():
            if isinstance(part, dict) and key in earlier:
                _with_peaks_of(part, earlier[key])
    return stats


def _existing(*names: str) -> list[str]:
    return [name for name in names if hasattr(torch._C, name)]


@functools.cache
def shared_peaks(kind: str) -> SharedPeaks:
    # The counters do not exist until the device has started.
    torch.empty(0, device=kind)
    return SharedPeaks(kind)
