"""Runs a trace through each kind of allocator, on a simulated device."""

import contextlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from memstow import _core
from memstow._errors import ArgumentError
from memstow._sizes import format_size, parse_size
from memstow._text import listed, printable, quoted
from memstow.planning._pack import checked_packing, deadline_after
from memstow.planning._trace import Trace
from memstow.runtime import _settings
from memstow.runtime._layouts import Size
from memstow.runtime._manager import MOST_ALIGNMENT

STATIC = "static"
CHOICES = (*_settings.KINDS, STATIC)

_MOST_LIVE_BYTES = 4 * 1024**4
# With no capacity given, the device is this many times the live peak, so that it never fills.
_AMPLE_FACTOR = 2**16
_LEAST_ALIGNMENT = 64
_STATIC_TOLERANCE = 0.001


@dataclass(frozen=True, kw_only=True)
class ReplayOutcome:
    """The result of replaying a trace through one allocator."""

    peak_reserved_bytes: int
    """Its peak: within the capacity if it fits, and otherwise on a device with room to spare. The
    heap's is the least that it needs. On a GPU with room it takes more, to avoid waiting."""
    device_calls: int
    fits: bool | None
    """Whether the trace fits the capacity. None if no capacity was given."""
    refused: str | None = None
    """The buffer at which it ran out of memory: its name, size and origin."""
    waits: int | None = None
    """How often it would wait for all work on a GPU of the given capacity. None if it does not fit,
    or if no capacity was given."""
    driver_calls: int | None = None
    """Its calls on that GPU that allocate, map, unmap or free. The heap makes two for each page."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Replay:
    """What each allocator would reserve for a trace. Printing it gives a table."""

    name: str
    buffer_count: int
    peak_live_bytes: int
    capacity_bytes: int | None
    allocators: Mapping[str, ReplayOutcome]
    """The outcome for each kind of allocator, and under "static" for one planned arena."""
    recorded: ReplayOutcome | None
    """The outcome for PyTorch's own allocator, where the trace has it."""
    truncated: bool
    """Whether memory was in use before the recording began, which limits the comparison."""
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<Replay of {self.name!r}: {', '.join(self.allocators)}>"

    def __str__(self) -> str:
        rows = {**self.allocators, **({"PyTorch": self.recorded} if self.recorded else {})}
        capacity = self.capacity_bytes
        lines = [
            f"{self.name or 'trace'}: {self.buffer_count:,} buffers, "
            f"{format_size(self.peak_live_bytes)} live at the peak",
            f"{'':10}{'peak reserved':>14}{'over live':>11}{'device calls':>14}"
            + ("" if capacity is None else f"  in {format_size(capacity)}"),
            *(f"{name:10}{self._cells(outcome)}".rstrip() for name, outcome in rows.items()),
            *(f"Note: {note}" for note in self.notes),
        ]
        return "\n".join(map(printable, lines))

    def _cells(self, outcome: ReplayOutcome) -> str:
        reserved, live = outcome.peak_reserved_bytes, self.peak_live_bytes
        excess = f"{reserved / live - 1:+.1%}" if live else ""
        verdict = {None: "", True: "fits", False: "does not fit"}[outcome.fits]
        if outcome.waits is not None:
            verdict += f", with {outcome.waits:,} waits and {outcome.driver_calls:,} driver calls"
        if outcome.refused is not None:
            verdict += f": stops at {outcome.refused}"
        return f"{format_size(reserved):>14}{excess:>11}{outcome.device_calls:>14,}  {verdict}"


def replay(
    trace: Trace,
    allocators: str | Iterable[str] = CHOICES,
    capacity: Size | None = None,
    *,
    timeout: float | None = 0.5,
) -> Replay:
    """Run a trace through allocators, on simulated devices of their own.

    Args:
        trace: Such as `load` returns for a PyTorch memory snapshot.
        allocators: Any of "naive", "pooled", "rounded", "heap" and "static". The pools take their
            settings from the MEMSTOW_POOL_* variables.
        capacity: The device's size. Each allocator then releases its cache as it would there.
        timeout: Seconds to search for the static plan. A first answer is always finished.
    """
    if not isinstance(trace, Trace):
        raise ArgumentError(f"replay needs a trace, and a graph needs `plan`; got {quoted(trace)}")
    kinds = _parse_kinds(allocators)
    capacity_bytes = None if capacity is None else parse_size(capacity, "capacity")
    deadline = deadline_after(timeout)
    events = _core.Replay(*trace._columns)
    if events.peak_live_bytes() > _MOST_LIVE_BYTES:
        raise ArgumentError("more than 4 TiB is live at once, which is too much to simulate")
    alignment = max(trace.alignment & -trace.alignment, _LEAST_ALIGNMENT)
    if alignment > MOST_ALIGNMENT:
        raise ArgumentError(f"an allocator aligns to 2 MiB at most, not to {trace.alignment}")

    outcomes = {}
    with ThreadPoolExecutor(len(kinds)) as executor, contextlib.ExitStack() as stack:
        # The replays are abandoned on the way out, or Ctrl-C would wait for them to finish.
        stack.callback(events.abandon)
        runs = {
            kind: executor.submit(_run, trace, events, kind, capacity_bytes, alignment)
            for kind in kinds
            if kind != STATIC
        }
        if STATIC in kinds:
            arena = checked_packing(trace._columns, alignment, deadline, _STATIC_TOLERANCE).height
            outcomes[STATIC] = _outcome(arena, int(arena > 0), capacity_bytes)
        outcomes |= {kind: run.result() for kind, run in runs.items()}
    return Replay(
        name=trace.name,
        buffer_count=len(trace.buffers),
        peak_live_bytes=events.peak_live_bytes(),
        capacity_bytes=capacity_bytes,
        allocators={kind: outcomes[kind] for kind in kinds},
        recorded=_recorded(trace, capacity_bytes),
        truncated=trace.initial_live_bytes > 0,
        notes=_notes(trace, capacity_bytes),
    )


def _parse_kinds(allocators: Any) -> list[str]:
    is_one = isinstance(allocators, str) or not isinstance(allocators, Iterable)
    kinds = [allocators] if is_one else list(allocators)
    if not kinds or not all(kind in CHOICES for kind in kinds):
        raise ArgumentError(f"allocators must be of {listed(CHOICES)}; got {quoted(allocators)}")
    return list(dict.fromkeys(kinds))


def _run(
    trace: Trace, events: _core.Replay, kind: str, capacity: int | None, alignment: int
) -> ReplayOutcome:
    deterministic = {"limit": None, "idle_seconds": None, "huge_pages": False}
    settings = _settings.to_native(_settings.resolve(kind, deterministic))
    ample = max(events.peak_live_bytes(), 2**30) * _AMPLE_FACTOR

    def run(size: int, *, moving_waits: bool = False) -> tuple[dict[str, int], int | None]:
        return events.run(_core.Kind[kind], settings, size, alignment, moving_waits)

    counters, refused = run(ample if capacity is None else capacity)
    on_gpu: dict[str, int] = {}
    if capacity is not None and refused is not None:
        counters, _ = run(ample)
    elif capacity is not None:
        on_gpu = run(capacity, moving_waits=True)[0] if kind == "heap" else counters
    return ReplayOutcome(
        peak_reserved_bytes=counters["peak_reserved_bytes"],
        device_calls=counters["device_calls"],
        fits=None if capacity is None else refused is None,
        refused=None if refused is None else _describe(trace, refused),
        waits=on_gpu.get("waits"),
        driver_calls=on_gpu.get("driver_calls"),
    )


def _describe(trace: Trace, index: int) -> str:
    buffer, origin = trace.buffers[index], trace.origins[index] if trace.origins else ""
    return f"buffer {buffer.name}, {format_size(buffer.size)}" + (f" ({origin})" if origin else "")


def _outcome(reserved: int, device_calls: int, capacity: int | None) -> ReplayOutcome:
    fits = None if capacity is None else reserved <= capacity
    return ReplayOutcome(peak_reserved_bytes=reserved, device_calls=device_calls, fits=fits)


def _recorded(trace: Trace, capacity: int | None) -> ReplayOutcome | None:
    if not trace.peak_reserved_bytes:
        return None
    outcome = _outcome(trace.peak_reserved_bytes, max(len(trace.reserved) - 1, 0), capacity)
    return outcome if trace.refused is None else replace(outcome, fits=False)


def _notes(trace: Trace, capacity: int | None) -> tuple[str, ...]:
    notes = [note for note in trace.notes if not note.startswith("PyTorch reserved")]
    if trace.initial_live_bytes and not any("truncated" in note for note in notes):
        notes.append(f"the history is truncated by {format_size(trace.initial_live_bytes)}")
    if trace.initial_live_bytes and trace.peak_reserved_bytes:
        notes.append(
            "PyTorch's figure may include what it kept from unrecorded work, so a saving is an "
            "upper limit; and its calls leave out those that filled its cache"
        )
    if capacity is not None and (trace.peak_reserved_bytes or 0) > capacity:
        notes.append("PyTorch's row is as recorded; on a smaller device it would cache less")
    return tuple(notes)
