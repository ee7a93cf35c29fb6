"""Keeps a graph's measurements and schedules in the cache folder, for the next process.

Each file holds one shape of one graph. It can only save time: its schedule is checked before use,
and a file that cannot be read or written is passed over.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from memstow._errors import Error
from memstow._paths import atomic_write
from memstow._version import __version__
from memstow.planning._graph import Graph
from memstow.planning._schedule import Rules, Schedule, Scheduler
from memstow.planning._schedule_check import check_schedule
from memstow.torch._compile.ir.program import Program, Value
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.schedule.profiler import Cost, Costs
from memstow.torch._hooks.build import cache_folder
from memstow.tune._hardware import processor

FORMAT, VERSION = "memstow-schedule", 1
_MOST_FILES = 1024


class Stored(NamedTuple):
    costs: Costs
    steps: list[str]
    """The names of the schedule's ops, in order."""

    def schedule(self, scheduler: Scheduler, graph: Graph, rules: Rules) -> Schedule | None:
        """The stored schedule, or None if it is not valid for this graph."""
        try:
            schedule = scheduler.from_names(self.steps)
            check_schedule(graph, rules, schedule)
        except (Error, LookupError, ValueError):
            return None
        return schedule


class PlanCache:
    """The files of one graph under one budget. Unless `is_on`, it has none and writes none."""

    def __init__(self, program: Program, budget: int | str | None, *, is_on: bool) -> None:
        self._program, self._budget, self._is_on = program, budget, is_on

    def load(self, shape: Shape, *, accumulates: bool = False) -> Stored | None:
        if not self._is_on:
            return None
        try:
            path = self._path(shape, accumulates)
            costs, steps = parse(path.read_text(encoding="utf-8"))
            return Stored({self._signatures[name]: cost for name, cost in costs.items()}, steps)
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None

    def save(
        self, shape: Shape, costs: Costs, schedule: Schedule, *, accumulates: bool = False
    ) -> None:
        if not self._is_on:
            return
        names = {signature: name for name, signature in self._signatures.items()}
        document = {
            "format": FORMAT,
            "version": VERSION,
            "costs": [[names[signature], *cost[:4]] for signature, cost in costs.items()],
            "steps": [step.op.name for step in schedule.steps],
        }
        with contextlib.suppress(OSError, Error):
            path = self._path(shape, accumulates)
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(json.dumps(document))
            _remove_oldest(path.parent)

    @functools.cached_property
    def _signatures(self) -> dict[str, Hashable]:
        return {kernel.name: kernel.signature for kernel in self._program.kernels}

    @functools.cached_property
    def _graph_digest(self) -> str:
        """Covers every kernel, its operands and its results, and is the same in every process."""
        # Printing a symbolic size is slow, and a graph has few distinct ones.
        describe = functools.cache(_describe)
        program, digest = self._program, hashlib.sha256()
        for kernel in program.kernels:
            values = (*kernel.call.operands, *kernel.results)
            parts = [(value.slot, describe(value.description)) for value in values]
            digest.update(repr((kernel.name, kernel.kind, parts)).encode())
        ends = (*program.outputs, *program.gradients, *program.checkpointed)
        digest.update(repr(sorted(value.slot for value in ends)).encode())
        return digest.hexdigest()

    def _path(self, shape: Shape, accumulates: bool) -> Path:
        device = self._program.device
        machine = processor(), device.hardware_name(), device.kernel_config()
        software = __version__, str(torch.__version__)
        key = self._graph_digest, shape.key, self._budget, accumulates, machine, software
        return (
            cache_folder() / "schedules" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"
        )


def parse(text: str) -> tuple[dict[str, Cost], list[str]]:
    """The costs by kernel name, and the steps. Raises ValueError for any other text."""
    match json.loads(text):
        case {"format": kind, "version": version, "costs": list(costs), "steps": list(steps)} if (
            kind == FORMAT and version == VERSION and all(isinstance(step, str) for step in steps)
        ):
            return dict(map(_parse_cost, costs)), steps
    raise ValueError(f"it is not a {FORMAT} file of version {VERSION}")


def _parse_cost(row: Any) -> tuple[str, Cost]:
    match row:
        case [str(name), int(scratch), float(seconds), list(sizes), bool(is_as_traced)] if (
            all(type(size) is int and 0 <= size < 2**50 for size in (scratch, *sizes))
            and 0 <= seconds < 2**50
        ):
            return name, Cost(scratch, seconds, tuple(sizes), is_as_traced)
    raise ValueError("a cost lacks a field, or has an impossible one")


def _describe(description: Hashable) -> str:
    if isinstance(description, tuple):
        return repr([*map(_describe, description)])
    return description.name if isinstance(description, Value) else str(description)


def _remove_oldest(folder: Path) -> None:
    files = list(folder.glob("*.json"))
    if len(files) > _MOST_FILES:
        for path in sorted(files, key=lambda each: each.stat().st_mtime)[: -_MOST_FILES // 2]:
            path.unlink(missing_ok=True)
