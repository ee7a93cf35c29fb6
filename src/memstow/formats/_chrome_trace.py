"""The Chrome trace that PyTorch's profiler writes with profile_memory=True."""

import math
from typing import Any

from memstow._errors import FormatError
from memstow._sizes import MAX_BYTES
from memstow._text import quoted
from memstow.formats._recording import Recording, choose_device, whole_number
from memstow.planning._trace import Trace

_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps"}

# An event's time, its arguments, and its place for messages.
_Event = tuple[float, dict[str, Any], str]


def read_events(events: object, name: str, wanted_device: str | None) -> Trace:
    by_device = _memory_events(events)
    device, notes = choose_device({key: len(of) for key, of in by_device.items()}, wanted_device)
    chosen = sorted(by_device[device], key=lambda event: event[0])

    if not any("Addr" in arguments for _, arguments, _ in chosen):
        raise FormatError(
            "its memory events have no addresses (Addr), so no free can be matched with its "
            "block; record it again with a newer PyTorch"
        )
    recording = Recording()
    for _, arguments, place in chosen:
        address = whole_number(arguments, "Addr", place, least=-MAX_BYTES)
        change = whole_number(arguments, "Bytes", place, least=-MAX_BYTES)
        if change > 0:
            recording.allocate(address, change)
        elif change < 0:
            recording.free(address, -change)
        if "Total Reserved" in arguments and whole_number(arguments, "Total Reserved", place):
            recording.note_reserved(arguments["Total Reserved"])

    # A GPU's running total shows what was live before the first event. The CPU's also counts
    # blocks that were freed while no profiler ran.
    _, first, place = chosen[0]
    if "Total Allocated" in first and device != "cpu":
        at_start = whole_number(first, "Total Allocated", place) - first["Bytes"]
        if at_start > recording.initial_live_bytes:
            recording.add_earlier(at_start - recording.initial_live_bytes)
    if device == "cpu":
        notes.append("the profiler leaves out CPU tensors that were made before it started")
    else:
        notes.append("the sizes are PyTorch's rounded blocks, not the requests")
    return recording.finish(name, notes)


def is_memory_timeline(document: object) -> bool:
    """Whether it is the profiler's [times, sizes], or its raw [time, action, bytes, category]s."""
    match document:
        case [[int() | float(), *_], [list(), *_]] | [[int() | float(), int(), int(), int()], *_]:
            return True
    return False


def _memory_events(events: object) -> dict[str, list[_Event]]:
    if not isinstance(events, list):
        raise FormatError("traceEvents must be a list")
    by_device: dict[str, list[_Event]] = {}
    for number, event in enumerate(events):
        if not isinstance(event, dict) or event.get("name") != "[memory]":
            continue
        place, arguments = f"event {number}", event.get("args")
        if not isinstance(arguments, dict):
            raise FormatError(f"{place}: it has no args")
        kind = whole_number(arguments, "Device Type", place)
        device = _DEVICE_TYPES.get(kind, f"type{kind}")
        if kind != 0:
            device += f":{whole_number(arguments, 'Device Id', place, least=-1)}"
        by_device.setdefault(device, []).append((_time_of(event, place), arguments, place))
    if not by_device:
        raise FormatError("the trace has no memory events; profile with profile_memory=True")
    return by_device


def _time_of(event: dict[str, Any], place: str) -> float:
    time = event.get("ts")
    if type(time) is int or (type(time) is float and math.isfinite(time)):
        return time
    raise FormatError(f"{place}: ts cannot be {quoted(time)}")
