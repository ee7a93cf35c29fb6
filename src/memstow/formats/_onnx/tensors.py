"""The types of ONNX tensors, whole and partly known, and how messages name a node."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from memstow._text import quoted

_PACKED_BITS = {
    **dict.fromkeys(("INT2", "UINT2"), 2),
    **dict.fromkeys(("INT4", "UINT4", "FLOAT4E2M1"), 4),
    **dict.fromkeys(("FLOAT6E2M3", "FLOAT6E3M2"), 6),
}


class TensorType(NamedTuple):
    element: int
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.element)

    def byte_count(self) -> int:
        bits = _PACKED_BITS.get(TensorProto.DataType.Name(self.element))
        bits = bits or 8 * self.dtype.itemsize
        return -(-math.prod(self.shape) * bits // 8)


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type!s} node {quoted(node.name or ', '.join(map(str, node.output)))}"


class PartialType(NamedTuple):
    """A type of which the element (0), the shape (None) or some axes (None) may be unknown."""

    element: int = 0
    shape: tuple[int | None, ...] | None = None

    @classmethod
    def of(cls, proto: onnx.TypeProto) -> "PartialType":
        tensor = proto.tensor_type
        sizes = (d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim)
        return cls(tensor.elem_type, tuple(sizes) if tensor.HasField("shape") else None)

    def fixed(self) -> TensorType | None:
        if not self.element or self.shape is None or None in self.shape:
            return None
        return TensorType(self.element, tuple(size or 0 for size in self.shape))


def larger_of(a: TensorType, b: TensorType) -> TensorType:
    """A type that has room for either."""
    if a.element == b.element and len(a.shape) == len(b.shape):
        return TensorType(a.element, tuple(map(max, a.shape, b.shape)))
    return max(a, b, key=TensorType.byte_count)


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute if entry.type}
