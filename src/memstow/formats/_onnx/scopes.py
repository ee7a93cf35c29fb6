"""Gives the nodes and tensors of branches and bodies names that are unique in the whole model."""

from collections import Counter
from collections.abc import Iterator, Mapping

import onnx

from memstow._errors import FormatError

_MOST_DEPTH = 16


def bodies_of(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {entry.name: entry.g for entry in node.attribute if entry.HasField("g")}


def constants_of(graph: onnx.GraphProto) -> list[str]:
    return [
        *(t.name for t in graph.initializer),
        *(s.values.name for s in graph.sparse_initializer),
    ]


def reads_of(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the tensors that its bodies take from outside."""
    names = [*node.input]
    for body in bodies_of(node).values():
        own = set(_defined_in(body))
        used = [
            *(name for inner in body.node for name in reads_of(inner)),
            *(e.name for e in body.output),
        ]
        names += dict.fromkeys(name for name in used if name not in own)
    return [*filter(None, names)]


def make_names_unique(
    graph: onnx.GraphProto, prefix: str = "", outer: Mapping[str, str] | None = None, depth: int = 0
) -> None:
    """Renames in place. Inside a body, each name begins with "NODE/ATTRIBUTE/"."""
    if depth > _MOST_DEPTH:
        raise FormatError(f"its control flow nests over {_MOST_DEPTH} deep")
    names = {**(outer or {}), **{name: prefix + name for name in _defined_in(graph) if prefix}}
    if prefix:
        tensors = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
        for entry in (*graph.input, *graph.output, *graph.value_info, *tensors):
            entry.name = names.get(entry.name, entry.name)
    for node, name in zip(graph.node, _op_names(list(graph.node)), strict=True):
        node.name = prefix + name
        if prefix:
            node.input[:] = [names.get(tensor, tensor) for tensor in node.input]
            node.output[:] = [names.get(tensor, tensor) for tensor in node.output]
        for key, body in bodies_of(node).items():
            make_names_unique(body, f"{node.name}/{key}/", names, depth + 1)


def _defined_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (entry.name for entry in graph.input)
    yield from constants_of(graph)
    yield from (name for node in graph.node for name in node.output if name)


def _op_names(nodes: list[onnx.NodeProto]) -> list[str]:
    """A unique name for each node. One whose name is absent or repeated gets kind and position."""
    counts = Counter(node.name for node in nodes)
    names = []
    for position, node in enumerate(nodes):
        name = node.name
        if not name or counts[name] > 1:
            name = f"{node.op_type}_{position}"
            while name in counts:
                name += "_"
        names.append(name)
    return names
