"""Builds a graph from the nodes of an exported program, which may view and change their inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from memstow.formats import _aten
from memstow.formats._aten import TensorLayout
from memstow.planning._graph import Graph, Op, Pair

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

    @property
    def aten_name(self) -> str:
        """The op's short name, such as "add". Empty for an op from outside ATen."""
        library, _, rest = self.target.partition(".")
        return rest.partition(".")[0] if library == "aten" else ""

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
        self._ops: list[Op] = []
        # For each storage, the last op that changed it, and those that have read it since.
        self._writer: dict[str, str] = {}
        self._readers: dict[str, list[str]] = {}

    def add(self, node: Node) -> None:
        if node.aten_name in _aten.METADATA_READERS or not (node.inputs or node.outputs):
            return
        changed = self._changed_inputs(node)
        aliases = list(self._aliases(node, changed))
        sources = {result: source for source, result in aliases}
        for name in node.outputs:
            self._owner[name] = self._owner[sources[name]] if name in sources else name
            owner = self._owner[name]
            self._sizes[name] = self._sizes.get(owner, self._layouts[name].extent_bytes())
        self._ops.append(
            Op(
                node.name,
                node.target,
                node.inputs,
                node.outputs,
                alias=aliases,
                inplace=[] if aliases or changed else self._in_place_pairs(node),
                after=self._order_after(node, changed),
            )
        )

    def finish(self, outputs: Sequence[str], name: str, dims: Mapping[str, int]) -> Graph:
        return Graph(
            self._sizes, self._ops, inputs=self._inputs, outputs=outputs, name=name, dims=dims
        )

    def _changed_inputs(self, node: Node) -> Sequence[str]:
        if not node.aten_name:
            return node.inputs  # the archive does not say, so any of them
        if _aten.changes_first_input(node.aten_name):
            return node.first
        if node.aten_name in _aten.NORMS and node.scalars.get("training") is not False:
            return [*node.tensors.get("running_mean", ()), *node.tensors.get("running_var", ())]
        return node.tensors.get("out", ())

    def _aliases(self, node: Node, changed: Sequence[str]) -> Iterator[Pair]:
        kind = node.aten_name
        if kind and changed and kind not in _aten.NORMS:
            yield from zip(changed, node.outputs, strict=False)
        elif kind in _aten.PAIRED_VIEWS:
            yield from zip(node.first, node.outputs, strict=False)
        elif node.first:
            source = node.first[0]
            yield from ((source, name) for name in node.outputs if self._views(node, source, name))

    def _views(self, node: Node, source: str, result: str) -> bool:
        kind, before, after = node.aten_name, self._layouts[source], self._layouts[result]
        if kind in _aten.RESHAPES:
            is_view = before.is_contiguous() or not after.is_contiguous()
            return is_view and before.offset == after.offset
        if kind in _aten.CONVERSIONS:
            return before == after and not node.scalars.get("copy")
        if kind in _aten.DROPOUTS:
            return not node.is_training or node.scalars.get("p") == 0
        return kind in _aten.VIEWS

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
        return [
            (name, result)
            for name in dict.fromkeys(sources)
            if self._layouts[name] == layout and self._sizes[name] == self._sizes[result]
        ]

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
        if node.aten_name in _aten.DROPOUTS:
            return node.is_training
        drops = node.scalars.get("dropout_p") or (node.scalars.get("dropout") and node.is_training)
        return not node.aten_name or _aten.is_random(node.aten_name) or bool(drops)
