"""Works out what a report says: what is live at the peak, and what would save memory."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from memstow._sizes import format_size
from memstow.planning._graph import Graph
from memstow.planning._plan import Plan
from memstow.planning._planner import plan as make_plan
from memstow.planning._trace import Trace

_GROUPS_SHOWN = 25
_NO_LINE = "no line: small, or mapped from a file"
# A saving of less than this share of the peak is not offered.
_LEAST_SAVING = 0.01


class Group(NamedTuple):
    origin: str
    buffer_count: int
    nbytes: int


class Saving(NamedTuple):
    """The bytes that one feature would save."""

    feature: str
    nbytes: int
    reason: str


def groups_of(plan: Plan, live: Sequence[int]) -> list[Group]:
    """Groups these buffers by what made them, largest first.

    A buffer of unknown origin stands alone, under its name.
    """
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    has_categories = isinstance(plan.source, Trace) and plan.source.categories
    for index in live:
        name, origin = plan._label(index)
        label = origin or (_NO_LINE if has_categories else f"buffer {name}")
        counts[label] += 1
        sizes[label] += plan._lifetimes.buffers[index].size
    groups = [Group(origin, counts[origin], nbytes) for origin, nbytes in sizes.most_common()]
    shown, rest = groups[:_GROUPS_SHOWN], groups[_GROUPS_SHOWN:]
    if rest:
        _, *columns = zip(*rest, strict=True)
        shown.append(Group(f"{len(rest):,} others", *map(sum, columns)))
    return shown


def savings(plan: Plan, timeout: float | None) -> list[Saving]:
    """What planning would save."""
    source = plan.source
    found = (
        _for_graph(plan, source, timeout)
        if isinstance(source, Graph)
        else [_from_arena(plan, source)]
    )
    return [each for each in found if each.nbytes > _LEAST_SAVING * plan.peak_live_bytes]


def _for_graph(plan: Plan, graph: Graph, timeout: float | None) -> list[Saving]:
    def arena(graph: Graph, *, reorder: bool) -> int:
        return make_plan(graph, reorder, plan.strategy, plan.alignment, timeout=timeout).arena_bytes

    listed = arena(graph.without_inplace(), reorder=False)
    gains = [
        ("memstow plan", plan.unshared_bytes, "Against a buffer of its own for each tensor."),
        ("Working in place", listed, "Part of the above: --no-inplace would need this much more."),
    ]
    found = [
        Saving(feature, max(other - plan.arena_bytes, 0), reason)
        for feature, other, reason in gains
    ]
    gain = max(plan.arena_bytes - arena(graph, reorder=True), 0)
    return [*found, Saving("memstow plan --reorder", gain, "Beyond the plan shown here.")]


def _from_arena(plan: Plan, trace: Trace) -> Saving:
    if trace.peak_reserved_bytes:
        other = trace.peak_reserved_bytes
        reason = f"Against the {format_size(other)} that the recorded allocator reserved."
    elif trace.categories:
        # It was recorded on the heap, which reserves hardly more than is live.
        other, reason = 0, ""
    else:
        other, reason = plan.unshared_bytes, "Against a place of its own for each buffer."
    return Saving("A planned arena", max(other - plan.arena_bytes, 0), reason)
