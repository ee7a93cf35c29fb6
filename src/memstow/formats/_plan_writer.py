"""Writes plans as versioned JSON, or as CSV in the columns that MiniMalloc uses."""

import csv
import json
import os
from collections.abc import Iterator
from typing import IO, Any

from memstow._errors import ArgumentError
from memstow._paths import FilePath, atomic_write
from memstow._text import quoted
from memstow.formats._csv_cells import escape_formula
from memstow.planning._graph import Graph
from memstow.planning._plan import BucketPlan, Plan

PLAN_FORMAT = "memstow-plan"
BUCKET_FORMAT = "memstow-bucket-plan"
VERSION = 1


def save_plan(plan: Plan | BucketPlan, path: FilePath) -> None:
    """Write CSV if the path ends in .csv, and JSON otherwise. A failed write changes nothing."""
    if not isinstance(plan, Plan | BucketPlan) or not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a plan and a path; got {quoted(plan)} and {quoted(path)}")
    with atomic_write(path) as file:
        if os.fspath(path).lower().endswith(".csv"):
            _write_csv(plan, file)
        else:
            write_json(plan, file)


def write_json(plan: Plan | BucketPlan, file: IO[str]) -> None:
    if isinstance(plan, Plan):
        document = {"format": PLAN_FORMAT, "version": VERSION, **_fields(plan)}
    else:
        document = {
            "format": BUCKET_FORMAT,
            "version": VERSION,
            "arena_bytes": plan.arena_bytes,
            "lower_bound": plan.lower_bound,
            **({"slot_bytes": plan.slot_bytes} if plan.slot_bytes else {}),
            "plans": {key: _fields(bucket) for key, bucket in _by_label(plan).items()},
        }
    json.dump(document, file, indent=1)
    file.write("\n")


def _by_label(buckets: BucketPlan) -> dict[str, Plan]:
    labelled = {str(key): plan for key, plan in buckets.plans.items()}
    if len(labelled) < len(buckets.plans):
        raise ArgumentError("two buckets have keys that read the same as text")
    return labelled


def _sizes_and_shapes(plan: Plan) -> dict[str, Any]:
    source = plan.source
    if not isinstance(source, Graph):
        return {"sizes": {buffer.name: buffer.size for buffer in source.buffers}}
    known = {"sizes": source.tensors, "shapes": source.shapes, "dtypes": source.dtypes}
    return {
        key: {name: values[name] for name in plan.offsets if name in values}
        for key, values in known.items()
        if values
    }


def _fields(plan: Plan) -> dict[str, Any]:
    return {
        "name": plan.source.name,
        "dims": dict(plan.source.dims) if isinstance(plan.source, Graph) else {},
        "strategy": plan.strategy,
        "alignment": plan.alignment,
        "arena_bytes": plan.arena_bytes,
        "lower_bound": plan.lower_bound,
        "optimal": plan.optimal,
        "peak_live_bytes": plan.peak_live_bytes,
        "unshared_bytes": plan.unshared_bytes,
        "peak_op": plan.peak_op,
        "order": plan.order,
        "offsets": plan.offsets,
        **_sizes_and_shapes(plan),
        **(
            {"slots": plan.slots, "slot_bytes": plan.slot_bytes} if plan.strategy == "slots" else {}
        ),
    }


def _write_csv(plan: Plan | BucketPlan, file: IO[str]) -> None:
    plans = {"": plan} if isinstance(plan, Plan) else _by_label(plan)
    columns = ["id", "lower", "upper", "size", "offset"]
    has_graph = any(isinstance(each.source, Graph) for each in plans.values())
    columns += ["tensors", "ops"] if has_graph else []
    columns += ["bucket"] if isinstance(plan, BucketPlan) else []
    writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\r\n")
    writer.writeheader()
    end = None
    for label, each in plans.items():
        # Buckets follow each other in time, so that the table is a sound placement as it stands.
        buffers = each._placed.buffers
        shift = 0 if end is None else end - min((b.lower for b in buffers), default=0)
        end = max((buffer.upper + shift for buffer in buffers), default=end)
        for row in _rows(each, shift):
            name = f"{label}/{row['id']}" if isinstance(plan, BucketPlan) else row["id"]
            writer.writerow(row | {"id": escape_formula(name), "bucket": escape_formula(label)})


def _rows(plan: Plan, shift: int) -> Iterator[dict[str, Any]]:
    """A row for each buffer. For a graph it lists its tensors, and the ops up to the next row."""
    placed = plan._placed
    kept = [index for index, buffer in enumerate(placed.buffers) if buffer.name in plan.offsets]
    for position, index in enumerate(kept):
        size, lower, upper, name = placed.buffers[index]
        row = {"id": name, "lower": lower + shift, "upper": upper + shift, "size": size}
        row["offset"] = plan.offsets[name]
        if placed.order:
            following = kept[position + 1 : position + 2]
            until = placed.buffers[following[0]].lower if following else None
            row["tensors"] = json.dumps(placed.tensors[index])
            row["ops"] = json.dumps(plan.order[lower if position else 0 : until])
        yield row
