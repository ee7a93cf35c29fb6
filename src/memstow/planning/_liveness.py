"""From a graph and an order to buffers: aliases, in-place choices and lifetimes.

A *storage* is a planned tensor together with its aliases. A *buffer* is a chain of storages, each
written in place over the one before.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from memstow import _core
from memstow._errors import ArgumentError
from memstow._sizes import round_up
from memstow.planning._graph import MOST_TOTAL_BYTES, Graph, Op, predecessors
from memstow.planning._trace import Buffer


@dataclass(frozen=True)
class Lifetimes:
    """The buffers that one order of ops needs.

    Time counts steps of the order. A buffer is named after its first tensor.
    """

    order: Sequence[Op]
    buffers: Sequence[Buffer]
    tensors: Sequence[Sequence[str]]
    """For each buffer, the tensors that live in it."""
    shifts: Mapping[str, int] = field(default_factory=dict)
    """For each tensor that is nested in another, the bytes from the start of their buffer."""


class Storages:
    """A graph's storages, from which it finds a good order and the buffers for any order."""

    def __init__(self, graph: Graph, alignment: int) -> None:
        self.graph = graph
        self.of_tensor: dict[str, int] = {}
        """Each planned tensor's storage. The caller's tensors and their aliases have none."""
        self.sizes: list[int] = []
        self._writes: list[list[int]] = []
        external = set(graph.external)
        for op in graph.ops:
            aliased = {result: source for source, result in op.alias}
            self._writes.append([])
            for name in op.outputs:
                if name in external:
                    continue
                if name not in aliased:
                    self.of_tensor[name] = len(self.sizes)
                    self._writes[-1].append(len(self.sizes))
                    self.sizes.append(graph.tensors[name])
                elif aliased[name] in self.of_tensor:
                    self.of_tensor[name] = self.of_tensor[aliased[name]]
        self._kept = self._storages(graph.outputs)
        self._reads = [self._storages(op.inputs) for op in graph.ops]
        candidates = map(self._in_place_candidates, graph.ops)
        padded_sizes = [round_up(size, alignment) for size in self.sizes]
        if sum(padded_sizes) >= MOST_TOTAL_BYTES:
            raise ArgumentError(f"aligned to {alignment}, the sizes overflow")
        self._dataflow = _core.Dataflow(
            list(zip(predecessors(graph.ops), self._reads, self._writes, candidates, strict=True)),
            padded_sizes,
            self._kept,
        )

    def reorder(self, seconds: float) -> list[int]:
        """Searches for the order with the lowest peak, and returns it as indices of ops."""
        return self._dataflow.reorder(seconds)

    def lifetimes(self, order: Sequence[int]) -> Lifetimes:
        """The buffers for this order, with the in-place choices that give it the lowest peak."""
        overwritten = {result: source for source, result in self._dataflow.choose_in_place(order)}
        buffer_of = [0] * len(self.sizes)
        spans: list[list[int]] = []
        for step, position in enumerate(order):
            for storage in self._reads[position]:
                spans[buffer_of[storage]][2] = step + 1
            for storage in self._writes[position]:
                if storage in overwritten:
                    buffer_of[storage] = buffer_of[overwritten[storage]]
                else:
                    buffer_of[storage] = len(spans)
                    spans.append([self.sizes[storage], step, step + 1])
        for storage in self._kept:
            spans[buffer_of[storage]][2] = len(order)

        ops = [self.graph.ops[position] for position in order]
        tensors: list[list[str]] = [[] for _ in spans]
        for op in ops:
            for name in op.outputs:
                if name in self.of_tensor:
                    tensors[buffer_of[self.of_tensor[name]]].append(name)
        buffers = [
            Buffer(size, lower, upper, names[0])
            for (size, lower, upper), names in zip(spans, tensors, strict=True)
        ]
        return Lifetimes(ops, buffers, tensors)

    def _storages(self, names: Iterable[str]) -> list[int]:
        return list(dict.fromkeys(self.of_tensor[name] for name in names if name in self.of_tensor))

    def _in_place_candidates(self, op: Op) -> list[tuple[int, int]]:
        if not op.inplace:
            return []
        views: dict[int | None, set[str]] = {}
        for name in op.inputs:
            views.setdefault(self.of_tensor.get(name), set()).add(name)
        passed_on = self._storages(source for source, _ in op.alias)
        aliases = {result for _, result in op.alias}
        allowed = set(op.inplace)
        return [
            (self.of_tensor[source], self.of_tensor[result])
            for source, result in op.inplace
            if source in self.of_tensor
            and result in self.of_tensor
            and result not in aliases
            and self.of_tensor[source] not in passed_on
            # Through another view, such as a transpose, the op might read what it has just written.
            and all((view, result) in allowed for view in views[self.of_tensor[source]])
        ]
