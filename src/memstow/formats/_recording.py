"""Turns a stream of allocations and frees into lifetimes. Time counts events, from 1."""

from collections.abc import Mapping

from memstow._errors import FormatError
from memstow._sizes import MAX_BYTES, format_size
from memstow._text import listed, quoted
from memstow.planning._trace import Columns, Trace, buffers_of, column_of


def whole_number(record: Mapping[str, object], key: str, place: str, least: int = 0) -> int:
    value = record.get(key)
    if type(value) is not int or not least <= value < 2**64:
        raise FormatError(f"{place}: {key} cannot be {quoted(value)}")
    return value


def choose_device(event_counts: Mapping[str, int], wanted: str | None) -> tuple[str, list[str]]:
    """The device to read, and a note if that leaves others out."""
    if wanted is not None and wanted in event_counts:
        return wanted, []
    # "cuda" stands for any GPU.
    fitting = [name for name in event_counts if wanted in (None, name.partition(":")[0])]
    if not fitting:
        raise FormatError(f"it has no device {quoted(wanted)}, only {listed(event_counts)}")
    chosen = max(fitting, key=lambda name: (name != "cpu", event_counts[name]))
    others = [name for name in event_counts if name != chosen]
    return chosen, [f"this is {chosen}; the file also has {listed(others)}"] if others else []


class Recording:
    """Collects allocations and frees by address, and makes a Trace of them."""

    def __init__(self) -> None:
        self._time = 0
        self._blocks: list[list[int]] = []  # size, lower, upper
        self._origins: list[str] = []
        self._open: dict[int, list[int]] = {}
        self._seen: set[int] = set()
        self.initial_live_bytes = 0
        self.reserved: list[tuple[int, int]] = []

    def note_reserved(self, total: int) -> None:
        if not self.reserved or self.reserved[-1][1] != total:
            self.reserved.append((self._time, total))

    def allocate(self, address: int, size: int, origin: str = "") -> None:
        self._time += 1
        # An address that comes again was freed, even if the history does not say when.
        if address in self._open:
            self._open[address][2] = self._time
        self._open[address] = self._add(size, self._time, origin)
        self._seen.add(address)

    def free(self, address: int, size: int) -> None:
        self._time += 1
        if address in self._open:
            self._open.pop(address)[2] = self._time
        elif address not in self._seen:
            self.add_earlier(size)[2] = self._time
            self._seen.add(address)

    def has_seen(self, address: int) -> bool:
        return address in self._seen

    def add_earlier(self, size: int, origin: str = "") -> list[int]:
        """Adds a block from before the recording.

        It lives to the end, unless the caller ends it.
        """
        self.initial_live_bytes += size
        return self._add(size, 0, origin or "made before the recording")

    def _add(self, size: int, lower: int, origin: str) -> list[int]:
        self._blocks.append([size, lower, MAX_BYTES])
        self._origins.append(origin)
        return self._blocks[-1]

    def finish(self, name: str, notes: list[str]) -> Trace:
        peak_reserved_bytes = max((total for _, total in self.reserved), default=None)
        if self.initial_live_bytes:
            earlier = format_size(self.initial_live_bytes)
            notes = [*notes, f"the history is truncated: {earlier} was live when it began"]
        if peak_reserved_bytes:
            notes = [*notes, f"PyTorch reserved up to {format_size(peak_reserved_bytes)}"]
        end = self._time + 1
        sizes, lowers, uppers = (column_of(self._blocks, index) for index in range(3))
        names = map(str, range(len(sizes)))
        return Trace(
            buffers_of(Columns(sizes, lowers, [min(upper, end) for upper in uppers]), names),
            name=name,
            origins=tuple(self._origins),
            peak_reserved_bytes=peak_reserved_bytes,
            reserved=tuple(self.reserved) if peak_reserved_bytes else (),
            initial_live_bytes=self.initial_live_bytes,
            notes=tuple(notes),
        )
