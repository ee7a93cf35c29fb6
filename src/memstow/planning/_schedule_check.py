"""Checks a schedule against its graph. It shares no code with the scheduler."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from memstow._errors import PlanError
from memstow.planning._graph import Graph
from memstow.planning._schedule import Rules, Schedule


@dataclass
class _Write:
    """One copy of a tensor, which is live from step `first` to step `last`."""

    size: int
    first: int
    last: int
    is_callers: bool = False


def check_schedule(graph: Graph, rules: Rules, schedule: Schedule) -> None:
    """Raises PlanError unless each read finds its bytes intact, and the peak is as stated."""
    _check_runs(graph, rules, schedule)
    writes = _follow_writes(graph, rules, schedule)
    changes = [0] * (len(schedule.steps) + 1)
    for write in writes:
        changes[write.first] += write.size
        changes[-1 if write.is_callers else write.last + 1] -= write.size
    if (peak := max(accumulate(changes))) != schedule.peak_bytes:
        raise PlanError(f"the peak is {peak} bytes, and not {schedule.peak_bytes}")


def _check_runs(graph: Graph, rules: Rules, schedule: Schedule) -> None:
    allowed = {op.name: op for op in (*graph.ops, *rules.remat_ops.values())}
    runs: Counter[str] = Counter()
    for op, _ in schedule.steps:
        if allowed.get(op.name) != op:
            raise PlanError(f"{op.name} is not an op of this graph")
        if early := [name for name in op.after if not runs[name]]:
            raise PlanError(f"{op.name} runs before {early[0]}")
        runs[op.name] += 1
    pure = {op.name for op in rules.remat_ops.values()}
    for op in graph.ops:
        if op.name not in pure and runs[op.name] != 1:
            raise PlanError(f"{op.name} must run once, and runs {runs[op.name]} times")
    if schedule.steps[-1].op != graph.ops[-1]:
        raise PlanError(f"{graph.ops[-1].name} must run last")


def _follow_writes(graph: Graph, rules: Rules, schedule: Schedule) -> list[_Write]:
    inputs = set(graph.inputs)
    held: dict[str, _Write] = {}
    writes = []
    for time, (op, overwrites) in enumerate(schedule.steps):
        for name in set(op.inputs) - inputs:
            if name not in held:
                raise PlanError(f"{op.name} reads {name}, which is not there")
            held[name].last = time
            held[name].is_callers |= op.name == rules.turn
        if overwrites is not None:
            if overwrites not in dict(op.inplace):
                raise PlanError(f"{op.name} cannot work in place on {overwrites}")
            if overwrites in inputs or held[overwrites].is_callers:
                raise PlanError(f"{op.name} overwrites {overwrites}, which is the caller's")
            held.pop(overwrites).last = time - 1
        if op.name == rules.turn:
            held = {name: write for name, write in held.items() if name not in rules.forgotten}
        for name in op.outputs:
            held[name] = _Write(graph.tensors[name], time, time)
            writes.append(held[name])
    return writes
