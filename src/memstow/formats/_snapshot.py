"""PyTorch's CUDA memory snapshot: a history of events, and the state in which it ended."""

import io
import pickle
from typing import Any, NoReturn

from memstow import _core
from memstow._errors import FormatError
from memstow._sizes import format_size
from memstow.formats._frames import categories_of, origin_of
from memstow.formats._graph_pools import POOL_ORIGIN, GraphPools, is_private
from memstow.formats._recording import Recording, choose_device, whole_number
from memstow.planning._trace import Trace

Record = dict[str, Any]

_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_IN_USE = ("active_allocated", "active_pending_free", "active_awaiting_free")


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it names a class or function, which could run code")


def read_snapshot(data: bytes, name: str, wanted_device: str | None) -> Trace:
    recording, notes = record_snapshot(_unpickle(data), len(data), wanted_device)
    categories, phases = categories_of(recording.entries)
    return recording.finish(name, notes, categories=tuple(categories), phases=tuple(phases))


def record_snapshot(
    snapshot: object, file_bytes: float, wanted_device: str | None, *, keeps_refusal: bool = True
) -> tuple[Recording, list[str]]:
    """One device's blocks, and notes on them. With `keeps_refusal`, its last refusal too."""
    if not isinstance(snapshot, dict) or not snapshot.keys() & {"segments", "device_traces"}:
        raise FormatError("the pickle is not a PyTorch memory snapshot")
    segments = _records(snapshot.get("segments", []), "segments")
    histories = snapshot.get("device_traces", [])
    if not isinstance(histories, list) or not all(isinstance(h, list) for h in histories):
        raise FormatError("device_traces must be a list of lists")
    _refuse_repeats(sum(map(len, histories)), file_bytes)
    indices = [whole_number({"device": 0, **s}, "device", "a segment") for s in segments]
    # The device that ran out of memory is the one to look at, and failing that the busiest.
    ranks = {f"cuda:{index}": (False, 0) for index in indices}
    for index, history in enumerate(histories):
        if history:
            ranks[f"cuda:{index}"] = _last_refusal(history) is not None, len(history)
    if not ranks:
        raise FormatError("the snapshot is empty; see torch.cuda.memory._record_memory_history")
    device, notes = choose_device(ranks, wanted_device)
    index = int(device.partition(":")[2])
    events = _records(histories[index] if index < len(histories) else [], "device_traces")
    segments = [segment for segment, at in zip(segments, indices, strict=True) if at == index]

    recording = Recording()
    reserved_at_end = sum(whole_number(segment, "total_size", "a segment") for segment in segments)
    refusal = _last_refusal(events) if keeps_refusal else None
    pools = GraphPools(segments, events)
    _replay(events, recording, reserved_at_end, refusal, pools)
    if pools.total_bytes:
        notes.append(
            f"CUDA graphs keep {format_size(pools.total_bytes)} in private pools, "
            "which are counted as live"
        )
    _add_earlier_blocks([s for s in segments if not is_private(s)], recording, file_bytes)
    if not events:
        notes.append(
            "the snapshot has no history, only the blocks that were live when it was taken"
        )
    if len({event["stream"] for event in events if type(event.get("stream")) is int}) > 1:
        notes.append(
            "it uses several streams, which would have to wait for each other to share bytes"
        )
    return recording, notes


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


def _refuse_repeats(record_count: int, file_bytes: float) -> None:
    """Raises if there are more records than bytes, as when a pickle repeats one list many times."""
    if record_count > file_bytes:
        raise FormatError("the snapshot's lists repeat each other")


def _last_refusal(events: list[Any]) -> int | None:
    found = (n for n, e in enumerate(events) if isinstance(e, dict) and e.get("action") == "oom")
    return max(found, default=None)


def _replay(
    events: list[Record],
    recording: Recording,
    reserved_at_end: int,
    refusal: int | None,
    pools: GraphPools,
) -> None:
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
    for size in pools.earlier_sizes:
        recording.add_earlier(size, POOL_ORIGIN)
    for number, (event, action) in enumerate(zip(events, actions, strict=True)):
        place = f"event {number}"
        if number in changes:
            reserved += changes[number]
            recording.note_reserved(max(reserved, 0))
            if size := pools.size_made_by(number):
                recording.allocate(event["addr"], size, POOL_ORIGIN, event)
        elif number == refusal:
            recording.refuse(whole_number(event, "size", place), origin_of(event), event)
        elif (action == "alloc" or action in freeing) and not pools.holds(event, number):
            address, size = whole_number(event, "addr", place), whole_number(event, "size", place)
            if action == "alloc":
                recording.allocate(address, size, origin_of(event), event)
            else:
                recording.free(address, size, event)


def _add_earlier_blocks(segments: list[Record], recording: Recording, file_bytes: float) -> None:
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
                recording.add_earlier(
                    whole_number(block, key, "a block"), origin_of(block), address, block
                )
            address += size
