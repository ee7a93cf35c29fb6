"""Finds the type and shape of every tensor of an ONNX graph, once its dimensions have values.

ONNX's whole-graph inference loses track where a shape is itself computed, as in any transformer.
So this goes node by node, and works out the values of small tensors as it goes.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from memstow._errors import FormatError
from memstow._text import quoted, words
from memstow.formats._expressions import Dimensions

_MOST_FOLDED_ELEMENTS = 1024
# The ops that shapes are computed with. Each is safe to evaluate, since it takes time in proportion
# to its inputs and outputs.
_FOLDED_OPS = words("""
    Abs Add And Cast CastLike Ceil Clip Concat ConstantOfShape CumSum Div Equal Expand Flatten
    Floor Gather GatherElements Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul
    Neg Not Or Pad Pow Range Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round
    ScatterElements ScatterND Slice Split Sqrt Squeeze Sub Tile Transpose Unsqueeze Where
""")
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}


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


class Shapes:
    """The types of a model's tensors so far, and the values of the small constant ones."""

    def __init__(self, model: onnx.ModelProto, dimensions: Dimensions) -> None:
        self.types: dict[str, TensorType] = {}
        self._model, self._dimensions = model, dimensions
        self._opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self._values: dict[str, TensorProto] = {}
        graph = model.graph
        self._declared = {entry.name: entry.type for entry in (*graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            self._add_constant(tensor.name, tensor)
        for sparse in graph.sparse_initializer:
            self._add(sparse.values.name, TensorType(sparse.values.data_type, tuple(sparse.dims)))
        for entry in graph.input:
            if entry.name not in self.types and (found := self._resolve(entry.name, entry.type)):
                self._add(entry.name, found)
        dimensions.require_all()

    def infer(self, node: onnx.NodeProto) -> None:
        """Adds the types of a node's outputs. Those of its inputs must be known already."""
        standard = not _domain(node.domain)
        if standard and node.op_type == "Constant" and (tensor := _constant_of(node)) is not None:
            self._add_constant(node.output[0], tensor)
            return
        inferred, failure = self._ask_onnx(node)
        for name in filter(None, node.output):
            found = _fixed_type(inferred[name]) if name in inferred else None
            if found is None and name in self._declared and not failure:
                found = self._resolve(name, self._declared[name])
                self._dimensions.require_all()
            if found is None:
                cause = failure or "it depends on data, or ONNX does not know the op"
                raise FormatError(
                    f"{describe(node)}: cannot tell the shape of {quoted(name)} ({cause})"
                    + ("" if failure else "; declare its largest shape in the graph's value_info")
                )
            self._add(name, found)
        if standard:
            self._fold(node)

    def _add(self, name: str, found: TensorType) -> None:
        if (
            found.element == TensorProto.STRING
            or found.element not in helper.get_all_tensor_dtypes()
        ):
            raise FormatError(f"tensor {quoted(name)} has no element type of fixed size")
        if len(found.shape) > 64 or min(found.shape, default=0) < 0:
            raise FormatError(f"tensor {quoted(name)} cannot have the shape {quoted(found.shape)}")
        self.types[name] = found

    def _add_constant(self, name: str, tensor: TensorProto) -> None:
        self._add(name, TensorType(tensor.data_type, tuple(tensor.dims)))
        if _is_small(self.types[name]) and tensor.data_location != TensorProto.EXTERNAL:
            try:
                # The round trip through NumPy rejects data of the wrong length.
                self._values[name] = numpy_helper.from_array(numpy_helper.to_array(tensor), name)
            except (ValueError, TypeError) as error:
                raise FormatError(f"tensor {quoted(name)} is damaged ({error})") from None

    def _resolve(self, name: str, declared: onnx.TypeProto) -> TensorType | None:
        if not declared.tensor_type.HasField("shape"):
            raise FormatError(f"{quoted(name)} is not declared as a tensor with a shape")
        shape = []
        for axis, dim in enumerate(declared.tensor_type.shape.dim):
            place = f"axis {axis} of {quoted(name)}"
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            elif dim.dim_param and dim.dim_param != "?":
                shape.append(self._dimensions.evaluate(str(dim.dim_param), place))
            else:
                shape.append(self._dimensions.named(f"{name}:{axis}", place))
        return None if None in shape else TensorType(declared.tensor_type.elem_type, tuple(shape))

    def _ask_onnx(self, node: onnx.NodeProto) -> tuple[dict[str, onnx.TypeProto], str]:
        """The output types that ONNX infers, or why the node is wrong."""
        domain = _domain(node.domain)
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opsets[domain], domain)
        except (onnx.defs.SchemaError, KeyError, TypeError):
            return {}, ""
        inputs = list(filter(None, node.input))
        types = {name: helper.make_tensor_type_proto(*self.types[name]) for name in inputs}
        values = {name: self._values[name] for name in inputs if name in self._values}
        try:
            if schema.has_type_and_shape_inference_function:
                inferred = onnx.shape_inference.infer_node_outputs(
                    schema, node, types, values, opset_imports=list(self._model.opset_import)
                )
                return inferred, ""
            return self._infer_through_function(node, types, values), ""
        except Exception as error:  # ONNX raises many kinds, with no common base
            return {}, " ".join(str(error).split())[:300] or type(error).__name__

    def _infer_through_function(
        self, node: onnx.NodeProto, types: dict[str, onnx.TypeProto], values: dict[str, TensorProto]
    ) -> dict[str, onnx.TypeProto]:
        """Infers an op that is defined only by other ops, which whole-graph inference expands."""
        inputs = [helper.make_value_info(name, kind) for name, kind in types.items()]
        graph = helper.make_graph([node], "one", inputs, [], list(values.values()))
        model = helper.make_model(graph, opset_imports=self._model.opset_import)
        return {e.name: e.type for e in onnx.shape_inference.infer_shapes(model).graph.value_info}

    def _fold(self, node: onnx.NodeProto) -> None:
        """Works out the values of a node's outputs, if they are small and constant."""
        inputs, outputs = list(filter(None, node.input)), list(filter(None, node.output))
        if node.op_type in ("Shape", "Size") and inputs and outputs:
            shape = self.types[inputs[0]].shape
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            part = shape[bounds.get("start") : bounds.get("end")]
            count = min(math.prod(shape), 2**63 - 1)
            results = [np.array(part if node.op_type == "Shape" else count, np.int64)]
        elif (
            node.op_type in _FOLDED_OPS
            and all(name in self._values for name in inputs)
            and all(_is_small(self.types[name]) for name in outputs)
        ):
            results = self._evaluate(node, inputs)
        else:
            return
        for name, result in zip(outputs, results, strict=False):
            if result.shape == self.types[name].shape:
                dtype = self.types[name].dtype
                self._values[name] = numpy_helper.from_array(result.astype(dtype), name)

    def _evaluate(self, node: onnx.NodeProto, inputs: Sequence[str]) -> list[np.ndarray]:
        feeds = {name: numpy_helper.to_array(self._values[name]) for name in inputs}
        # The node is wrapped in a graph, since only then does the evaluator respect the opset.
        graph = helper.make_graph(
            [node],
            "one",
            [helper.make_empty_tensor_value_info(name) for name in feeds],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                results = ReferenceEvaluator(graph, opsets=self._opsets).run(None, feeds)
            return [np.asarray(result) for result in results]
        except Exception:  # the value stays unknown, which matters only if a shape needs it
            return []


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _is_small(found: TensorType) -> bool:
    return math.prod(max(size, 1) for size in found.shape) <= _MOST_FOLDED_ELEMENTS


def _fixed_type(inferred: onnx.TypeProto) -> TensorType | None:
    tensor = inferred.tensor_type
    if not tensor.HasField("shape") or not all(d.HasField("dim_value") for d in tensor.shape.dim):
        return None
    return TensorType(tensor.elem_type, tuple(dim.dim_value for dim in tensor.shape.dim))


def _constant_of(node: onnx.NodeProto) -> TensorProto | None:
    if len(node.attribute) != 1 or len(node.output) != 1:
        return None
    attribute = node.attribute[0]
    match attribute.name:
        case "value":
            tensor: TensorProto = attribute.t
            return tensor
        case "value_int" | "value_ints":
            whole = attribute.i if attribute.name == "value_int" else list(attribute.ints)
            return numpy_helper.from_array(np.array(whole, np.int64))
        case "value_float" | "value_floats":
            real = attribute.f if attribute.name == "value_float" else list(attribute.floats)
            return numpy_helper.from_array(np.array(real, np.float32))
    return None
