"""Turns a stream of allocations and frees into lifetimes. Time counts events, from 1."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from memstow._errors import FormatError
from memstow._sizes import MAX_BYTES, format_size
from memstow._text import listed, quoted
from memstow.planning._trace import Columns, Trace, buffers_of

Record = Mapping[str, Any]


def whole_number(record: Mapping[str, object], key: str, place: str, least: int = 0) -> int:
    value = record.get(key)
    if type(value) is not int or not least <= value < 2**64:
        raise FormatError(f"{place}: {key} cannot be {quoted(value)}")
    return value


def choose_device(ranks: Mapping[str, Any], wanted: str | None) -> tuple[str, list[str]]:
    """The device to read, and a note if that leaves others out. A GPU of high rank comes first."""
    if wanted is not None and wanted in ranks:
        return wanted, []
    # "cuda" stands for any GPU.
    fitting = [name for name in ranks if wanted in (None, name.partition(":")[0])]
    if not fitting:
        raise FormatError(f"it has no device {quoted(wanted)}, only {listed(ranks)}")
    chosen = max(fitting, key=lambda name: (name != "cpu", ranks[name]))
    others = [name for name in ranks if name != chosen]
    return chosen, [f"this is {chosen}; the file also has {listed(others)}"] if others else []


@dataclass(slots=True)
class Entry:
    """One block, with the records of its allocation and of its free."""

    size: int
    lower: int
    origin: str
    address: int | None
    allocation: Record = field(default_factory=dict)
    upper: int = MAX_BYTES
    free: Record | None = None


class Recording:
    """Collects allocations and frees by address, and makes a Trace of them."""

    def __init__(self) -> None:
        self._time = 0
        self.entries: list[Entry] = []
        self._open: dict[int, Entry] = {}
        self._seen: set[int] = set()
        self._refused: int | None = None
        self.initial_live_bytes = 0
        self.reserved: list[tuple[int, int]] = []

    def note_reserved(self, total: int) -> None:
        if not self.reserved or self.reserved[-1][1] != total:
            self.reserved.append((self._time, total))

    def allocate(
        self, address: int, size: int, origin: str = "", record: Record | None = None
    ) -> None:
        self._time += 1
        # An address that comes again was freed, even if the history does not say when.
        if address in self._open:
            self._open[address].upper, self._open[address].free = self._time, record
        self._open[address] = Entry(size, self._time, origin, address, record or {})
        self.entries.append(self._open[address])
        self._seen.add(address)

    def refuse(self, size: int, origin: str = "", record: Record | None = None) -> None:
        """Adds the request at which the program ran out of memory, as a block of one moment."""
        self._time += 1
        self._refused = len(self.entries)
        self.entries.append(
            Entry(size, self._time, origin, None, record or {}, self._time + 1, record)
        )

    def free(self, address: int, size: int, record: Record | None = None) -> None:
        self._time += 1
        if address in self._open:
            entry = self._open.pop(address)
        elif address not in self._seen:
            entry = self.add_earlier(size, address=address)
            self._seen.add(address)
        else:
            return
        entry.upper, entry.free = self._time, record

    def has_seen(self, address: int) -> bool:
        return address in self._seen

    def add_earlier(
        self, size: int, origin: str = "", address: int | None = None, record: Record | None = None
    ) -> Entry:
        """Adds a block from before the recording.

        It lives to the end, unless the caller ends it.
        """
        self.initial_live_bytes += size
        self.entries.append(
            Entry(size, 0, origin or "made before the recording", address, record or {})
        )
        return self.entries[-1]

    def finish(self, name: str, notes: list[str], **fields: Any) -> Trace:
        peak_reserved_bytes = max((total for _, total in self.reserved), default=None)
        if self._refused is not None:
            refused = self.entries[self._refused]
            where = f" ({refused.origin})" if refused.origin else ""
            notes = [
                *notes,
                f"the run ran out of memory at a request for {format_size(refused.size)}{where}, "
                "which is counted as live",
            ]
        if self.initial_live_bytes:
            earlier = format_size(self.initial_live_bytes)
            notes = [*notes, f"the history is truncated: {earlier} was live when it began"]
        if peak_reserved_bytes:
            notes = [*notes, f"PyTorch reserved up to {format_size(peak_reserved_bytes)}"]
        end, entries = self._time + 1, self.entries
        columns = Columns(
            [e.size for e in entries],
            [e.lower for e in entries],
            [min(e.upper, end) for e in entries],
        )
        return Trace(
            buffers_of(columns, map(str, range(len(entries)))),
            name=name,
            origins=tuple(entry.origin for entry in entries),
            peak_reserved_bytes=peak_reserved_bytes,
            reserved=tuple(self.reserved) if peak_reserved_bytes else (),
            initial_live_bytes=self.initial_live_bytes,
            notes=tuple(notes),
            refused=self._refused,
            **fields,
        )
