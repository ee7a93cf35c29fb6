"""Works out what a report says: what is live at the peak, and what would save memory."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from memstow._sizes import format_size
from memstow.planning._graph import Graph
from memstow.planning._plan import Plan
from memstow.planning._planner import plan as make_plan
from memstow.planning._trace import Trace
from memstow.runtime._history import Sample

_GROUPS_SHOWN = 25


class Group(NamedTuple):
    origin: str
    buffer_count: int
    nbytes: int


class Saving(NamedTuple):
    """The bytes that one feature would save. With `is_ceiling`, that is an upper limit."""

    feature: str
    nbytes: int
    is_ceiling: bool
    reason: str


def groups_at_peak(plan: Plan) -> list[Group]:
    """Groups the buffers that are live at the peak by what made them, largest first.

    A buffer of unknown origin stands alone, under its name.
    """
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for index in plan._live_at_peak():
        name, origin = plan._label(index)
        label = origin or f"buffer {name}"
        counts[label] += 1
        sizes[label] += plan._lifetimes.buffers[index].size
    groups = [Group(origin, counts[origin], nbytes) for origin, nbytes in sizes.most_common()]
    shown, rest = groups[:_GROUPS_SHOWN], groups[_GROUPS_SHOWN:]
    if rest:
        _, *columns = zip(*rest, strict=True)
        shown.append(Group(f"{len(rest):,} others", *map(sum, columns)))
    return shown


def savings(plan: Plan, samples: Sequence[Sample], timeout: float | None) -> list[Saving]:
    if isinstance(plan.source, Graph):
        return _for_graph(plan, plan.source, timeout)
    found = [_from_arena(plan, plan.source, samples)]
    if avoidable := _avoidable_bytes(plan):
        reason = (
            "That much of the peak is temporaries. The backend can overwrite or recompute the "
            "activations among them, but not weights or gradients."
        )
        found.append(Saving('torch.compile(backend="memstow")', avoidable, True, reason))
    return found


def _for_graph(plan: Plan, graph: Graph, timeout: float | None) -> list[Saving]:
    def arena(graph: Graph, *, reorder: bool) -> int:
        return make_plan(graph, reorder, plan.strategy, plan.alignment, timeout=timeout).arena_bytes

    listed = arena(graph.without_inplace(), reorder=False)
    gains = [
        ("memstow plan", plan.unshared_bytes, "Against a buffer of its own for each tensor."),
        ("Working in place", listed, "Part of the above: --no-inplace would need this much more."),
    ]
    found = [
        Saving(feature, max(other - plan.arena_bytes, 0), False, reason)
        for feature, other, reason in gains
    ]
    gain = max(plan.arena_bytes - arena(graph, reorder=True), 0)
    return [*found, Saving("memstow plan --reorder", gain, False, "Beyond the plan shown here.")]


def _from_arena(plan: Plan, trace: Trace, samples: Sequence[Sample]) -> Saving:
    if samples:
        live = max(sample.live_bytes for sample in samples)
        spare = max(max(sample.reserved_bytes for sample in samples) - live, 0)
        reason = "The heap reserved this much above the live peak, and no allocator can go lower."
        return Saving("memstow.static", spare, True, reason)
    if trace.peak_reserved_bytes:
        other = trace.peak_reserved_bytes
        reason = f"Against the {format_size(other)} that the recorded allocator reserved."
    else:
        other, reason = plan.unshared_bytes, "Against a place of its own for each buffer."
    return Saving("A planned arena", max(other - plan.arena_bytes, 0), False, reason)


def _avoidable_bytes(plan: Plan) -> int:
    """The bytes of temporaries at the peak, less the largest, which some kernel must hold."""
    buffers = plan._lifetimes.buffers
    end = max((buffer.upper for buffer in buffers), default=0)
    sizes = [buffers[index].size for index in plan._live_at_peak() if buffers[index].upper < end]
    return sum(sizes) - max(sizes, default=0)
