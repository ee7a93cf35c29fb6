"""Plans a graph, a trace, or several that share an arena."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Any, Self

from memstow._errors import ArgumentError
from memstow._sizes import parse_alignment, round_up
from memstow._text import quoted
from memstow.planning._graph import Graph
from memstow.planning._liveness import Lifetimes, Storages
from memstow.planning._nesting import nested
from memstow.planning._pack import deadline_after, pack_columns
from memstow.planning._plan import BucketPlan, Plan
from memstow.planning._slots import lifetimes_as_mxnet, share_slots
from memstow.planning._trace import Columns, Trace, peak_of, to_columns
from memstow.planning._validator import validate

_STRATEGIES = ("offsets", "slots")

# A graph's search stops this close to the bound. It runs inside a compiler or at start-up, where
# time matters more than the last bytes.
_GRAPH_TOLERANCE = 0.005
# Naming and checking the offsets takes about this long, and comes off the search's time.
_FINISH_SECONDS_A_BUFFER = 2e-6


@dataclass(frozen=True)
class _Request:
    """The checked options of one call. The search may stop once it reaches `sufficient_bytes`."""

    reorder: bool
    strategy: str
    alignment: int
    deadline: float
    nest: bool
    sufficient_bytes: int = 0

    @classmethod
    def parse(
        cls, reorder: bool, strategy: str, alignment: int | str, timeout: object, nest: bool
    ) -> Self:
        if strategy not in _STRATEGIES:
            raise ArgumentError(f'strategy must be "offsets" or "slots"; got {quoted(strategy)}')
        if nest and strategy == "slots":
            raise ArgumentError('nesting needs the strategy "offsets"')
        deadline = deadline_after(timeout)
        return cls(bool(reorder), strategy, parse_alignment(alignment), deadline, bool(nest))

    def share_of_time(self, share: float) -> Self:
        now = time.monotonic()
        return dataclasses.replace(self, deadline=now + (self.deadline - now) * share)


def plan(
    graph: Graph | Trace,
    reorder: bool = False,
    strategy: str = "offsets",
    alignment: int | str = 64,
    *,
    timeout: float | None = 10,
    nest: bool = False,
) -> Plan:
    """Give every tensor of a graph, or buffer of a trace, its place in one arena.

    Args:
        graph: A Graph or Trace, such as `load` returns.
        reorder: Search for the order of ops with the lowest peak. The arena is never larger for it.
            A trace has no ops, and stays as it is.
        strategy: "offsets" places tensors anywhere; "slots" shares only whole buffers.
        alignment: Every offset is a multiple of this.
        timeout: Seconds to search for, at most. A first answer is always finished.
        nest: Let the parts of a concatenation be made inside its result, and the parts of a split
            be views of its input. The runtime must skip a copy whose source is its destination.
    """
    _require_source(graph)
    return _checked(_plan(graph, _Request.parse(reorder, strategy, alignment, timeout, nest)))


def plan_buckets(
    buckets: Mapping[Any, Graph | Trace],
    reorder: bool = False,
    strategy: str = "offsets",
    alignment: int | str = 64,
    *,
    timeout: float | None = 10,
    nest: bool = False,
) -> BucketPlan:
    """Plan one arena for graphs of which only one runs at a time, such as a model at several sizes.

    The order of `buckets` makes no difference. `timeout` is for all of them together.
    """
    if not isinstance(buckets, Mapping) or not buckets:
        raise ArgumentError(f"expected a dict with a graph for each bucket; got {quoted(buckets)}")
    for source in buckets.values():
        _require_source(source)
    request = _Request.parse(reorder, strategy, alignment, timeout, nest)
    # The largest sets the arena, so it gets the most time, and the others need only fit.
    keys = sorted(buckets, key=lambda key: (-_listed_peak(buckets[key]), repr(key)))
    plans: dict[Any, Plan] = {}
    for key in keys:
        share = 1 if key is keys[-1] else 0.5
        plans[key] = _plan(buckets[key], request.share_of_time(share))
        arena_bytes = max(request.sufficient_bytes, plans[key].arena_bytes)
        request = dataclasses.replace(request, sufficient_bytes=arena_bytes)

    all_slots = zip_longest(*(plan.slot_bytes for plan in plans.values()), fillvalue=0)
    if slot_bytes := [max(sizes) for sizes in all_slots]:
        plans = {key: _in_shared_slots(plan, slot_bytes) for key, plan in plans.items()}
    return BucketPlan(
        max(plan.arena_bytes for plan in plans.values()),
        max(plan.lower_bound for plan in plans.values()),
        {key: _checked(plans[key]) for key in buckets},
        slot_bytes,
    )


def _require_source(source: object) -> None:
    if not isinstance(source, Graph | Trace):
        raise ArgumentError(f"expected a Graph or Trace, from memstow.load; got {quoted(source)}")


def _checked(plan: Plan) -> Plan:
    validate(plan.source, plan._layout)
    return plan


def _listed_peak(source: Graph | Trace) -> int:
    if isinstance(source, Trace):
        return source.peak_live_bytes
    return _bound(Storages(source, 1).lifetimes(range(len(source.ops))), 1)


def _bound(lifetimes: Lifetimes, alignment: int) -> int:
    sizes, lowers, uppers = to_columns(lifetimes.buffers)
    return peak_of(Columns([round_up(size, alignment) for size in sizes], lowers, uppers))[0]


def _plan(source: Graph | Trace, request: _Request) -> Plan:
    if isinstance(source, Trace):
        alignment = math.lcm(request.alignment, parse_alignment(source.alignment))
        request = dataclasses.replace(request, alignment=alignment)
        return _place(source, Lifetimes((), source.buffers, ()), request)

    storages = Storages(source, request.alignment)
    listed_order = list(range(len(source.ops)))
    listed = storages.lifetimes(listed_order)
    # The listed order goes first and with all the time, so that reordering can only gain.
    best = _place_graph(source, listed, request)
    if request.strategy == "slots":
        as_mxnet = _place(source, listed, request, sharing=lifetimes_as_mxnet(storages))
        best = min(best, as_mxnet, key=lambda plan: plan.arena_bytes)
    if request.reorder and best.arena_bytes > request.sufficient_bytes:
        order = storages.reorder(max(request.share_of_time(0.5).deadline - time.monotonic(), 1))
        if order != listed_order:
            reordered = _place_graph(source, storages.lifetimes(order), request)
            best = min(best, reordered, key=lambda plan: (plan.arena_bytes, plan.lower_bound))
    return best


def _place_graph(graph: Graph, lifetimes: Lifetimes, request: _Request) -> Plan:
    if not request.nest:
        return _place(graph, lifetimes, request)
    apart = _place(graph, lifetimes, request.share_of_time(0.5))
    together = _place(graph, nested(graph, lifetimes, request.alignment), request)
    # At the same size the nested plan is the better one, since it saves copies.
    best = min(together, apart, key=lambda plan: plan.arena_bytes)
    return dataclasses.replace(best, _placed=lifetimes)


def _place(
    source: Graph | Trace, lifetimes: Lifetimes, request: _Request, sharing: Lifetimes | None = None
) -> Plan:
    """Gives the buffers their offsets, and makes the Plan.

    `sharing` is another grouping of the same tensors into buffers, to place instead.
    """
    placed = sharing or lifetimes
    slots: dict[str, int] = {}
    slot_bytes: Sequence[int] = ()
    if request.strategy == "slots":
        shared = share_slots(placed.buffers, request.alignment, request.deadline)
        slots, slot_bytes = _by_tensor(placed, shared.of_buffer), shared.sizes
        offsets, arena_bytes = _slot_offsets(slots, slot_bytes), sum(slot_bytes)
        lower_bound = _bound(lifetimes, request.alignment)
        optimal = arena_bytes == lower_bound
    else:
        packing = pack_columns(
            source._columns if isinstance(source, Trace) else to_columns(placed.buffers),
            request.alignment,
            request.deadline - _FINISH_SECONDS_A_BUFFER * len(placed.buffers),
            request.sufficient_bytes,
            _GRAPH_TOLERANCE if isinstance(source, Graph) else 0,
        )
        offsets, arena_bytes = _by_tensor(placed, packing.offsets), packing.height
        lower_bound, optimal = packing.lower_bound, packing.optimal
    return Plan(
        source=source,
        strategy=request.strategy,
        alignment=request.alignment,
        arena_bytes=arena_bytes,
        lower_bound=lower_bound,
        optimal=optimal,
        order=[op.name for op in placed.order],
        offsets=offsets,
        slots=slots,
        slot_bytes=list(slot_bytes),
        _lifetimes=lifetimes,
        _placed=placed,
    )


def _by_tensor(lifetimes: Lifetimes, values: Sequence[int]) -> dict[str, int]:
    """Turns a value for each buffer into a value for each tensor in it, by name."""
    if not lifetimes.order:
        return {buffer.name: value for buffer, value in zip(lifetimes.buffers, values, strict=True)}
    pairs = zip(lifetimes.tensors, values, strict=True)
    shifts = lifetimes.shifts
    return {name: value + shifts.get(name, 0) for names, value in pairs for name in names}


def _slot_offsets(slots: Mapping[str, int], slot_bytes: Sequence[int]) -> dict[str, int]:
    starts = [0, *accumulate(slot_bytes)]
    return {name: starts[slot] for name, slot in slots.items()}


def _in_shared_slots(plan: Plan, slot_bytes: Sequence[int]) -> Plan:
    """Moves a bucket's plan into the slots that all buckets share."""
    own = list(slot_bytes[: len(plan.slot_bytes)])
    return dataclasses.replace(
        plan,
        offsets=_slot_offsets(plan.slots, own),
        slot_bytes=own,
        arena_bytes=sum(own),
        optimal=sum(own) == plan.lower_bound,
    )
