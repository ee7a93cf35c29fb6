"""Builds a graph from the nodes of an exported program, which may view and change their inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from memstow.formats import _aten
from memstow.formats._aten import TensorLayout
from memstow.formats._fences import FencedOps
from memstow.planning._graph import Graph, Op, Pair, Part

# These name state outside any tensor. Ops that use it are ordered as if it were a storage.
_GENERATOR, _NUMBERS = "<generator>", "<numbers>"


@dataclass(frozen=True)
class Node:
    """One op of an exported program."""

    name: str
    target: str
    """The op's full name, such as "aten.add.Tensor"."""
    tensors: Mapping[str, Sequence[str]]
    """Tensor arguments by name, in order."""
    scalars: Mapping[str, object]
    outputs: Sequence[str]
    takes_numbers: bool
    """Whether it has arguments that are worked out at run time."""
    gives_numbers: bool
    """Whether it reads a number out of a tensor, as `item` does."""
    is_fence: bool = False
    """Whether it begins or ends a branch. It changes no input."""
    passes_on: Sequence[Pair] = ()

    @property
    def aten_name(self) -> str:
        """The op's short name, such as "add". Empty for an op from outside ATen."""
        library, _, rest = self.target.partition(".")
        return rest.partition(".")[0] if library == "aten" else ""

    @property
    def effects(self) -> _aten.Effects:
        return _aten.effects_of(self.target.removeprefix("aten."))

    @property
    def inputs(self) -> list[str]:
        return [name for names in self.tensors.values() for name in names]

    @property
    def first(self) -> Sequence[str]:
        return next(iter(self.tensors.values()), ())

    @property
    def is_training(self) -> bool:
        return any(self.scalars.get(key) for key in ("train", "training", "use_input_stats"))


class GraphBuilder:
    """Builds a Graph node by node. A view gets the size and the offset of its whole storage."""

    def __init__(self, layouts: Mapping[str, TensorLayout], inputs: Sequence[str]) -> None:
        self._layouts, self._inputs = layouts, inputs
        self._sizes = {name: layouts[name].extent_bytes() for name in inputs}
        self._owner = {name: name for name in inputs}
        self._fenced = FencedOps()
        # For each storage, the last op that changed it, and those that have read it since.
        self._writer: dict[str, str] = {}
        self._readers: dict[str, list[str]] = {}

    def add(self, node: Node) -> None:
        if node.aten_name in _aten.METADATA_READERS or not (
            node.inputs or node.outputs or node.is_fence
        ):
            return
        changed = self._changed_inputs(node)
        aliases = list(self._aliases(node, changed))
        sources = {result: source for source, result in aliases}
        for name in node.outputs:
            self._owner[name] = self._owner[sources[name]] if name in sources else name
            # An op such as resize_ can make a storage grow.
            owner, extent = self._owner[name], self._layouts[name].extent_bytes()
            self._sizes[owner] = max(self._sizes.get(owner, 0), extent)
        op = Op(
            node.name,
            node.target,
            node.inputs,
            node.outputs,
            alias=aliases,
            inplace=[] if aliases or changed else self._in_place_pairs(node),
            after=self._order_after(node, changed),
            lies_within=[] if aliases else list(self._parts(node)),
        )
        (self._fenced.add_fence if node.is_fence else self._fenced.add)(op)

    def finish(self, outputs: Sequence[str], name: str, dims: Mapping[str, int]) -> Graph:
        sizes = {tensor: self._sizes[owner] for tensor, owner in self._owner.items()}

        def is_plain(tensor: str) -> bool:
            """Whether it fills its storage, and no op changes that."""
            fills = sizes[tensor] == self._layouts[tensor].extent_bytes()
            return fills and self._owner[tensor] not in self._writer

        ops = [
            replace(
                op,
                inplace=[pair for pair in op.inplace if sizes[pair[0]] == sizes[pair[1]]],
                lies_within=[part for part in op.lies_within if all(map(is_plain, part[:2]))],
            )
            if op.inplace or op.lies_within
            else op
            for op in self._fenced.ops
        ]
        shapes = {tensor: self._layouts[tensor].sizes for tensor in sizes}
        return Graph(
            sizes, ops, inputs=self._inputs, outputs=outputs, name=name, dims=dims, shapes=shapes
        )

    def _changed_inputs(self, node: Node) -> Sequence[str]:
        if not node.aten_name:
            # The archive does not say, so it may be any of them.
            return () if node.is_fence else node.inputs
        written = node.effects.writes
        if node.aten_name in _aten.NORMS and node.scalars.get("training") is not False:
            written = [*written, "running_mean", "running_var"]
        return [name for key in dict.fromkeys(written) for name in node.tensors.get(key, ())]

    def _aliases(self, node: Node, changed: Sequence[str]) -> Iterator[Pair]:
        kind, effects = node.aten_name, node.effects
        yield from node.passes_on
        if kind and changed and any(effects.aliases):
            for key, name in zip(effects.aliases, node.outputs, strict=False):
                yield from ((source, name) for source in node.tensors.get(key, ())[:1])
        elif kind in _aten.PAIRED_VIEWS:
            yield from zip(node.first, node.outputs, strict=False)
        elif kind and node.first:
            source = node.first[0]
            yield from ((source, name) for name in node.outputs if self._views(node, source, name))

    def _parts(self, node: Node) -> Iterator[Part]:
        """The inputs of a concatenation that are each one stretch of its result."""
        dim = node.scalars.get("dim", 0)
        if node.aten_name not in _aten.CONCATENATIONS or type(dim) is not int or not node.outputs:
            return
        whole, offset = self._layouts[node.outputs[0]], 0
        layouts = [self._layouts[name] for name in node.first]
        is_alike = all(each[:2] == whole[:2] for each in layouts)
        if not (is_alike and whole.is_contiguous() and math.prod(whole.sizes[:dim]) == 1):
            return
        for name, layout in zip(node.first, layouts, strict=True):
            if layout.is_contiguous() and layout.offset == 0:
                yield name, node.outputs[0], offset
            offset += math.prod(layout.sizes) * _aten.ELEMENT_BYTES[layout.dtype]

    def _views(self, node: Node, source: str, result: str) -> bool:
        kind, before, after = node.aten_name, self._layouts[source], self._layouts[result]
        if kind in _aten.RESHAPES:
            is_view = before.is_contiguous() or not after.is_contiguous()
            return is_view and before.offset == after.offset
        if kind in _aten.CONVERSIONS:
            return before == after and not node.scalars.get("copy")
        if kind in _aten.DROPOUTS:
            return not node.is_training or node.scalars.get("p") == 0
        if kind in _aten.REARRANGEMENTS:
            return len(node.inputs) == 1 and not _sums(node, before, after)
        return kind in _aten.UNDECLARED_VIEWS or any(node.effects.aliases)

    def _in_place_pairs(self, node: Node) -> list[Pair]:
        if not node.outputs:
            return []
        result = node.outputs[0]
        layout = self._layouts[result]
        if node.aten_name in _aten.POINTWISE and layout.is_dense():
            sources = node.inputs
        elif node.aten_name in _aten.NORMALISING and layout.is_contiguous():
            sources = list(node.first)
        else:
            return []
        return [(name, result) for name in dict.fromkeys(sources) if self._layouts[name] == layout]

    def _order_after(self, node: Node, changed: Sequence[str]) -> list[str]:
        """The ops that must precede this node, so that reads and writes of a storage keep order."""
        written = [self._owner[name] for name in changed]
        written += [_GENERATOR] * self._draws(node) + [_NUMBERS] * node.gives_numbers
        read = [self._owner[name] for name in node.inputs] + [_NUMBERS] * node.takes_numbers
        earlier = [self._writer[owner] for owner in (*read, *written) if owner in self._writer]
        for owner in written:
            earlier += self._readers.pop(owner, [])
        for owner in read:
            self._readers.setdefault(owner, []).append(node.name)
        self._writer.update(dict.fromkeys(written, node.name))
        return list(dict.fromkeys(earlier))

    @staticmethod
    def _draws(node: Node) -> bool:
        """Whether the node may draw random numbers."""
        if node.aten_name in _aten.DROPOUTS or node.is_fence:
            return node.is_training
        drops = node.scalars.get("dropout_p") or (node.scalars.get("dropout") and node.is_training)
        return not node.aten_name or _aten.is_random(node.aten_name) or bool(drops)


def _sums(node: Node, before: TensorLayout, after: TensorLayout) -> bool:
    """Whether an einsum or its like sums along an axis, and so makes a new tensor."""
    equation = node.scalars.get("equation")
    if not isinstance(equation, str):
        return before.sizes != after.sizes
    given, arrow, kept = equation.replace(" ", "").partition("->")
    letters = given.replace(".", "")
    return not set(given) <= set(kept) if arrow else len(set(letters)) < len(letters)
