"""An ONNX model as a graph."""

from collections.abc import Mapping

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from memstow._errors import FormatError
from memstow.formats._expressions import Dimensions
from memstow.formats._onnx.scopes import bodies_of, constants_of, make_names_unique
from memstow.formats._onnx.shapes import Shapes
from memstow.formats._onnx.sharing import with_sharing
from memstow.formats._onnx.tensors import domain_of
from memstow.formats._onnx.unfolding import Unfolding
from memstow.planning._graph import Graph

_MOST_NODES = 1_000_000


def read_onnx(data: bytes, name: str, dims: Mapping[str, int]) -> Graph:
    model = _parse(data)
    make_names_unique(model.graph)
    shapes = Shapes(model, Dimensions(dims), trusts_declared=True)
    try:
        return _graph_of(model, name, shapes)
    except FormatError:
        if not shapes.has_trusted_declared:
            raise
    # The larger declared shapes do not fit the ops, so they are stale. They still set sizes.
    return _graph_of(model, name, Shapes(model, Dimensions(dims), trusts_declared=False))


def _graph_of(model: onnx.ModelProto, name: str, shapes: Shapes) -> Graph:
    graph, unfolding = model.graph, Unfolding(shapes)
    inputs = [*dict.fromkeys([*constants_of(graph), *(entry.name for entry in graph.input)])]
    outputs = [entry.name for entry in graph.output]
    unfolding.add_graph(graph, inputs)
    shapes.dimensions.require_all(list(shapes.problems))
    returned, nodes = set(outputs), unfolding.nodes
    ops = [
        with_sharing(op, nodes[op.name], shapes, returned)
        if op.name in nodes and not domain_of(nodes[op.name].domain)
        else op
        for op in unfolding.fenced.ops
    ]
    constants = [tensor for op in ops if op.op == "Constant" for tensor in op.outputs]
    return Graph(
        shapes.sizes,
        ops,
        inputs=[*inputs, *unfolding.constants],
        external=[tensor for tensor in constants if tensor not in returned],
        outputs=outputs,
        name=name,
        dims=shapes.dimensions.used,
        shapes={tensor: found.shape for tensor, found in shapes.types.items()},
        dtypes={tensor: found.dtype.name for tensor, found in shapes.types.items()},
    )


def _parse(data: bytes) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise FormatError("the ONNX model is cut off or damaged") from None
    if not model.graph.output or not model.opset_import:
        raise FormatError("the ONNX model is cut off: it has no outputs, or no opset")
    if not model.functions:
        return model
    _check_inlined_size(model)
    try:
        return onnx.inliner.inline_local_functions(model)
    except Exception as error:  # ONNX raises many kinds, with no common base
        raise FormatError(f"cannot inline the model's functions ({error})") from None


def _check_inlined_size(model: onnx.ModelProto) -> None:
    """Raises if inlining the model's functions would give too many nodes.

    Functions that each call the next twice expand exponentially.
    """
    bodies: dict[tuple[str, str], list[onnx.NodeProto]] = {}
    for function in model.functions:
        bodies.setdefault((function.domain, function.name), []).extend(function.node)
    level, total = list(model.graph.node), 0
    for _ in range(100):
        calls = [bodies.get((node.domain, node.op_type), []) for node in level]
        calls += [list(body.node) for node in level for body in bodies_of(node).values()]
        total += sum(map(len, calls))
        if total > _MOST_NODES:
            break
        level = [node for body in calls for node in body]
        if not level:
            return
    raise FormatError(f"its functions nest over 100 deep, or expand past {_MOST_NODES:,} nodes")
