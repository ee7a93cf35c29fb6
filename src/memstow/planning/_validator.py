"""Checks a plan against its graph or trace. It shares no code with the planner."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise

from memstow import _core
from memstow._errors import PlanError
from memstow._text import listed, quoted
from memstow.planning._graph import Graph, Op
from memstow.planning._trace import Buffer, Trace

_MOST_PROBLEMS = 20


@dataclass(frozen=True)
class Layout:
    """All that a runtime takes from a plan."""

    offsets: Mapping[str, int]
    order: Sequence[str] | None = None
    """The ops' names in the order to run them, or None for the graph's own order."""
    arena_bytes: int | None = None
    alignment: int = 1
    slots: Mapping[str, int] = field(default_factory=dict)
    slot_bytes: Sequence[int] = ()


def validate(source: Graph | Trace, layout: Layout) -> int:
    """Checks a layout, and returns the height that it uses. Raises PlanError if it is unsafe."""
    if isinstance(source, Trace):
        spans, ops, wholes = source.buffers, None, {}
        _raise_any(_offset_problems([buffer.name for buffer in spans], layout))
        alignments = {layout.alignment, source.alignment}
    else:
        names = [op.name for op in source.ops] if layout.order is None else layout.order
        _raise_any(_order_problems(source, names))
        by_name = {op.name: op for op in source.ops}
        ops = [by_name[name] for name in names]
        owners = _find_owners(source, ops)
        _raise_any(_offset_problems(list(owners), layout))
        _raise_any(_alias_problems(owners, layout))
        spans, alignments = _find_spans(source, ops, owners, layout.offsets), {layout.alignment}
        wholes = _find_wholes(ops, owners, layout.offsets)
    offsets = [layout.offsets[span.name] for span in spans]
    _raise_any(_placement_problems(spans, offsets, alignments, layout.arena_bytes))
    _raise_any(_slot_problems(spans, layout))
    pieces = _without_shared_bytes(spans, offsets, wholes) if wholes else (spans, offsets)
    _raise_any(_collisions(*pieces, ops))
    return max((offset + span.size for span, offset in zip(spans, offsets, strict=True)), default=0)


def _raise_any(problems: Iterator[str]) -> None:
    if found := list(islice(problems, _MOST_PROBLEMS)):
        raise PlanError(*found)


def _order_problems(graph: Graph, order: Sequence[str]) -> Iterator[str]:
    step = {name: index for index, name in enumerate(order)}
    if len(step) < len(order):
        yield f"the order repeats {listed([n for i, n in enumerate(order) if step[n] != i])}"
    if unknown := sorted(step.keys() - {op.name for op in graph.ops}):
        yield f"the order has unknown ops: {listed(unknown)}"
    if missing := [op.name for op in graph.ops if op.name not in step]:
        yield f"the order leaves out {listed(missing)}"
        return
    writer = {name: op.name for op in graph.ops for name in op.outputs}
    for op in graph.ops:
        for needed in (*(writer[name] for name in op.inputs if name in writer), *op.after):
            if step[needed] >= step[op.name]:
                yield f"op {quoted(op.name)} runs before {quoted(needed)}, which it needs"


def _find_owners(graph: Graph, ops: Sequence[Op]) -> dict[str, str]:
    """For each planned tensor, the one whose bytes it is: itself, unless it is an alias."""
    owners = {}
    external = set(graph.external)
    for op in ops:
        sources = {result: source for source, result in op.alias}
        for name in op.outputs:
            if name not in sources and name not in external:
                owners[name] = name
            elif name not in external and sources[name] in owners:
                owners[name] = owners[sources[name]]
    return owners


def _offset_problems(planned: Sequence[str], layout: Layout) -> Iterator[str]:
    if missing := [name for name in planned if name not in layout.offsets]:
        yield f"no offset for {listed(missing)}"
    elif len(layout.offsets) > len(planned):
        extra = sorted(layout.offsets.keys() - set(planned))
        yield f"an offset for what is unknown or belongs to the caller: {listed(extra)}"


def _alias_problems(owners: Mapping[str, str], layout: Layout) -> Iterator[str]:
    for name, owner in owners.items():
        if layout.offsets[name] != layout.offsets[owner]:
            yield f"{quoted(name)} is an alias of {quoted(owner)}, but has another offset"


def _find_spans(
    graph: Graph, ops: Sequence[Op], owners: Mapping[str, str], offsets: Mapping[str, int]
) -> list[Buffer]:
    """Each owner's lifetime. One that is validly overwritten in place ends a step sooner."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for step, op in enumerate(ops):
        for name in (*op.inputs, *op.outputs):
            if name in owners:
                first.setdefault(owners[name], step)
                last[owners[name]] = step
    last.update((owners[name], len(ops)) for name in graph.outputs if name in owners)
    ends = {owner: min(step + 1, len(ops)) for owner, step in last.items()}
    for step, op in enumerate(ops):
        for source, result in op.inplace:
            if source in owners and owners.get(result) == result:
                owner = owners[source]
                views = (name for name in op.inputs if owners.get(name) == owner)
                allowed = all((view, result) in op.inplace for view in views)
                if allowed and last[owner] == step and offsets[owner] == offsets[result]:
                    ends[owner] = step
    return [Buffer(graph.tensors[name], first[name], ends[name], name) for name in first]


def _find_wholes(
    ops: Sequence[Op], owners: Mapping[str, str], offsets: Mapping[str, int]
) -> dict[str, str]:
    """For each owner that is placed just where an op would copy it to or from, the outermost one.

    A part may lie in one whole only, since two would overlap beside it with different contents.
    """
    wholes: dict[str, str] = {}

    def outermost(name: str) -> str:
        while name in wholes:
            name = wholes[name]
        return name

    for part, whole, offset in (entry for op in ops for entry in op.lies_within):
        is_there = part in owners and whole in owners and offsets[part] == offsets[whole] + offset
        if is_there and outermost(owners[whole]) != owners[part]:
            wholes.setdefault(owners[part], owners[whole])
    return {name: outermost(name) for name in wholes}


def _without_shared_bytes(
    spans: Sequence[Buffer], offsets: Sequence[int], wholes: Mapping[str, str]
) -> tuple[list[Buffer], list[int]]:
    """Cuts each whole and its parts into pieces that cover the same bytes and times, each once."""
    families: dict[str, list[tuple[Buffer, int]]] = {}
    for span, offset in sorted(zip(spans, offsets, strict=True), key=lambda pair: pair[0].lower):
        families.setdefault(wholes.get(span.name, span.name), []).append((span, offset))
    pieces: list[Buffer] = []
    starts: list[int] = []
    for family in families.values():
        edges = sorted({edge for span, offset in family for edge in (offset, offset + span.size)})
        for start, end in pairwise(edges):
            covered_until = 0
            for span, offset in family:
                if offset <= start < offset + span.size and span.upper > covered_until:
                    lower, covered_until = max(span.lower, covered_until), span.upper
                    pieces.append(Buffer(end - start, lower, span.upper, span.name))
                    starts.append(start)
    return pieces, starts


def _placement_problems(
    spans: Sequence[Buffer], offsets: Sequence[int], alignments: set[int], arena_bytes: int | None
) -> Iterator[str]:
    end = 2**63 - 1 if arena_bytes is None else min(arena_bytes, 2**63 - 1)
    for span, offset in zip(spans, offsets, strict=True):
        if offset < 0 or offset + span.size > end:
            yield f"{_describe(span, offset)} lies outside the arena of {end} bytes"
    for alignment in alignments - {1}:
        for span, offset in zip(spans, offsets, strict=True):
            if offset % alignment:
                yield f"{_describe(span, offset)} is not aligned to {alignment}"


def _slot_problems(spans: Sequence[Buffer], layout: Layout) -> Iterator[str]:
    """Checks that the slots agree with the offsets, which are checked for collisions later."""
    if not layout.slots and not layout.slot_bytes:
        return
    starts = [0, *accumulate(layout.slot_bytes)]
    sizes = {span.name: span.size for span in spans}
    for name, offset in layout.offsets.items():
        slot = layout.slots.get(name, -1)
        if not 0 <= slot < len(layout.slot_bytes) or starts[slot] != offset:
            yield f"the slot of {quoted(name)} does not start at its offset"
        elif sizes.get(name, 0) > layout.slot_bytes[slot]:
            yield f"{quoted(name)} is larger than its slot"


def _collisions(
    spans: Sequence[Buffer], offsets: Sequence[int], ops: Sequence[Op] | None
) -> Iterator[str]:
    sizes, lowers = [span.size for span in spans], [span.lower for span in spans]
    uppers = [span.upper for span in spans]
    for held, new in _core.find_collisions(sizes, lowers, uppers, offsets, _MOST_PROBLEMS):
        when = f"op {quoted(ops[lowers[new]].name)}" if ops else f"time {lowers[new]}"
        yield (
            f"{_describe(spans[held], offsets[held])} and {_describe(spans[new], offsets[new])} "
            f"collide at {when}"
        )


def _describe(span: Buffer, offset: int) -> str:
    return f"{quoted(span.name)} (bytes {quoted(offset)} to {quoted(offset + span.size)})"
