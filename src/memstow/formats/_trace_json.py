"""Reads memstow's own trace file, which `Trace.save` writes."""

from typing import Any

from memstow._errors import FormatError
from memstow._sizes import parse_alignment
from memstow._text import quoted
from memstow.formats._files import require_version
from memstow.formats._recording import whole_number
from memstow.planning._trace import (
    TRACE_VERSION,
    Buffer,
    Columns,
    Trace,
    all_of_type,
    buffers_of,
    column_of,
)


def read_trace(document: dict[str, Any], file_name: str) -> Trace:
    require_version(document, TRACE_VERSION)
    given = {key: value for key, value in document.items() if value is not None}
    fields = {"alignment": 1, "initial_live_bytes": 0, "reserved": [], "notes": [], **given}
    buffers, origins = _read_rows(_list(fields, "buffers"))
    name, notes = fields.get("name"), _list(fields, "notes")
    if not all(isinstance(note, str) for note in notes):
        raise FormatError('"notes" must be a list of texts')
    return Trace(
        buffers,
        name=name if isinstance(name, str) else file_name,
        alignment=parse_alignment(whole_number(fields, "alignment", "the trace")),
        origins=origins,
        peak_reserved_bytes=whole_number(fields, "peak_reserved_bytes", "the trace")
        if "peak_reserved_bytes" in fields
        else None,
        reserved=tuple(map(_read_change, _list(fields, "reserved"))),
        initial_live_bytes=whole_number(fields, "initial_live_bytes", "the trace"),
        notes=tuple(notes),
    )


def _list(fields: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(value := fields.get(key), list):
        raise FormatError(f'"{key}" must be a list')
    return value


def _read_rows(rows: list[Any]) -> tuple[list[Buffer], tuple[str, ...]]:
    # As memstow writes them, they can be taken a column at a time, which is far quicker.
    if all_of_type(list, rows) and set(map(len, rows)) in ({4}, {5}):
        sizes, lowers, uppers, names, *rest = (column_of(rows, i) for i in range(len(rows[0])))
        if all_of_type(int, sizes, lowers, uppers) and all_of_type(str, names, *rest):
            return buffers_of(Columns(sizes, lowers, uppers), names), tuple(*rest)
    pairs = [_read_row(row, index) for index, row in enumerate(rows)]
    has_origins = any(origin is not None for _, origin in pairs)
    return column_of(pairs, 0), tuple(origin or "" for _, origin in pairs) if has_origins else ()


def _read_row(row: object, index: int) -> tuple[Buffer, str | None]:
    match row:
        case [bool(), *_] | [_, bool(), *_] | [_, _, bool(), *_]:
            pass
        case [int(size), int(lower), int(upper)]:
            return Buffer(size, lower, upper), None
        case [int(size), int(lower), int(upper), str(name)]:
            return Buffer(size, lower, upper, name), None
        case [int(size), int(lower), int(upper), str(name), str(origin)]:
            return Buffer(size, lower, upper, name), origin
    raise FormatError(f"buffers[{index}] is not [size, lower, upper, name, origin]: {quoted(row)}")


def _read_change(change: object) -> tuple[int, int]:
    match change:
        case [int(time), int(total)] if abs(time) < 2**63 and 0 <= total < 2**64:
            return time, total
    raise FormatError(f'"reserved" must hold [time, bytes] pairs; got {quoted(change)}')
