"""Reads what a stored plan tells a runtime, and checks it against its graph or trace."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from memstow._errors import ArgumentError, FormatError
from memstow._paths import FilePath, naming_file
from memstow._text import listed, quoted
from memstow.formats import _files
from memstow.formats._buffer_csv import Table, read_table
from memstow.formats._csv_cells import parse_whole_number, unescape_formula
from memstow.formats._load import name_of
from memstow.formats._plan_writer import BUCKET_FORMAT, PLAN_FORMAT, VERSION
from memstow.planning._graph import Graph
from memstow.planning._plan import Plan
from memstow.planning._trace import Trace
from memstow.planning._validator import Layout, validate


@dataclass(frozen=True)
class StoredPlan:
    layout: Layout
    name: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)


def check(source: Graph | Trace, plan: Plan | FilePath, *, bucket: object = None) -> None:
    """Raise PlanError, naming the tensors or ops at fault, unless the plan is safe to run.

    Args:
        source: The graph or trace.
        plan: A Plan, or the path of one that was saved as JSON or CSV.
        bucket: Which plan to take from a file of several.
    """
    if not isinstance(source, Graph | Trace) or not isinstance(plan, Plan | str | os.PathLike):
        raise ArgumentError(f"expected a graph and a plan; got {quoted(source)}, {quoted(plan)}")
    if isinstance(plan, Plan):
        validate(source, plan._layout)
        return
    dims = source.dims if isinstance(source, Graph) else {}
    for stored in select_plans(plan, bucket, source.name, dims):
        validate(source, stored.layout)


def select_plans(
    path: FilePath, bucket: object, source: str, dims: Mapping[str, int]
) -> list[StoredPlan]:
    """The file's only plan, or the named bucket, or else the buckets made from this source."""
    with naming_file(path):
        text = _files.read_text(path)
        if _files.is_json(text):
            plans = _read_json(_files.parse_json(text))
        else:
            plans = _read_csv(read_table(text, "", ("offset", "tensors", "ops", "bucket")))
        if bucket is not None:
            chosen = [plans[str(bucket)]] if str(bucket) in plans else []
        elif len(plans) == 1:
            chosen = list(plans.values())
        else:
            chosen = _made_from(plans, source, dims)
        if not chosen:
            raise FormatError(f"choose one of its buckets (--bucket): {listed(plans)}")
        return chosen


def _made_from(
    plans: Mapping[str, StoredPlan], source: str, dims: Mapping[str, int]
) -> list[StoredPlan]:
    """The plans that were made from `source`, a path or a name. Empty if that is ambiguous."""
    if source in plans:
        return [plans[source]]
    one_source = len({stored.name for stored in plans.values()}) == 1
    fitting = [
        stored
        for key, stored in plans.items()
        if (name_of(source) in (stored.name, name_of(key)) or (one_source and stored.dims))
        and all(stored.dims.get(dim, value) == value for dim, value in dims.items())
    ]
    distinct = {frozenset(stored.dims.items()) for stored in fitting}
    return fitting if len(distinct) == len(fitting) else []


def read_solved_table(path: FilePath) -> tuple[Trace, Layout]:
    """Reads a CSV file with offsets, which holds both a trace and its plan."""
    with naming_file(path):
        text = _files.read_text(path)
        if _files.is_json(text):
            raise FormatError("only CSV can be checked alone; try `memstow check GRAPH PLAN`")
        table = read_table(text, name_of(path), ["offset"])
        names = (buffer.name for buffer in table.trace.buffers)
        return table.trace, Layout(dict(zip(names, _offsets(table), strict=True)))


def _read_json(document: Any) -> dict[str, StoredPlan]:
    kind = document.get("format") if isinstance(document, dict) else None
    if kind not in (PLAN_FORMAT, BUCKET_FORMAT):
        raise FormatError(f'it is not a plan: that has "format": "{PLAN_FORMAT}"')
    _files.require_version(document, VERSION)
    if kind == PLAN_FORMAT:
        return {"": _read_fields(document)}
    shared = {key: document[key] for key in ("arena_bytes", "slot_bytes") if key in document}
    plans = _field(document, "plans", dict, dict)
    return {key: _read_fields(fields | shared) for key, fields in plans.items()}


def _read_fields(document: dict[str, Any]) -> StoredPlan:
    defaults = {"name": "", "dims": {}, "alignment": 1, "order": [], "slots": {}, "slot_bytes": []}
    document = defaults | document
    alignment = _field(document, "alignment", int)
    if alignment < 1:
        raise FormatError('"alignment" must be at least 1')
    layout = Layout(
        _field(document, "offsets", dict, int),
        _field(document, "order", list, str) or None,
        _field(document, "arena_bytes", int),
        alignment,
        _field(document, "slots", dict, int),
        _field(document, "slot_bytes", list, int),
    )
    return StoredPlan(layout, _field(document, "name", str), _field(document, "dims", dict, int))


def _field(document: dict[str, Any], key: str, kind: type, item_kind: type | None = None) -> Any:
    value: Any = document.get(key)
    if kind is not type(document.get(key)):
        raise FormatError(f'"{key}" cannot be {quoted(value)}')
    if item_kind is not None:
        for item in value.values() if kind is dict else value:
            if type(item) is not item_kind:
                raise FormatError(f'"{key}" cannot hold {quoted(item)}')
    return value


def _offsets(table: Table) -> list[int]:
    if "offset" not in table.cells:
        raise FormatError("it has no offset column; `memstow plan FILE -o solved.csv` adds one")
    offsets = []
    for buffer, cell in zip(table.trace.buffers, table.cells["offset"], strict=True):
        try:
            plain = cell.isascii() and cell.isdecimal()
            offsets.append(
                int(cell) if plain else parse_whole_number(cell, "offset", table.delimiter)
            )
        except ValueError as error:
            raise FormatError(f"buffer {quoted(buffer.name)}: {error}") from None
    return offsets


def _read_csv(table: Table) -> dict[str, StoredPlan]:
    buffers, offsets = table.trace.buffers, _offsets(table)
    buckets: dict[str, tuple[dict[str, int], list[str]]] = {}
    for index in sorted(range(len(buffers)), key=lambda i: buffers[i].lower):
        row = {key: column[index] for key, column in table.cells.items()}
        label = unescape_formula(row.get("bucket", ""))
        placed, order = buckets.setdefault(label, ({}, []))
        name = buffers[index].name.removeprefix(f"{label}/" if label else "")
        placed.update(dict.fromkeys(_listed_names(row, "tensors") or [name], offsets[index]))
        order += _listed_names(row, "ops")
    return {
        label: StoredPlan(Layout(placed, order or None))
        for label, (placed, order) in (buckets or {"": ({}, [])}).items()
    }


def _listed_names(row: Mapping[str, str], key: str) -> list[str]:
    names: list[str] = _field({key: _files.parse_json(row.get(key) or "[]")}, key, list, str)
    return names
