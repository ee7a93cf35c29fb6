"""A table of buffers: id, lower, upper (or an inclusive end), size, and perhaps an offset."""

import csv
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat

from memstow._errors import FormatError
from memstow._sizes import parse_size
from memstow._text import quoted
from memstow.formats._csv_cells import parse_size_cell, parse_whole_number, unescape_formula
from memstow.planning._trace import (
    Buffer,
    Columns,
    Trace,
    are_sound,
    buffers_of,
    check_buffer,
    to_columns,
)

_DELIMITERS = ",;\t| "
_HEADER_ROWS = 100
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_HEADING = re.compile(r"[#\s]*(.*?)[\s_]*(?:[(\[](.*)[)\]])?\s*", re.DOTALL)
_TOTAL = re.compile(r"((grand |sub)?totals?|sum)\b", re.IGNORECASE)
_SYNONYMS = {
    **dict.fromkeys(("buffer", "buffer_id", "name", "tensor"), "id"),
    **dict.fromkeys(("start", "begin"), "lower"),
    **dict.fromkeys(("bytes", "size_bytes", "nbytes"), "size"),
}
_COLUMNS = (
    "id",
    "lower",
    "upper",
    "end",
    "size",
    "alignment",
    "offset",
    "tensors",
    "ops",
    "bucket",
)


@dataclass(frozen=True)
class Table:
    trace: Trace
    cells: dict[str, list[str]]
    """The other columns that were asked for and found, with a cell for each buffer."""
    delimiter: str


@dataclass(frozen=True)
class _Header:
    cells: Sequence[str]
    columns: dict[str, int]
    delimiter: str
    rows_above: int
    size_unit: int


def read_table(text: str, name: str, extra_columns: Collection[str] = ()) -> Table:
    """Reads CSV text as a trace, along with the cells of any `extra_columns` that it has."""
    # The default of 128 KiB is too little for a plan's lists of names.
    earlier_limit = csv.field_size_limit(2**31 - 1)
    try:
        return _read_table(text, name, extra_columns)
    finally:
        csv.field_size_limit(earlier_limit)


def _read_table(text: str, name: str, extra_columns: Collection[str]) -> Table:
    header = _find_header(text)
    if not extra_columns and (plain := _read_plain_rows(text, header)):
        return Table(Trace(plain, name=name), {}, header.delimiter)
    columns = header.columns
    cells: dict[str, list[str]] = {key: [] for key in extra_columns if key in columns}
    buffers: list[Buffer] = []
    names, notes, alignment = set(), [], 1
    rows = csv.reader(_lines(text), delimiter=header.delimiter, skipinitialspace=True)
    try:
        for row in islice(rows, header.rows_above + 1, None):
            if (buffer := _read_row(row, header, len(buffers))) is None:
                continue
            if _TOTAL.fullmatch(buffer.name) and _adds_up(buffer, buffers, header):
                notes.append(f"line {rows.line_num} holds the sums of those above, and is left out")
                continue
            if buffer.name in names:
                raise ValueError(f"the id {quoted(buffer.name)} is used twice")
            names.add(buffer.name)
            buffers.append(buffer)
            for key, column in cells.items():
                column.append(_cell(row, columns[key]))
            if "alignment" in columns and (cell := _cell(row, columns["alignment"]).strip()):
                required = parse_whole_number(cell, "alignment", header.delimiter)
                alignment = parse_size(math.lcm(alignment, required or 1), "alignment")
    except (ValueError, csv.Error) as error:
        raise FormatError(f"line {rows.line_num}: {error}") from None
    del names
    trace = Trace(buffers, name=name, alignment=alignment, notes=tuple(notes))
    return Table(trace, cells, header.delimiter)


def _read_plain_rows(text: str, header: _Header) -> list[Buffer] | None:
    """The fast path for a table that a program wrote, which is read a column at a time.

    Returns None if any row needs the general reader.
    """
    columns, width = header.columns, len(header.cells)
    if header.rows_above or header.size_unit != 1 or "upper" not in columns:
        return None
    if "alignment" in columns or any(mark in text for mark in "\"'# \t\0"):
        return None
    lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    if set(map(str.count, lines, repeat(header.delimiter))) != {width - 1}:
        return None
    cells = header.delimiter.join(lines[1:]).split(header.delimiter)
    try:
        numbers = Columns(
            *(list(map(int, cells[columns[key] :: width])) for key in ("size", "lower", "upper"))
        )
    except ValueError:
        return None
    has_ids = "id" in columns
    ids = cells[columns["id"] :: width] if has_ids else map(str, range(len(numbers.sizes)))
    names = list(map(str.strip, ids))
    is_named = all(names) and len(set(names)) == len(names)
    if not is_named or any(map(_TOTAL.fullmatch, names)) or not are_sound(numbers):
        return None
    return buffers_of(numbers, names)


def _adds_up(total: Buffer, buffers: Sequence[Buffer], header: _Header) -> bool:
    """Whether a row holds the sums of the rows above. A real buffer may be called "sum" too."""
    sums = [sum(column) for column in to_columns(buffers)]
    # Each inclusive end was raised by one when it was read, the total's too.
    sums[2] -= 0 if "upper" in header.columns else len(buffers) - 1
    return len(buffers) > 1 and list(total[:3]) == sums


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in _LINE.finditer(text))


def _cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _find_header(text: str) -> _Header:
    """Finds the header row and the delimiter, by trying each delimiter on the first rows."""
    nearest: list[str] = ["lower", "upper", "size"]
    for delimiter in _DELIMITERS:
        rows = csv.reader(_lines(text[: 2**20]), delimiter=delimiter, skipinitialspace=True)
        try:
            for rows_above, row in enumerate(islice(rows, _HEADER_ROWS)):
                columns, units = _name_columns(row)
                missing = [key for key in ("lower", "size") if key not in columns]
                missing += [] if "upper" in columns or "end" in columns else ["upper"]
                if not missing:
                    return _Header(row, columns, delimiter, rows_above, _size_unit(units["size"]))
                nearest = min(nearest, missing, key=len)
        except csv.Error:
            continue
    if '"format"' in text[:4096] or '"traceEvents"' in text[:4096]:
        raise FormatError("line 1: it looks like JSON, but other text comes before the first brace")
    raise FormatError(
        f"found no header row with id, lower, upper and size (missing: {', '.join(nearest)})"
    )


def _name_columns(row: Sequence[str]) -> tuple[dict[str, int], dict[str, str]]:
    """Where each known column is, and what its heading says in brackets."""
    headings = [_HEADING.fullmatch(cell[:100]) for cell in row]
    words = [re.sub(r"[\s-]+", "_", match[1].lower()) if match else "" for match in headings]
    columns = {_SYNONYMS[word]: i for i, word in enumerate(words) if word in _SYNONYMS}
    columns |= {word: words.index(word) for word in _COLUMNS if word in words}
    if {"lower", "size"} <= columns.keys():
        for word in ("lower", "upper", "end", "size", "offset"):
            if words.count(word) > 1:
                raise FormatError(f"the header has two columns named {word}")
    units = {key: (match[2] or "") for key, i in columns.items() if (match := headings[i])}
    return columns, units


def _size_unit(bracketed: str) -> int:
    try:
        return parse_size(f"1{bracketed.lower().removeprefix('in ')}")
    except ValueError:
        raise FormatError(f"the size column has the unknown unit {quoted(bracketed)}") from None


def _read_row(row: list[str], header: _Header, index: int) -> Buffer | None:
    """Reads one row as a buffer. None if it is empty, a comment, a total or the header again."""
    columns = header.columns
    last = "upper" if "upper" in columns else "end"
    if row and row[0].startswith("# "):
        return None
    try:
        size = int(row[columns["size"]]) * header.size_unit
        lower, upper = int(row[columns["lower"]]), int(row[columns[last]])
    except (ValueError, IndexError):
        if _holds_no_buffer(row, header, last):
            return None
        if len(row) <= max(columns[key] for key in ("size", "lower", last)):
            raise ValueError(
                f"only {len(row)} of {len(header.cells)} cells; is the file cut off?"
            ) from None
        size = parse_size_cell(row[columns["size"]], header.size_unit, header.delimiter)
        lower, upper = (
            parse_whole_number(row[columns[key]], key, header.delimiter) for key in ("lower", last)
        )
    if len(row) > len(header.cells) and "".join(row[len(header.cells) :]).strip():
        raise ValueError(f"{len(row)} cells, but the header has {len(header.cells)}")
    name = unescape_formula(_cell(row, columns["id"]).strip()) if "id" in columns else ""
    buffer = Buffer(size, lower, upper + (last == "end"), name or str(index))
    check_buffer(buffer.size, buffer.lower, buffer.upper)
    return buffer


def _holds_no_buffer(row: list[str], header: _Header, last: str) -> bool:
    filled = [cell.strip() for cell in row if cell.strip("\x1a\ufeff \t\xa0")]
    if not filled or filled[0].startswith("#") or _name_columns(row)[0] == header.columns:
        return True
    has_time = any(_cell(row, header.columns[key]).strip() for key in ("lower", last))
    return not has_time and bool(_TOTAL.match(filled[0]))
