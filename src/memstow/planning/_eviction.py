"""The policy of `memstow.fit`: what to evict when memory is short, and what to bring back.

To evict an activation is to drop it and recompute it in the backward pass. To evict optimizer state
is to move it off the device. These functions take measured bytes and seconds, and touch no tensor.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    """Memory that could be evicted, and the time that each evicted byte would add to a step."""

    nbytes: int
    seconds_per_byte: float


def choose_evictions(candidates: Sequence[Candidate], excess: float) -> list[tuple[int, int]]:
    """Picks the cheapest candidates that free `excess` bytes, or all of them if that is too few.

    Each result is a candidate's index and the bytes wanted from it. List the oldest candidate
    first. It wins among those of similar cost, because the backward pass needs it last.
    """
    chosen = []
    for index in sorted(range(len(candidates)), key=lambda index: _cost_class(candidates[index])):
        if excess <= 0:
            break
        if nbytes := candidates[index].nbytes:
            chosen.append((index, math.ceil(min(nbytes, excess))))
            excess -= nbytes
    return chosen


def _cost_class(candidate: Candidate) -> float:
    """Costs within a factor of about 1.4 count as equal, since timings are noisy."""
    cost = candidate.seconds_per_byte
    return math.floor(2 * math.log2(cost)) if cost > 0 else -math.inf


class Peaks(NamedTuple):
    """Two peaks of one training step, neither of which counts optimizer state that can move."""

    demand: int
    """The peak if no activation were evicted."""
    floor: int
    """The peak if every block's activations were evicted."""

    def at_least(self, other: "Peaks") -> "Peaks":
        return Peaks(max(self.demand, other.demand), max(self.floor, other.floor))


def state_allowance(budget: int, peaks: Peaks, offload_cost: float, recompute_cost: float) -> int:
    """How many bytes of optimizer state may stay on the device until the next update.

    The costs are seconds for each byte. Whichever is dearer to evict has first claim on the room.
    """
    claimed = peaks.demand if offload_cost <= recompute_cost else peaks.floor
    return max(0, budget - max(claimed, peaks.floor))


def refill_count(sizes: Sequence[int], room: int, least_bytes: int) -> int:
    """How many evicted activations one replay brings back, given their sizes in order of use.

    It takes all that fit in `room`. It takes the first one and `least_bytes` even if they do not
    fit, which bounds the number of replays.
    """
    total = 0
    for count, size in enumerate(sizes):
        if count and total >= least_bytes and total + size > room:
            return count
        total += size
    return len(sizes)
