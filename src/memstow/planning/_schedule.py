"""Chooses the order of a graph's ops, which work in place, and which run again to save memory.

The graph has no aliases and no outputs. Its last op stays last, and reads what must outlive it. A
kernel's scratch is an output that nothing reads.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from memstow import _core
from memstow.planning._graph import Graph, Op

_NONE = -1


@dataclass(frozen=True)
class Rules:
    """What the scheduler may recompute, and what it may not keep from forward to backward."""

    remat_ops: Mapping[str, Op] = field(default_factory=dict)
    """Maps an op's name to the op that can recompute its outputs.

    If that is the op itself, it is pure and may run any number of times. Every other op of the
    graph runs exactly once.
    """
    turn: str | None = None
    """The op between forward and backward. What it reads belongs to the caller from then on."""
    forgotten: Collection[str] = ()
    """The tensors that are dropped at the turn, and must be recomputed to be read after it."""


class Step(NamedTuple):
    """One run of an op, and the tensor that it overwrites if it runs in place."""

    op: Op
    overwrites: str | None


@dataclass(frozen=True)
class Schedule:
    steps: Sequence[Step]
    peak_bytes: int
    live_bytes: Sequence[int] = ()
    """The bytes that are live during each step."""


class Scheduler:
    """Makes schedules for one graph. The search itself is in the core."""

    def __init__(self, graph: Graph, rules: Rules) -> None:
        remat_only_ops = [op for name, op in rules.remat_ops.items() if op.name != name]
        self._ops = [*graph.ops, *remat_only_ops]
        self._listed = range(len(graph.ops))
        self._position = {op.name: index for index, op in enumerate(self._ops)}
        callers = set(graph.inputs)
        self._tensors = [name for name in graph.tensors if name not in callers]
        storage = {name: index for index, name in enumerate(self._tensors)}
        pure = {op.name for op in rules.remat_ops.values()}
        maker = {
            name: self._position[op.name] for op in rules.remat_ops.values() for name in op.outputs
        }
        self._problem = _core.RecomputeProblem(
            [
                (
                    [self._position[name] for name in op.after],
                    [storage[name] for name in dict.fromkeys(op.inputs) if name in storage],
                    [storage[name] for name in op.outputs],
                    [(storage[old], storage[new]) for old, new in op.inplace if old in storage],
                    op.name in pure,
                )
                for op in self._ops
            ],
            [graph.tensors[name] for name in self._tensors],
            [maker.get(name, _NONE) for name in self._tensors],
            _NONE if rules.turn is None else self._position[rules.turn],
            [name in rules.forgotten for name in self._tensors],
        )

    def as_listed(self) -> Schedule:
        """The schedule that keeps the graph's order, and recomputes only the forgotten tensors."""
        return self._follow(self._problem.without_budget(self._listed, False))

    def reordered(self) -> Schedule:
        """The ops of `as_listed`, in the order with the lowest peak that was found."""
        return self._follow(self._problem.without_budget(self._listed, True))

    def within(
        self, budget: int, seconds: Mapping[str, float], *, is_quick: bool = False
    ) -> Schedule:
        """The fastest schedule found that fits, or failing that, the one with the lowest peak.

        Whether a budget is met does not depend on `seconds`, which gives each op's time, nor on
        `is_quick`, which cuts short the search for a fast schedule.
        """
        costs = [seconds.get(op.name, 0.0) for op in self._ops]
        return self._follow(self._problem.within_budget(self._listed, costs, budget, is_quick))

    def improved(self, start: Schedule, seconds: Mapping[str, float]) -> Schedule:
        """A schedule with a lower peak than `start`, if a short search from there finds one."""
        sequence = [self._position[step.op.name] for step in start.steps]
        costs = [seconds.get(op.name, 0.0) for op in self._ops]
        return self._follow(self._problem.improved(sequence, costs, len(self._listed)))

    def like(self, other: Schedule) -> Schedule:
        """Reuses the order of a schedule that was made for the same ops at other sizes."""
        return self.from_names([step.op.name for step in other.steps])

    def from_names(self, names: Sequence[str]) -> Schedule:
        """The schedule that runs the ops of these names, in this order."""
        return self._follow([*map(self._position.__getitem__, names)])

    def _follow(self, sequence: Sequence[int]) -> Schedule:
        ops, overwritten, live_bytes = self._problem.follow(sequence)
        steps = [
            Step(self._ops[op], None if storage == _NONE else self._tensors[storage])
            for op, storage in zip(ops, overwritten, strict=True)
        ]
        return Schedule(steps, max(live_bytes, default=0), live_bytes)
