"""Which bytes an ONNX op's outputs may share with its inputs."""

import dataclasses
import math
from collections.abc import Collection, Iterator

import onnx

from memstow._errors import FormatError
from memstow._text import words
from memstow.formats._onnx.shapes import Shapes
from memstow.formats._onnx.tensors import attributes_of
from memstow.planning._graph import Op, Part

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


def with_sharing(op: Op, node: onnx.NodeProto, shapes: Shapes, returned: Collection[str]) -> Op:
    """The op with the aliases, in-place pairs and parts that its kind allows."""
    if not op.inputs or not op.outputs:
        return op
    types, sizes, first, result = shapes.types, shapes.sizes, op.inputs[0], op.outputs[0]
    if op.op in ("Concat", "Split"):
        return dataclasses.replace(op, lies_within=list(_parts(op, node, shapes)))
    if op.op in _SAME_BYTES:
        if types[first].byte_count() != types[result].byte_count() and result not in shapes.bounded:
            raise FormatError(f"{op.op} node {op.name!r}: its input and output differ in size")
        pairs = [(first, result)] if sizes[first] == sizes[result] else []
        # The caller may write to one output, which must change no other output and no input.
        if result in returned:
            return dataclasses.replace(op, inplace=pairs)
        return dataclasses.replace(op, alias=pairs)
    sources = op.inputs if op.op in _ELEMENTWISE else [first] if op.op in _NORMALISING else []
    sources = [name for name in dict.fromkeys(sources) if types[name] == types[result]]
    # Of two inputs with the same bound, either may turn out smaller and be broadcast.
    if result in shapes.bounded and sum(name in shapes.bounded for name in set(op.inputs)) > 1:
        return op
    return dataclasses.replace(
        op, inplace=[(n, result) for n in sources if sizes[n] == sizes[result]]
    )


def _parts(op: Op, node: onnx.NodeProto, shapes: Shapes) -> Iterator[Part]:
    """The parts of a Concat or a Split, if each is one stretch of the whole."""
    whole, parts = (op.outputs[0], op.inputs) if op.op == "Concat" else (op.inputs[0], op.outputs)
    axis, found = attributes_of(node).get("axis", 0), shapes.types[whole]
    sizes = [shapes.sizes[name] for name in parts]
    is_exact = (
        shapes.bounded.isdisjoint([whole, *parts])
        and sum(sizes) == shapes.sizes[whole] == found.byte_count()
    )
    if is_exact and type(axis) is int and math.prod(found.shape[:axis]) == 1:
        offset = 0
        for name, size in zip(parts, sizes, strict=True):
            yield name, whole, offset
            offset += size
