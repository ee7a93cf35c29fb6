"""An ONNX model as a graph. Weights stay with the caller, and external ones are never opened."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from memstow._errors import FormatError
from memstow._text import words
from memstow.formats._expressions import Dimensions
from memstow.formats._onnx_shapes import Shapes, TensorType, describe
from memstow.planning._graph import Graph, Op

_MOST_NODES = 1_000_000

_SAME_BYTES = frozenset(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"))
# Each element of the output needs only the same element of any input of that shape. Gelu, HardSwish
# and Mish are left out: kernels put f(x) in the output and then multiply it by x.
_ELEMENTWISE = words("""
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Ceil Celu Clip Cos Cosh Div Dropout Elu Erf Exp Floor HardSigmoid
    LeakyRelu Log Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh ThresholdedRelu Where Xor
""")
# These read all that they need of their first input before they write over it.
_NORMALISING = frozenset(("BatchNormalization", "LayerNormalization", "LogSoftmax", "Softmax"))


def read_onnx(data: bytes, name: str, dims: Mapping[str, int]) -> Graph:
    model = _parse(data)
    nodes = list(model.graph.node)
    _refuse_control_flow(nodes)
    dimensions = Dimensions(dims)
    shapes = Shapes(model, dimensions)
    inputs, outputs = list(shapes.types), [entry.name for entry in model.graph.output]
    ops = {
        op_name: Op(
            op_name, node.op_type, [*filter(None, node.input)], [*filter(None, node.output)]
        )
        for op_name, node in zip(_op_names(nodes), nodes, strict=True)
    }
    # With no sizes yet, this finds cycles and unknown tensors, and sorts the nodes.
    names = [*inputs, *(tensor for op in ops.values() for tensor in op.outputs)]
    outline = Graph(dict.fromkeys(names, 0), list(ops.values()), inputs=inputs, outputs=outputs)

    node_of = dict(zip(ops, nodes, strict=True))
    returned = set(outputs)
    paired = []
    for op in outline.ops:
        shapes.infer(node_of[op.name])
        is_standard = node_of[op.name].domain in ("", "ai.onnx")
        paired.append(_with_pairs(op, shapes.types, returned) if is_standard else op)
    constants = [tensor for op in paired if op.op == "Constant" for tensor in op.outputs]
    return Graph(
        {tensor: found.byte_count() for tensor, found in shapes.types.items()},
        paired,
        inputs=inputs,
        external=[tensor for tensor in constants if tensor not in returned],
        outputs=outputs,
        name=name,
        dims=dimensions.used,
        shapes={tensor: found.shape for tensor, found in shapes.types.items()},
        dtypes={tensor: found.dtype.name for tensor, found in shapes.types.items()},
    )


def _refuse_control_flow(nodes: list[onnx.NodeProto]) -> None:
    for node in nodes:
        if any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute):
            raise FormatError(f"{describe(node)}: control flow cannot be planned")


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
        total += sum(map(len, calls))
        if total > _MOST_NODES:
            break
        level = [node for body in calls for node in body]
        _refuse_control_flow(level)
        if not level:
            return
    raise FormatError(f"its functions nest over 100 deep, or expand past {_MOST_NODES:,} nodes")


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


def _with_pairs(op: Op, types: Mapping[str, TensorType], returned: set[str]) -> Op:
    """The op with the alias or in-place pairs that its kind allows."""
    if not op.inputs or not op.outputs:
        return op
    first, result = op.inputs[0], op.outputs[0]
    if op.op in _SAME_BYTES:
        if types[first].byte_count() != types[result].byte_count():
            raise FormatError(f"{op.op} node {op.name!r}: its input and output differ in size")
        # The caller may write to one output, which must change no other output and no input.
        if result in returned:
            return dataclasses.replace(op, inplace=[(first, result)])
        return dataclasses.replace(op, alias=[(first, result)])
    sources = op.inputs if op.op in _ELEMENTWISE else [first] if op.op in _NORMALISING else []
    pairs = [(name, result) for name in dict.fromkeys(sources) if types[name] == types[result]]
    return dataclasses.replace(op, inplace=pairs)
