"""Finds the type and shape of every tensor of an ONNX graph, once its dimensions have values.

ONNX's whole-graph inference loses track where a shape is itself computed, as in any transformer.
So this goes node by node, and works out the values of small tensors as it goes.
"""

import contextlib
import math
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from memstow._errors import FormatError
from memstow._text import quoted, words
from memstow.formats._expressions import Dimensions
from memstow.formats._onnx import rules
from memstow.formats._onnx.inference import Inference, InferenceError
from memstow.formats._onnx.tensors import (
    PartialType,
    TensorType,
    attributes_of,
    describe,
    domain_of,
    larger_of,
)

_MOST_FOLDED_ELEMENTS = 1024
# The ops that shapes are computed with. Each is safe to evaluate, since it takes time in proportion
# to its inputs and outputs.
_FOLDED_OPS = words("""
    Abs Add And Cast CastLike Ceil Clip Concat ConstantOfShape CumSum Div Equal Expand Flatten
    Floor Gather GatherElements Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul
    Neg Not Or Pad Pow Range Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round
    ScatterElements ScatterND Slice Split Sqrt Squeeze Sub Tile Transpose Unsqueeze Where
""")
# These give an upper bound when they are given upper bounds. Div and Sub do for their first input.
_RISING_OPS = words("""
    Add Cast Ceil Concat Expand Flatten Floor Gather Identity Max Min Mul ReduceMax ReduceProd
    ReduceSum Reshape Slice Split Sqrt Squeeze Transpose Unsqueeze
""")
_WHOLE_NUMBERS = TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64


class Shapes:
    """The types of a model's tensors so far, and the values of the small constant ones.

    A tensor whose type cannot be told is left out, with all that follow from it. The reasons gather
    in `problems` and in the dimensions, so that one error can list them all.
    """

    def __init__(
        self, model: onnx.ModelProto, dimensions: Dimensions, trusts_declared: bool
    ) -> None:
        self.types: dict[str, TensorType] = {}
        self.sizes: dict[str, int] = {}
        """The most bytes that each tensor has been found to need."""
        self.bounded: set[str] = set()
        """The tensors that may be smaller than their types say."""
        self.problems: dict[str, None] = {}
        self.has_trusted_declared = False
        self.dimensions, self._trusts_declared = dimensions, trusts_declared
        self._inference = Inference(model)
        self._values: dict[str, TensorProto] = {}
        self._bounded_values: set[str] = set()
        self._declared: dict[str, onnx.TypeProto] = {}
        self._inputs = {entry.name for entry in model.graph.input}
        self.enter(model.graph)
        for entry in model.graph.input:
            if entry.name in self.types:
                continue
            if not entry.type.tensor_type.HasField("shape"):
                self.problems[f"{quoted(entry.name)} is not declared as a tensor with a shape"] = (
                    None
                )
            elif found := self._resolve(entry.name, entry.type).fixed():
                self.add(entry.name, found)

    def enter(self, graph: onnx.GraphProto) -> None:
        """Takes in the weights and the declared types of the main graph, a branch or a body."""
        self._declared |= {entry.name: entry.type for entry in (*graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            self._add_constant(tensor.name, tensor)
        for sparse in graph.sparse_initializer:
            self.add(sparse.values.name, TensorType(sparse.values.data_type, tuple(sparse.dims)))

    def is_open_scalar(self, name: str) -> bool:
        """Whether this is an input of the model's that could be given a value, and has none."""
        found = self.types.get(name) if name in self._inputs and name not in self._values else None
        return found is not None and found.element in _WHOLE_NUMBERS and math.prod(found.shape) == 1

    def value_of(self, name: str) -> np.ndarray | None:
        is_exact = name in self._values and name not in self._bounded_values
        return numpy_helper.to_array(self._values[name]) if is_exact else None

    def add(self, name: str, found: TensorType, *, is_bounded: bool = False) -> None:
        if (
            found.element == TensorProto.STRING
            or found.element not in helper.get_all_tensor_dtypes()
        ):
            raise FormatError(f"tensor {quoted(name)} has no element type of fixed size")
        if len(found.shape) > 64 or min(found.shape, default=0) < 0:
            raise FormatError(f"tensor {quoted(name)} cannot have the shape {quoted(found.shape)}")
        self.types[name] = found
        self.sizes[name] = max(self.sizes.get(name, 0), found.byte_count())
        self._values.pop(name, None)
        if is_bounded:
            self.bounded.add(name)
        if (
            found.element in _WHOLE_NUMBERS
            and math.prod(found.shape) == 1
            and self.dimensions.is_given(name)
        ):
            value = np.full(found.shape, self.dimensions.named(name, "")).astype(found.dtype)
            self._values[name] = numpy_helper.from_array(value, name)

    def copy(self, source: str, name: str) -> None:
        """Gives `name` the type and the value of `source`."""
        self.add(name, self.types[source], is_bounded=source in self.bounded)
        if self.value_of(source) is not None:
            self._values[name] = self._values[source]

    def infer(self, node: onnx.NodeProto) -> None:
        """Adds the types of a node's outputs, if those of its inputs are known."""
        is_standard = not domain_of(node.domain)
        if (
            is_standard
            and node.op_type == "Constant"
            and (tensor := _constant_of(node)) is not None
        ):
            self._add_constant(node.output[0], tensor)
            return
        inputs = [*filter(None, node.input)]
        if not all(name in self.types for name in inputs):
            return
        values = {name: self._values[name] for name in inputs if name in self._values}
        if node.op_type in ("Slice", "Split") and not self._bounded_values.isdisjoint(
            node.input[1:]
        ):
            # A start that is lower than its bound would leave a longer slice.
            values = {}
        failure = ""
        try:
            inferred = self._inference.infer(
                node, {name: self.types[name] for name in inputs}, values
            )
        except InferenceError as error:
            inferred, failure = {}, str(error)
        is_wrong = failure and self._inference.is_known_to_onnx(node)
        for index, name in enumerate(node.output):
            if name and (is_wrong or not self._add_output(node, index, inferred.get(name))):
                cause = failure or "it depends on data"
                advice = "" if is_wrong else "; declare its largest shape in the graph's value_info"
                problem = f"{describe(node)}: cannot tell the shape of {quoted(name)} ({cause})"
                self.problems[problem + advice] = None
                return
        if is_standard and all(name in self.types for name in filter(None, node.output)):
            self._fold(node, values)

    def complete(self, name: str, partial: PartialType) -> TensorType | None:
        """Fills in unknown axes from the declared shape, and else from the user's NAME:AXIS."""
        declared = self._declared.get(name, onnx.TypeProto())
        if declared.tensor_type.HasField("shape") and (
            partial.shape is None or len(partial.shape) == len(declared.tensor_type.shape.dim)
        ):
            return self._resolve(name, declared, partial).fixed()
        sizes = [
            self._axis(name, axis, None) if size is None else size
            for axis, size in enumerate(partial.shape or ())
        ]
        return PartialType(partial.element, tuple(sizes)).fixed()

    def _add_output(self, node: onnx.NodeProto, index: int, inferred: PartialType | None) -> bool:
        """False if not even the rank is known. A missing axis is noted in the dimensions."""
        name, partial = node.output[index], inferred or PartialType()
        declared = PartialType.of(self._declared.get(name, onnx.TypeProto()))
        is_bounded = self._has_bounds(node.input)
        found = partial.fixed()
        # A rule that fails has met a malformed node, and then tells nothing.
        with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError):
            if found is None or node.op_type in rules.FLOAT_OPS:
                element = partial.element or declared.element or self.types[node.input[0]].element
                call = self._call_of(node)
                shape = rules.shape_from_floats(call) if found else rules.exact_shape(call, index)
                if shape is None and found is None and declared.fixed() is None:
                    shape = self._bound(name, call, index, partial)
                    is_bounded |= shape is not None
                found = found if shape is None else TensorType(element, shape)
        if found is None:
            if partial.shape is None and declared.shape is None:
                return False
            if (found := self.complete(name, partial)) is None:
                return bool(partial.element or declared.element)
        for other in filter(None, (partial.fixed(), declared.fixed())):
            self.sizes[name] = max(self.sizes.get(name, 0), other.byte_count())
        stated = declared.fixed()
        if self._trusts_declared and stated and stated.byte_count() > found.byte_count():
            found, self.has_trusted_declared = larger_of(stated, found), True
        self.add(name, found, is_bounded=is_bounded)
        return True

    def _bound(
        self, name: str, call: rules.Call, index: int, partial: PartialType
    ) -> rules.Shape | None:
        """An output's upper bound, with any axis that inference or the user has given."""
        if (bound := rules.upper_bound(call, index)) is None:
            return None
        known = (
            partial.shape
            if partial.shape and len(partial.shape) == len(bound)
            else [None] * len(bound)
        )
        symbols = [
            dim.dim_param
            for dim in self._declared.get(name, onnx.TypeProto()).tensor_type.shape.dim
        ]
        shape = []
        for axis, (size, most) in enumerate(zip(known, bound, strict=True)):
            for label in (f"{name}:{axis}", *symbols[axis : axis + 1]):
                if size is None and self.dimensions.is_given(label):
                    size = self.dimensions.named(label, "")
            shape.append(most if size is None else size)
        return tuple(shape)

    def _has_bounds(self, names: Iterable[str]) -> bool:
        return any(name in self.bounded or name in self._bounded_values for name in names)

    def _call_of(self, node: onnx.NodeProto) -> rules.Call:
        shapes = [self.types[name].shape if name else () for name in node.input]
        values = [self.value_of(name) for name in node.input]
        return rules.Call(node.op_type, attributes_of(node), shapes, values)

    def _add_constant(self, name: str, tensor: TensorProto) -> None:
        self.add(name, TensorType(tensor.data_type, tuple(tensor.dims)))
        if _is_small(self.types[name]) and tensor.data_location != TensorProto.EXTERNAL:
            try:
                # The round trip through NumPy rejects data of the wrong length.
                self._values[name] = numpy_helper.from_array(numpy_helper.to_array(tensor), name)
            except (ValueError, TypeError) as error:
                raise FormatError(f"tensor {quoted(name)} is damaged ({error})") from None

    def _resolve(
        self, name: str, declared: onnx.TypeProto, partial: PartialType | None = None
    ) -> PartialType:
        """The declared type, with the user's values for its symbols. Inferred axes come first."""
        element, known = partial or PartialType()
        shape = []
        for axis, dim in enumerate(declared.tensor_type.shape.dim):
            is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
            sizes = [known[axis] if known else None, dim.dim_value if is_fixed else None]
            if sizes == [None, None]:
                sizes = [self._axis(name, axis, dim.dim_param)]
            shape.append(max((size for size in sizes if size is not None), default=None))
        return PartialType(element or declared.tensor_type.elem_type, tuple(shape))

    def _axis(self, name: str, axis: int, symbol: str | None) -> int | None:
        place = f"axis {axis} of {quoted(name)}"
        if symbol and symbol != "?" and not self.dimensions.is_given(f"{name}:{axis}"):
            return self.dimensions.evaluate(str(symbol), place)
        return self.dimensions.named(f"{name}:{axis}", place)

    def _fold(self, node: onnx.NodeProto, values: dict[str, TensorProto]) -> None:
        """Works out the values of a node's outputs, if they are small and constant."""
        inputs, outputs = list(filter(None, node.input)), list(filter(None, node.output))
        if node.op_type in ("Shape", "Size") and inputs and outputs:
            shape = self.types[inputs[0]].shape
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            part = shape[bounds.get("start") : bounds.get("end")]
            count = min(math.prod(shape), 2**63 - 1)
            results = [np.array(part if node.op_type == "Shape" else count, np.int64)]
            is_bounded = inputs[0] in self.bounded
        elif (
            node.op_type in _FOLDED_OPS
            and all(name in values for name in inputs)
            and all(_is_small(self.types[name]) for name in outputs)
        ):
            rising = (
                inputs
                if node.op_type in _RISING_OPS
                else inputs[:1]
                if node.op_type in ("Div", "Sub")
                else []
            )
            bounded = self._bounded_values.intersection(inputs)
            if not bounded.issubset(rising) and node.op_type not in ("Equal", "Where"):
                return
            # Exporters use Equal and Where on shapes only to replace -1, which a bound never is.
            results, is_bounded = self._inference.evaluate(node, values), bool(bounded)
        else:
            return
        for name, result in zip(outputs, results, strict=False):
            if result.shape == self.types[name].shape:
                dtype = self.types[name].dtype
                self._values[name] = numpy_helper.from_array(result.astype(dtype), name)
                self.bounded.discard(name)
                if is_bounded:
                    self._bounded_values.add(name)


def _is_small(found: TensorType) -> bool:
    return math.prod(max(size, 1) for size in found.shape) <= _MOST_FOLDED_ELEMENTS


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
