"""Buffers whose lifetimes are already known."""

import json
import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import accumulate, repeat
from typing import Any, NamedTuple

from memstow._categories import CATEGORIES
from memstow._errors import ArgumentError
from memstow._paths import atomic_write
from memstow._sizes import MAX_BYTES, parse_alignment, parse_size
from memstow._text import listed, quoted

TRACE_FORMAT, TRACE_VERSION = "memstow-trace", 2


class Buffer(NamedTuple):
    """`size` bytes that are live while `lower <= t < upper`. Time is in any whole units."""

    size: int
    lower: int
    upper: int
    name: str = ""


class Columns(NamedTuple):
    """Buffers as the core takes them."""

    sizes: Sequence[int]
    lowers: Sequence[int]
    uppers: Sequence[int]


def check_buffer(size: int, lower: int, upper: int) -> None:
    """Raises a plain ValueError for an invalid buffer. The caller adds where it came from."""
    if size < 0:
        raise ValueError(f"size {quoted(size)} is negative")
    if size > MAX_BYTES:
        raise ValueError(f"size {quoted(size)} overflows 64 bits")
    if lower >= upper:
        raise ValueError(
            f"lower {quoted(lower)} is not below upper {quoted(upper)} (upper is exclusive)"
        )
    if lower < -MAX_BYTES or upper > MAX_BYTES:
        raise ValueError("the lifetime overflows 64 bits")


def all_of_type(kind: type, *columns: Iterable[object]) -> bool:
    return all(set(map(type, column)) <= {kind} for column in columns)


def are_sound(columns: Columns) -> bool:
    """Whether all buffers pass `check_buffer`.

    It is several times as fast, but names no culprit.
    """
    sizes, lowers, uppers = columns
    return not sizes or (
        all_of_type(int, *columns)
        and min(sizes) >= 0
        and min(lowers) >= -MAX_BYTES
        and max(max(sizes), max(uppers)) <= MAX_BYTES
        and all(map(operator.lt, lowers, uppers))
    )


def buffers_of(columns: Columns, names: Iterable[str]) -> list[Buffer]:
    """Builds Buffers from columns, bypassing the named tuple's slow constructor."""
    return list(map(tuple.__new__, repeat(Buffer), zip(*columns, names, strict=True)))


def column_of(rows: Iterable[Sequence[Any]], index: int) -> list[Any]:
    return list(map(operator.itemgetter(index), rows))


def to_columns(buffers: Iterable[Buffer]) -> Columns:
    """Checks buffers and splits them into columns. Takes (size, lower, upper) tuples too."""
    sizes: list[int] = []
    lowers: list[int] = []
    uppers: list[int] = []
    if not isinstance(buffers, Iterable):
        raise ArgumentError(f"expected a list of memstow.Buffer; got {quoted(buffers)}")
    given = list(buffers)
    if all_of_type(Buffer, given):
        columns = Columns(*(column_of(given, index) for index in range(3)))
        if are_sound(columns):
            return columns
    for buffer in given:
        try:
            size, lower, upper = buffer[0], buffer[1], buffer[2]
            if not (type(size) is type(lower) is type(upper) is int):
                size, lower, upper = parse_size(size), operator.index(lower), operator.index(upper)
            check_buffer(size, lower, upper)
        except (ValueError, TypeError, LookupError) as error:
            raise ArgumentError(f"buffer {len(sizes)}, {quoted(buffer)}: {error}") from None
        sizes.append(size)
        lowers.append(lower)
        uppers.append(upper)
    return Columns(sizes, lowers, uppers)


def peak_of(columns: Columns) -> tuple[int, int]:
    """The most bytes that are live at once, and the first time that they are."""
    changes = dict.fromkeys(columns.lowers, 0) | dict.fromkeys(columns.uppers, 0)
    for size, lower, upper in zip(*columns, strict=True):
        changes[lower] += size
        changes[upper] -= size
    times = sorted(changes)
    loads = list(accumulate(map(changes.__getitem__, times)))
    peak = max(loads, default=0)
    return peak, times[loads.index(peak)] if times else 0


def _check_names(names: Iterable[object]) -> None:
    seen: set[str] = set()
    for name in names:
        if not isinstance(name, str) or name in seen:
            raise ArgumentError(f"the name {quoted(name)} is used twice, or is not text")
        seen.add(name)


@dataclass(frozen=True, repr=False)
class Trace:
    """Buffers from a table or from a recorded run. One with no name is named after its position."""

    buffers: Sequence[Buffer]
    _: KW_ONLY
    name: str = ""
    alignment: int = 1
    """The alignment that the buffers themselves require. A plan never aligns less."""
    origins: Sequence[str] = ()
    """For each buffer, the source line that made it, where that was recorded."""
    peak_reserved_bytes: int | None = None
    """The most that the recorded allocator held, where that was recorded."""
    reserved: Sequence[tuple[int, int]] = ()
    """(time, bytes) whenever what the recorded allocator held changed."""
    initial_live_bytes: int = 0
    """Bytes already live when recording began. Above 0, the history is truncated."""
    notes: Sequence[str] = ()
    """What a reader of the results should know about the source."""
    categories: Sequence[str] = ()
    """For each buffer, where that is known: "weights", "gradients", "optimizer state", "inputs",
    "activations", "temporaries" or "other"."""
    modules: Sequence[str] = ()
    """For each buffer, the path of the module that owns or made it, where that is known."""
    phases: Sequence[tuple[int, str]] = ()
    """(time, phase) whenever "forward", "backward" or "update" began. "" is none of them."""
    refused: int | None = None
    """If the run ran out of memory, the position of the buffer that it was refused."""
    _columns: Columns = field(init=False, compare=False)

    def __post_init__(self) -> None:
        given = tuple(self.buffers)
        columns = to_columns(given)
        is_typed = all_of_type(Buffer, given)
        names = column_of(given, 3) if is_typed else [getattr(b, "name", "") for b in given]
        is_complete = is_typed and all(names) and all_of_type(int, column_of(given, 0))
        if not is_complete:
            names = [name or str(index) for index, name in enumerate(names)]
        if not all_of_type(str, names) or len(set(names)) < len(names):
            _check_names(names)
        buffers = given if is_complete else tuple(buffers_of(columns, names))
        object.__setattr__(self, "buffers", buffers)
        object.__setattr__(self, "_columns", columns)
        self._check_labels()

    def _check_labels(self) -> None:
        count = len(self.buffers)
        for key in ("categories", "modules"):
            labels = getattr(self, key)
            if len(labels) not in (0, count) or not all_of_type(str, labels):
                raise ArgumentError(f"{key} must be empty, or have one text for each buffer")
        if unknown := set(self.categories).difference(CATEGORIES):
            raise ArgumentError(
                f"the categories are {listed(CATEGORIES)}; got {listed(sorted(unknown))}"
            )
        if self.refused is not None and (
            type(self.refused) is not int or not 0 <= self.refused < count
        ):
            raise ArgumentError(f"refused must be a buffer's position; got {quoted(self.refused)}")

    @cached_property
    def peak_live_bytes(self) -> int:
        return peak_of(self._columns)[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `memstow.load` and the commands read."""
        header = {
            "format": TRACE_FORMAT,
            "version": TRACE_VERSION,
            "name": self.name,
            "alignment": parse_alignment(self.alignment),
            "peak_reserved_bytes": self.peak_reserved_bytes,
            "reserved": self.reserved,
            "initial_live_bytes": self.initial_live_bytes,
            "notes": self.notes,
            "phases": self.phases,
            "refused": self.refused,
        }
        labels = [self.origins, self.categories, self.modules]
        while labels and not labels[-1]:
            labels.pop()
        columns = [column or [""] * len(self.buffers) for column in labels]
        rows = (
            json.dumps([*row, *rest]) for row, *rest in zip(self.buffers, *columns, strict=True)
        )
        with atomic_write(path) as file:
            # A line for each buffer, so that the file can be read and compared.
            file.write(json.dumps(header)[:-1] + ', "buffers": [\n' + ",\n".join(rows) + "\n]}\n")

    def __repr__(self) -> str:
        return f"<Trace {self.name!r}: {len(self.buffers):,} buffers>"
