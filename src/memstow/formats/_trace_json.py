"""Reads memstow's own trace file, which `Trace.save` writes."""

from typing import Any

from memstow._categories import OTHER, PHASES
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
    fields = {
        "alignment": 1,
        "initial_live_bytes": 0,
        "reserved": [],
        "notes": [],
        "phases": [],
        **given,
    }
    buffers, (origins, categories, modules) = _read_rows(_list(fields, "buffers"))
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
        categories=tuple(each or OTHER for each in categories) if any(categories) else (),
        modules=modules,
        phases=tuple(map(_read_phase, _list(fields, "phases"))),
        refused=fields.get("refused"),
    )


def _list(fields: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(value := fields.get(key), list):
        raise FormatError(f'"{key}" must be a list')
    return value


def _read_rows(rows: list[Any]) -> tuple[list[Buffer], list[tuple[str, ...]]]:
    """The buffers, and their origins, categories and modules. A column that no row has is empty."""
    # As memstow writes them, they can be taken a column at a time, which is far quicker.
    if not (all_of_type(list, rows) and len(set(map(len, rows))) == 1 and 4 <= len(rows[0]) <= 7):
        width = max((len(row) for row in rows if isinstance(row, list)), default=0)
        rows = [_padded(row, index, max(width, 4)) for index, row in enumerate(rows)]
    columns = [column_of(rows, index) for index in range(len(rows[0]) if rows else 4)]
    if not (all_of_type(int, *columns[:3]) and all_of_type(str, *columns[3:])):
        for index, row in enumerate(rows):
            _padded(row, index, 0)
    labels = [tuple(column) for column in columns[4:]]
    return buffers_of(Columns(*columns[:3]), columns[3]), labels + [()] * (3 - len(labels))


def _padded(row: object, index: int, width: int) -> list[Any]:
    cells = row if isinstance(row, list) else []
    if 3 <= len(cells) <= 7 and all_of_type(int, cells[:3]) and all_of_type(str, cells[3:]):
        return cells + [""] * (width - len(cells))
    raise FormatError(
        f"buffers[{index}] is not [size, lower, upper, name, origin, category, module]: "
        + quoted(row)
    )


def _read_phase(change: object) -> tuple[int, str]:
    match change:
        case [int(time), str(phase)] if abs(time) < 2**63 and phase in PHASES:
            return time, phase
    raise FormatError(f'"phases" must hold [time, phase] pairs; got {quoted(change)}')


def _read_change(change: object) -> tuple[int, int]:
    match change:
        case [int(time), int(total)] if abs(time) < 2**63 and 0 <= total < 2**64:
            return time, total
    raise FormatError(f'"reserved" must hold [time, bytes] pairs; got {quoted(change)}')
