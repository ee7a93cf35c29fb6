"""PyTorch's CUDA memory snapshot: a history of events, and the state in which it ended."""

import io
import pickle
from collections import Counter
from typing import Any, NoReturn

from memstow import _core
from memstow._errors import FormatError
from memstow.formats._recording import Recording, choose_device, whole_number
from memstow.planning._trace import Trace

Record = dict[str, Any]

_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_IN_USE = ("active_allocated", "active_pending_free", "active_awaiting_free")
_FRAMES_SEARCHED = 200


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it names a class or function, which could run code")


def read_snapshot(data: bytes, name: str, wanted_device: str | None) -> Trace:
    snapshot = _unpickle(data)
    if not isinstance(snapshot, dict) or not snapshot.keys() & {"segments", "device_traces"}:
        raise FormatError("the pickle is not a PyTorch memory snapshot")
    segments = _records(snapshot.get("segments", []), "segments")
    histories = snapshot.get("device_traces", [])
    if not isinstance(histories, list) or not all(isinstance(h, list) for h in histories):
        raise FormatError("device_traces must be a list of lists")
    _refuse_repeats(sum(map(len, histories)), len(data))
    indices = [whole_number({"device": 0, **s}, "device", "a segment") for s in segments]
    counts = Counter({f"cuda:{index}": 0 for index in indices})
    counts.update(
        {f"cuda:{index}": len(events) for index, events in enumerate(histories) if events}
    )
    if not counts:
        raise FormatError("the snapshot is empty; see torch.cuda.memory._record_memory_history")
    device, notes = choose_device(counts, wanted_device)
    index = int(device.partition(":")[2])
    events = _records(histories[index] if index < len(histories) else [], "device_traces")
    segments = [segment for segment, at in zip(segments, indices, strict=True) if at == index]

    recording = Recording()
    reserved_at_end = sum(whole_number(segment, "total_size", "a segment") for segment in segments)
    _replay(events, recording, reserved_at_end)
    _add_earlier_blocks(segments, recording, len(data))
    if not events:
        notes.append(
            "the snapshot has no history, only the blocks that were live when it was taken"
        )
    if len({event["stream"] for event in events if type(event.get("stream")) is int}) > 1:
        notes.append(
            "it uses several streams, which would have to wait for each other to share bytes"
        )
    return recording.finish(name, notes)


def _unpickle(data: bytes) -> object:
    try:
        _core.screen_pickle(data)
    except ValueError as error:
        raise FormatError(str(error)) from None
    try:
        return _DataUnpickler(io.BytesIO(data)).load()
    except (
        pickle.UnpicklingError,
        EOFError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
    ) as error:
        raise FormatError(f"the pickle is damaged ({error})") from None


def _records(value: object, what: str) -> list[Record]:
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise FormatError(f"{what} must be a list of dicts")
    return value


def _refuse_repeats(record_count: int, file_bytes: int) -> None:
    """Raises if there are more records than bytes, as when a pickle repeats one list many times."""
    if record_count > file_bytes:
        raise FormatError("the snapshot's lists repeat each other")


def _replay(events: list[Record], recording: Recording, reserved_at_end: int) -> None:
    actions = [event.get("action") if type(event.get("action")) is str else "" for event in events]
    # Only a completed free lets the bytes be used again, but a history can leave those out.
    freeing = (
        ("free_completed", "free") if "free_completed" in actions else ("free_requested", "free")
    )
    changes = {
        number: _SEGMENT_SIGNS[action] * whole_number(events[number], "size", f"event {number}")
        for number, action in enumerate(actions)
        if action in _SEGMENT_SIGNS
    }
    reserved = reserved_at_end - sum(changes.values())
    recording.note_reserved(max(reserved, 0))
    for number, (event, action) in enumerate(zip(events, actions, strict=True)):
        place = f"event {number}"
        if number in changes:
            reserved += changes[number]
            recording.note_reserved(max(reserved, 0))
        elif action == "alloc" or action in freeing:
            address, size = whole_number(event, "addr", place), whole_number(event, "size", place)
            if action == "alloc":
                recording.allocate(address, size, _origin(event))
            else:
                recording.free(address, size)


def _add_earlier_blocks(segments: list[Record], recording: Recording, file_bytes: int) -> None:
    """Adds the blocks that are in use at the end but in no event, which predate the history."""
    block_count = 0
    for segment in segments:
        address = whole_number(segment, "address", "a segment")
        blocks = _records(segment.get("blocks", []), "blocks")
        block_count += len(blocks)
        _refuse_repeats(block_count, file_bytes)
        for block in blocks:
            size = whole_number(block, "size", "a block")
            address = whole_number(block, "address", "a block") if "address" in block else address
            if block.get("state") in _IN_USE and not recording.has_seen(address):
                key = "requested_size" if "requested_size" in block else "size"
                recording.add_earlier(whole_number(block, key, "a block"), _origin(block))
            address += size


def _origin(record: Record) -> str:
    """The innermost Python line outside PyTorch, or failing that, inside it."""
    frames = record.get("frames")
    fallback = ""
    for frame in frames[:_FRAMES_SEARCHED] if isinstance(frames, list) else ():
        match frame:
            case {"filename": str(file), "line": int(line)} if file.endswith(".py"):
                place = f"{file[-200:].rpartition('/')[2]}:{line % 2**32}"
                if "/torch/" not in file[-400:]:
                    return place
                fallback = fallback or place
    return fallback
