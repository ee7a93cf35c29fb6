"""Records a GPU's blocks with PyTorch's own memory history, so that its allocator stays in place.

That history has no room for labels. They are kept here with their times, and matched at the end.
"""

import math
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch

from memstow.formats._snapshot import record_snapshot
from memstow.runtime._history import Run, labelled_trace
from memstow.runtime._labels import Block, Journal

_MOST_EVENTS = 200_000


class GpuHistory:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._tags: deque[tuple[int, int]] = deque(maxlen=4 * _MOST_EVENTS)
        self._marks: deque[tuple[int, int, int, bool]] = deque(maxlen=2 * _MOST_EVENTS)
        self.is_recording = False

    def start(self) -> None:
        """Call this once CUDA has started."""
        torch.cuda.memory._record_memory_history(
            context="alloc", stacks="python", max_entries=_MOST_EVENTS
        )
        self._journal.listeners.append(lambda tag: self._tags.append((_now(), tag)))
        self.is_recording = True

    def mark(self, entries: Sequence[tuple[int, int]], replaces: bool) -> None:
        now = _now()
        self._marks.extend((now, address, mark, replaces) for address, mark in entries)

    def finish(self, name: str, *, ran_out: bool) -> Run:
        snapshot: Any = torch.cuda.memory._snapshot()
        recording, notes = record_snapshot(snapshot, math.inf, None, keeps_refusal=ran_out)
        plain = recording.finish(name, notes)
        times, tags = [when for when, _ in self._tags], [0, *(tag for _, tag in self._tags)]
        marks: dict[int | None, list[tuple[int, ...]]] = defaultdict(list)
        for when, address, *rest in self._marks:
            marks[address].append((when, *rest))
        blocks = []
        for entry, buffer in zip(recording.entries, plain.buffers, strict=True):
            born = entry.allocation.get("time_us", 0) if entry.lower else 0
            died = entry.free.get("time_us", math.inf) if entry.free else math.inf
            mark = 0
            for when, number, replaces in marks[entry.address]:
                mark = number if born <= when <= died and (replaces or not mark) else mark
            born_tag, died_tag = (tags[bisect_right(times, when)] for when in (born, died))
            blocks.append(
                Block(*buffer[:3], entry.origin, born_tag, died_tag if entry.free else None, mark)
            )
        kept = ("name", "notes", "refused", "reserved", "peak_reserved_bytes", "initial_live_bytes")
        trace = labelled_trace(blocks, self._journal, **{key: getattr(plain, key) for key in kept})
        return Run(trace, ())


def _now() -> int:
    """The time on the clock of PyTorch's history, in microseconds."""
    return time.time_ns() // 1000
