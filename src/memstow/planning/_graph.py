"""A dataflow graph: tensors with sizes, and the ops that read and write them."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Self

from memstow._errors import ArgumentError, GraphError
from memstow._sizes import parse_size
from memstow._text import listed, quoted

Pair = tuple[str, str]
Part = tuple[str, str, int]

MOST_TOTAL_BYTES = 2**62


def _names(values: object, what: str) -> tuple[str, ...]:
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        names = tuple(values)
        if all(isinstance(name, str) for name in names):
            return names
    raise GraphError(f"{what} must be a list of names; got {quoted(values)}")


@dataclass(frozen=True)
class Op:
    """One operation of a graph. Its inputs and outputs are live together while it runs."""

    name: str
    op: str = ""
    """The kind, such as "Conv". Planning ignores it."""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    _: KW_ONLY
    inplace: Sequence[Pair] = ()
    """(input, output): the output may take the input's bytes if this op is their last reader."""
    alias: Sequence[Pair] = ()
    """(input, output): the output is the same bytes as the input."""
    after: Sequence[str] = ()
    """Ops that must run earlier."""
    lies_within: Sequence[Part] = ()
    """(part, whole, offset): the op only copies the part to or from these bytes of the whole.

    One is an input and the other an output. `plan(nest=True)` may put the part there to begin with.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.op, str):
            raise GraphError(f"an op's name and kind must be text; got {quoted(self.name)}")
        try:
            for key in ("inputs", "outputs", "after"):
                object.__setattr__(self, key, _names(getattr(self, key), key))
            for key in ("inplace", "alias"):
                object.__setattr__(self, key, self._pairs(getattr(self, key), key))
            object.__setattr__(self, "lies_within", self._parts(self.lies_within))
        except GraphError as error:
            raise GraphError(f"op {quoted(self.name)}: {error}") from None

    def _pairs(self, values: object, what: str) -> tuple[tuple[str, ...], ...]:
        if not isinstance(values, list | tuple):
            raise GraphError(f"{what} must be a list of [input, output] pairs")
        pairs = tuple(_names(pair, f"each {what} pair") for pair in values)
        inputs, outputs = set(self.inputs), set(self.outputs)
        for pair in pairs:
            if len(pair) != 2 or pair[0] not in inputs or pair[1] not in outputs:
                raise GraphError(f"{what} pair {quoted(pair)} is not its own [input, output]")
        return pairs

    def _parts(self, values: object) -> tuple[Part, ...]:
        parts = []
        for value in values if isinstance(values, list | tuple) else [values]:
            match value:
                case [str(part), str(whole), int(offset)] if offset >= 0 and (
                    (part in self.inputs and whole in self.outputs)
                    or (whole in self.inputs and part in self.outputs)
                ):
                    parts.append((part, whole, offset))
                case _:
                    raise GraphError(f"{quoted(value)} is not its own [part, whole, offset]")
        return tuple(parts)


@dataclass(frozen=True, repr=False)
class Graph:
    """A dataflow graph: tensors with sizes, and the ops that read and write them.

    It is checked when it is made. Ops keep their order, unless one is listed before what it needs.
    """

    tensors: Mapping[str, int]
    """Each tensor's size in bytes, by name."""
    ops: Sequence[Op]
    _: KW_ONLY
    inputs: Sequence[str] = ()
    """The tensors that come in the caller's memory. They are never planned or overwritten."""
    external: Sequence[str] = ()
    """The tensors that ops write into the caller's memory."""
    outputs: Sequence[str] = ()
    """The tensors that stay live to the end."""
    name: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)
    """The values that symbolic dimensions were given."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Each tensor's shape, if the file has it. Planning needs only the sizes."""
    dtypes: Mapping[str, str] = field(default_factory=dict)
    """Each tensor's type by NumPy's name, if the graph is from ONNX."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tensors", _checked_sizes(self.tensors))
        for key in ("inputs", "external", "outputs"):
            object.__setattr__(self, key, _names(getattr(self, key), key))
        object.__setattr__(self, "ops", tuple(self.ops))
        self._check_ops()
        self._check_tensor_uses()
        object.__setattr__(self, "ops", _in_runnable_order(self.ops))

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.ops):,} ops, {len(self.tensors):,} tensors>"

    def without_inplace(self, *kinds: str) -> Self:
        """A copy in which ops of these kinds, or with none given all ops, never work in place."""
        ops = [replace(op, inplace=()) if not kinds or op.op in kinds else op for op in self.ops]
        return replace(self, ops=ops)

    def _check_ops(self) -> None:
        names: set[str] = set()
        for op in self.ops:
            if not isinstance(op, Op):
                raise GraphError(f"ops must be memstow.Op objects; got {quoted(op)}")
            if op.name in names:
                raise GraphError(f"two ops are named {quoted(op.name)}")
            names.add(op.name)
        for op in self.ops:
            if fault := self._fault_in(op, names):
                raise GraphError(f"op {quoted(op.name)}: {fault}")

    def _fault_in(self, op: Op, op_names: set[str]) -> str | None:
        if unknown := [name for name in (*op.inputs, *op.outputs) if name not in self.tensors]:
            return f"unknown tensor {listed(unknown)}"
        if unknown := [name for name in op.after if name not in op_names]:
            return f"unknown op {listed(unknown)} in after"
        for source, result in (*op.inplace, *op.alias):
            if self.tensors[source] != self.tensors[result]:
                return (
                    f"{quoted(source)} ({self.tensors[source]} bytes) and {quoted(result)} "
                    f"({self.tensors[result]} bytes) are paired, but differ in size"
                )
        ends: dict[str, int] = {}
        for part, whole, offset in sorted(op.lies_within, key=lambda entry: entry[2]):
            end = offset + self.tensors[part]
            if offset < ends.get(whole, 0) or end > self.tensors[whole]:
                return f"{quoted(part)} overlaps another part of {quoted(whole)}, or passes its end"
            ends[whole] = end
        if len(set(op.alias)) > len({result for _, result in op.alias}):
            return "an output is an alias of two inputs"
        return None

    def _check_tensor_uses(self) -> None:
        for key in ("inputs", "external", "outputs"):
            if unknown := [name for name in getattr(self, key) if name not in self.tensors]:
                raise GraphError(f"{key}: unknown tensor {listed(unknown)}")
        sources = dict.fromkeys(self.inputs, "is one of the graph's inputs")
        for op in self.ops:
            for name in op.outputs:
                if name in sources:
                    raise GraphError(
                        f"op {quoted(op.name)} writes {quoted(name)}, which {sources[name]}"
                    )
                sources[name] = f"op {quoted(op.name)} writes too"
        available = {*sources, *self.external}
        uses = [(f"op {quoted(op.name)}", op.inputs) for op in self.ops]
        for place, names in [*uses, ("outputs", self.outputs)]:
            if missing := [name for name in names if name not in available]:
                raise GraphError(f"{place}: {listed(missing)} is not an input, and no op writes it")


def _checked_sizes(tensors: object) -> dict[str, int]:
    if not isinstance(tensors, Mapping):
        raise GraphError(f"tensors must map names to bytes; got {quoted(tensors)}")
    sizes = {}
    for name, size in tensors.items():
        try:
            if isinstance(size, float) and not size.is_integer():
                raise ArgumentError(f"size {size} is not a whole number")
            sizes[name] = parse_size(size)
        except ArgumentError as error:
            raise GraphError(f"tensor {quoted(name)}: {error}") from None
    if sum(sizes.values()) >= MOST_TOTAL_BYTES:
        raise GraphError("the tensors' sizes overflow: together they reach 2**62 bytes")
    return sizes


def predecessors(ops: Sequence[Op]) -> list[list[int]]:
    """For each op, the positions of those that must run before it, in the order of its inputs."""
    writer = {name: index for index, op in enumerate(ops) for name in op.outputs}
    position = {op.name: index for index, op in enumerate(ops)}
    return [
        list(
            dict.fromkeys(
                [writer[name] for name in op.inputs if name in writer]
                + [position[name] for name in op.after]
            )
        )
        for op in ops
    ]


def _in_runnable_order(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Sorts ops topologically, as near to their listed order as it can. Raises on a cycle."""
    needs = predecessors(ops)
    waiting = [len(earlier) for earlier in needs]
    followers: list[list[int]] = [[] for _ in ops]
    for index, earlier in enumerate(needs):
        for other in earlier:
            followers[other].append(index)
    ready = [index for index, count in enumerate(waiting) if count == 0]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(ops[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if waiting[follower] == 0:
                heapq.heappush(ready, follower)
    if len(order) == len(ops):
        return tuple(order)

    # Every op that is left waits for another, so following them must come full circle.
    path: dict[int, None] = {}
    index = next(index for index, count in enumerate(waiting) if count)
    while index not in path:
        path[index] = None
        index = next(other for other in needs[index] if waiting[other])
    cycle = [ops[step].name for step in list(path)[list(path).index(index) :]]
    raise GraphError(f"ops form a cycle, each needing the next: {listed(cycle)}")
