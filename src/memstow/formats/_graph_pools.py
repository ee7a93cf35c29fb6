"""The private pools of CUDA graphs in a memory snapshot.

Every replay of a graph writes to the blocks that were freed during its capture. So each segment of
a pool counts as one live block, and the blocks inside it do not count.
"""

from bisect import bisect_right
from collections.abc import Sequence

from memstow.formats._recording import Record, whole_number

POOL_ORIGIN = "a CUDA graph's private pool"


def is_private(segment: Record) -> bool:
    return segment.get("segment_pool_id") not in (None, (0, 0), [0, 0])


class GraphPools:
    """The private segments that a snapshot ends with, and the events that made them."""

    def __init__(self, segments: Sequence[Record], events: Sequence[Record]) -> None:
        self._sizes = {
            whole_number(each, "address", "a segment"): whole_number(
                each, "total_size", "a segment"
            )
            for each in filter(is_private, segments)
        }
        self._starts = sorted(self._sizes)
        # An address may have had other segments before, so the last event counts.
        self._made_at = {
            event["addr"]: number
            for number, event in enumerate(events if self._sizes else ())
            if event.get("action") in ("segment_alloc", "segment_map")
            and type(event.get("addr")) is int
            and event["addr"] in self._sizes
        }
        self._made_by = {number: self._sizes[start] for start, number in self._made_at.items()}
        self.total_bytes = sum(self._sizes.values())
        self.earlier_sizes = [n for start, n in self._sizes.items() if start not in self._made_at]

    def size_made_by(self, number: int) -> int:
        return self._made_by.get(number, 0)

    def holds(self, event: Record, number: int) -> bool:
        address = whole_number(event, "addr", f"event {number}")
        if (index := bisect_right(self._starts, address)) == 0:
            return False
        start = self._starts[index - 1]
        return address < start + self._sizes[start] and number > self._made_at.get(start, -1)
