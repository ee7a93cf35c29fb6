"""The results of planning, and how they read as text."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from memstow._sizes import format_size, round_up
from memstow._text import printable
from memstow.planning._graph import Graph
from memstow.planning._liveness import Lifetimes
from memstow.planning._trace import Trace, peak_of, to_columns
from memstow.planning._validator import Layout

_LARGEST_SHOWN = 8


@dataclass(frozen=True, repr=False, kw_only=True)
class Plan:
    """Where each tensor goes in one arena. Printing it says where the memory goes."""

    source: Graph | Trace
    strategy: str
    alignment: int
    arena_bytes: int
    lower_bound: int
    """The most bytes live at once in this order, each size rounded up to the alignment."""
    optimal: bool
    """Whether it is proved that no arena is smaller for this order and these in-place choices."""
    order: list[str]
    """The ops' names, in the order to run them. Empty for a trace."""
    offsets: dict[str, int]
    """Bytes from the arena's start, for every planned tensor."""
    slots: dict[str, int]
    """With the strategy "slots", each tensor's slot. The offsets lay the slots end to end."""
    slot_bytes: list[int]
    _lifetimes: Lifetimes
    _placed: Lifetimes
    """The buffers whose tensors share an offset: `_lifetimes`, but for nests and MXNet's slots."""

    @property
    def peak_live_bytes(self) -> int:
        """The most bytes live at once, without padding."""
        return self._peak[0]

    @property
    def peak_op(self) -> str | None:
        """The first op during which `peak_live_bytes` are live. None for a trace."""
        return self.order[self._peak[1]] if self.order else None

    @cached_property
    def unshared_bytes(self) -> int:
        """The arena that it would take if only aliases shared bytes."""
        if isinstance(self.source, Trace):
            sizes = [buffer.size for buffer in self.source.buffers]
        else:
            aliases = {result for op in self.source.ops for _, result in op.alias}
            sizes = [self.source.tensors[name] for name in self.offsets if name not in aliases]
        return sum(round_up(size, self.alignment) for size in sizes)

    @property
    def _layout(self) -> Layout:
        return Layout(
            self.offsets, self.order, self.arena_bytes, self.alignment, self.slots, self.slot_bytes
        )

    @cached_property
    def _peak(self) -> tuple[int, int]:
        """The most bytes that are live at once, and the first time that they are."""
        return peak_of(to_columns(self._lifetimes.buffers))

    def __repr__(self) -> str:
        return f"<Plan for {self.source.name!r}: {format_size(self.arena_bytes)}>"

    def __str__(self) -> str:
        if isinstance(self.source, Trace):
            contents, notes = f"{len(self.offsets):,} buffers", self.source.notes
            when = f"time {self._peak[1]}"
        else:
            contents, notes = f"{len(self.order):,} ops, {len(self.offsets):,} planned tensors", ()
            op = self._lifetimes.order[self._peak[1]] if self.order else None
            when = f"op {op.name} ({op.op}), step {self._peak[1] + 1:,}" if op else "the start"
        if self.strategy == "slots":
            contents += f", {len(self.slot_bytes):,} slots"
        lines = [
            f"{describe_source(self.source)}: {contents}, aligned to {self.alignment}",
            _total("Arena", self.arena_bytes, describe_gap(self)),
            _total("Lower bound", self.lower_bound),
            _total("Without sharing", self.unshared_bytes),
            f"Peak at {when}: {format_size(self.peak_live_bytes)} live. The largest there:",
            *self._largest_at_peak(),
            *(f"Note: {note}" for note in notes),
        ]
        return "\n".join(map(printable, lines))

    @cached_property
    def _writers(self) -> dict[str, tuple[int, str]]:
        """By tensor, the step and kind of the op that writes it."""
        order = enumerate(self._lifetimes.order)
        return {name: (step, op.op) for step, op in order for name in op.outputs}

    def _label(self, index: int) -> tuple[str, str]:
        """A buffer's name, and the source line or kind of op that made it."""
        if isinstance(self.source, Trace):
            origins = self.source.origins
            return self.source.buffers[index].name, origins[index] if origins else ""
        # Several tensors take turns in this buffer. It is named after the one there at the peak.
        # A nested part would have the wrong size and offset for it.
        names = [n for n in self._lifetimes.tensors[index] if n not in self._lifetimes.shifts]
        name = ([n for n in names if self._writers[n][0] <= self._peak[1]] or names[:1])[-1]
        return name, self._writers[name][1]

    def _live_at_peak(self) -> list[int]:
        """The indices of the buffers that are live at the peak."""
        buffers, moment = self._lifetimes.buffers, self._peak[1]
        return [i for i, buffer in enumerate(buffers) if buffer.lower <= moment < buffer.upper]

    def _largest_at_peak(self) -> list[str]:
        buffers, live = self._lifetimes.buffers, self._live_at_peak()
        lines = []
        for index in heapq.nlargest(_LARGEST_SHOWN, live, key=lambda i: buffers[i].size):
            name, origin = self._label(index)
            size = format_size(buffers[index].size)
            lines.append(f"{size:>12}  {name}" + (f"  ({origin})" if origin else ""))
        if len(live) > _LARGEST_SHOWN:
            lines.append(f"{'':12}  and {len(live) - _LARGEST_SHOWN:,} more")
        return lines


@dataclass(frozen=True, repr=False)
class BucketPlan:
    """One arena for several graphs, of which one runs at a time."""

    arena_bytes: int
    lower_bound: int
    plans: Mapping[Any, Plan]
    """Each bucket's plan, whose offsets count from the start of the shared arena."""
    slot_bytes: Sequence[int] = ()
    """With the strategy "slots", the slots that all plans share."""

    def __repr__(self) -> str:
        return f"<BucketPlan for {len(self.plans)} buckets: {format_size(self.arena_bytes)}>"

    def __str__(self) -> str:
        largest = max(self.plans.values(), key=lambda plan: plan.lower_bound)
        lines = [
            f"One arena for {len(self.plans)} buckets",
            _total("Arena", self.arena_bytes),
            _total("Lower bound", self.lower_bound),
            "Each bucket needs at least:",
            *(f"{format_size(plan.lower_bound):>12}  {key}" for key, plan in self.plans.items()),
        ]
        return "\n".join(map(printable, lines)) + f"\n\nThe largest is {largest}"


def describe_source(source: Graph | Trace) -> str:
    dims = source.dims.items() if isinstance(source, Graph) else ()
    settings = ", ".join(f"{name}={value}" for name, value in dims)
    name = source.name or type(source).__name__.lower()
    return f"{name} ({settings})" if settings else name


def _total(label: str, count: int, remark: str = "") -> str:
    return f"  {label:16}{format_size(count):>12}{count:>20,} bytes  {remark}".rstrip()


def describe_gap(plan: Plan) -> str:
    """Says how far a plan's arena is above its lower bound."""
    if plan.arena_bytes == plan.lower_bound:
        return "at the bound"
    if plan.lower_bound == 0:
        return ""
    excess = plan.arena_bytes / plan.lower_bound - 1
    gap = f"{excess:.2%}" if excess >= 1e-4 else "under 0.01%"
    return f"{gap} above the bound" + (", proved optimal" if plan.optimal else "")
