"""Shares whole buffers, for targets that cannot address part of one."""

import time
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from memstow._sizes import round_up
from memstow.planning._graph import Op
from memstow.planning._liveness import Lifetimes, Storages
from memstow.planning._trace import Buffer

_MATCH_RANGES = (16, 1, 2, 4, 8, 32, 64)


@dataclass(frozen=True)
class Slots:
    sizes: Sequence[int]
    """Each slot's size, padded to the alignment, largest first."""
    of_buffer: Sequence[int]


def share_slots(buffers: Sequence[Buffer], alignment: int, deadline: float) -> Slots:
    """Assigns buffers to slots in several ways, and keeps the smallest result.

    It tries MXNet's rule at each match range, and then assignment by size.
    """

    def assignments() -> Iterator[list[int]]:
        for match_range in _MATCH_RANGES:
            yield _assign_by_match_range(buffers, match_range)
            if time.monotonic() > deadline:
                return
        if (by_size := _assign_by_size(buffers, deadline)) is not None:
            yield by_size

    results = (_sized(buffers, assignment, alignment) for assignment in assignments())
    return min(results, key=lambda slots: sum(slots.sizes))


def _assign_by_match_range(buffers: Sequence[Buffer], match_range: int) -> list[int]:
    """Assigns slots by MXNet's rule.

    A buffer takes the smallest free slot that fits, or else grows the largest that does not, in
    both cases within a factor of `match_range`.
    """
    ends = [(buffer.upper, False, 0, index) for index, buffer in enumerate(buffers)]
    starts = [(buffer.lower, True, -buffer.size, index) for index, buffer in enumerate(buffers)]
    slot_of = [0] * len(buffers)
    slot_sizes: list[int] = []
    free: list[tuple[int, int]] = []
    for _, is_start, negated_size, index in sorted(ends + starts):
        if not is_start:
            insort(free, (slot_sizes[slot_of[index]], slot_of[index]))
            continue
        size = -negated_size
        at = bisect_left(free, (size, 0))
        if at < len(free) and free[at][0] <= size * match_range:
            slot_of[index] = free.pop(at)[1]
        elif at > 0 and free[at - 1][0] >= size // match_range:
            slot_of[index] = free.pop(at - 1)[1]
            slot_sizes[slot_of[index]] = size
        else:
            slot_of[index] = len(slot_sizes)
            slot_sizes.append(size)
    return slot_of


def _assign_by_size(buffers: Sequence[Buffer], deadline: float) -> list[int] | None:
    """Puts each buffer, largest first, in the smallest slot that is free for its lifetime.

    Returns None if the deadline passes.
    """
    slot_of = [0] * len(buffers)
    busy: list[list[int]] = []  # for each slot: lower, upper, lower, upper, ...
    for index in sorted(range(len(buffers)), key=lambda i: (-buffers[i].size, buffers[i].lower)):
        if time.monotonic() > deadline:
            return None
        _, lower, upper, _ = buffers[index]
        for slot in reversed(range(len(busy))):
            times = busy[slot]
            at = bisect_right(times, lower)
            if at % 2 == 0 and (at == len(times) or upper <= times[at]):
                times[at:at] = lower, upper
                break
        else:
            slot = len(busy)
            busy.append([lower, upper])
        slot_of[index] = slot
    return slot_of


def _sized(buffers: Sequence[Buffer], slot_of: Sequence[int], alignment: int) -> Slots:
    sizes = [0] * (max(slot_of, default=-1) + 1)
    for buffer, slot in zip(buffers, slot_of, strict=True):
        sizes[slot] = max(sizes[slot], round_up(buffer.size, alignment))
    ranking = sorted(range(len(sizes)), key=lambda slot: -sizes[slot])
    rank = {slot: place for place, slot in enumerate(ranking)}
    return Slots([sizes[slot] for slot in ranking], [rank[slot] for slot in slot_of])


def lifetimes_as_mxnet(storages: Storages) -> Lifetimes:
    """The buffers that MXNet's planner makes, so that no plan need be larger than its own.

    It takes the first in-place pair that it can, and copies an alias of the caller's tensor into a
    buffer. Such a buffer is kept here, though it may hold no tensor, because it sways the rule.
    """
    graph = storages.graph
    uses = Counter([name for op in graph.ops for name in op.inputs] + list(set(graph.outputs)))
    external = set(graph.external)
    buffer_of: dict[str, int] = {}
    spans: list[list[int]] = []
    uses_left: list[int] = []
    for step, op in enumerate(graph.ops):
        served: set[str] = set()
        for source, result, is_alias in _pairs(op):
            if source in served or result in buffer_of or result in external:
                continue
            if (
                source in buffer_of
                and uses[result]
                and (is_alias or uses_left[buffer_of[source]] == 1)
            ):
                if not is_alias:
                    served.add(source)
                buffer_of[result] = buffer_of[source]
                uses_left[buffer_of[source]] += uses[result]
        for name in op.outputs:
            if name not in buffer_of and name not in external:
                buffer_of[name] = len(spans)
                spans.append(
                    [graph.tensors[name], step, len(graph.ops) if uses[name] else step + 1]
                )
                uses_left.append(uses[name])
        for buffer in (buffer_of[name] for name in op.inputs if name in buffer_of):
            uses_left[buffer] -= 1
            if uses_left[buffer] == 0:
                spans[buffer][2] = step + 1

    tensors: list[list[str]] = [[] for _ in spans]
    buffer_of_storage: dict[int, int] = {}
    for name, storage in storages.of_tensor.items():
        tensors[buffer_of_storage.setdefault(storage, buffer_of[name])].append(name)
    buffers = [
        Buffer(size, lower, upper, names[0] if names else "")
        for (size, lower, upper), names in zip(spans, tensors, strict=True)
    ]
    return Lifetimes(graph.ops, buffers, tensors)


def _pairs(op: Op) -> Iterator[tuple[str, str, bool]]:
    aliased = {name for pair in op.alias for name in pair}
    yield from ((*pair, True) for pair in op.alias)
    yield from ((*pair, False) for pair in op.inplace if aliased.isdisjoint(pair))
