"""Asks onnx, or onnxruntime for its own ops, about one node's outputs."""

import functools
import warnings
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from memstow.formats._onnx.tensors import PartialType, TensorType, domain_of

# Any onnxruntime that is supported reads this version.
_IR_VERSION = 10


class InferenceError(Exception):
    """A node is wrong for its inputs, or nobody knows its op."""


class Inference:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._imports = list(model.opset_import)
        self._opsets = {domain_of(entry.domain): entry.version for entry in self._imports}
        self._ask_runtime = functools.cache(_ask_runtime)

    def is_known_to_onnx(self, node: onnx.NodeProto) -> bool:
        return self._schema(node) is not None

    def infer(
        self,
        node: onnx.NodeProto,
        types: Mapping[str, TensorType],
        values: Mapping[str, TensorProto],
    ) -> dict[str, PartialType]:
        """What can be told of a node's outputs, from its inputs' types and some of their values."""
        protos = {name: helper.make_tensor_type_proto(*found) for name, found in types.items()}
        if node.op_type == "STFT" and node.input[:1] and node.input[0] in types:
            # Runtimes take a real signal without its last axis of 1, which onnx insists on.
            element, shape = types[node.input[0]]
            protos[node.input[0]] = helper.make_tensor_type_proto(element, (*shape, 1)[:3])
        try:
            if (schema := self._schema(node)) is None:
                model = self._model_of(_anonymous(node), node, protos, values)
                found = self._ask_runtime(model.SerializeToString())
                return dict(zip(filter(None, node.output), found, strict=True))
            if schema.has_type_and_shape_inference_function:
                inferred = onnx.shape_inference.infer_node_outputs(
                    schema, node, protos, dict(values), opset_imports=self._imports
                )
            else:
                # Only whole-graph inference expands an op that is defined by other ops.
                graph = onnx.shape_inference.infer_shapes(
                    self._model_of(node, node, protos, values)
                ).graph
                inferred = {entry.name: entry.type for entry in graph.output}
        except Exception as error:  # Both libraries raise many kinds, with no common base.
            raise InferenceError(
                " ".join(str(error).split())[:300] or type(error).__name__
            ) from None
        return {name: PartialType.of(proto) for name, proto in inferred.items()}

    def evaluate(self, node: onnx.NodeProto, values: Mapping[str, TensorProto]) -> list[np.ndarray]:
        """The values of a node's outputs. Empty on a failure, which later shapes may miss."""
        feeds = {name: numpy_helper.to_array(value) for name, value in values.items()}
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
        except Exception:
            return []

    def _schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        domain = domain_of(node.domain)
        try:
            return onnx.defs.get_schema(node.op_type, self._opsets[domain], domain)
        except (onnx.defs.SchemaError, KeyError, TypeError):
            return None

    def _model_of(
        self,
        node: onnx.NodeProto,
        original: onnx.NodeProto,
        protos: Mapping[str, onnx.TypeProto],
        values: Mapping[str, TensorProto],
    ) -> onnx.ModelProto:
        """A model of `node` alone. The inputs are given by their names in `original`."""
        sources = {new: old for new, old in zip(node.input, original.input, strict=True) if new}
        graph = helper.make_graph(
            [node],
            "one",
            [
                helper.make_value_info(n, protos[old])
                for n, old in sources.items()
                if old not in values
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
            [
                numpy_helper.from_array(numpy_helper.to_array(values[old]), new)
                for new, old in sources.items()
                if old in values
            ],
        )
        return helper.make_model(graph, opset_imports=self._imports, ir_version=_IR_VERSION)


def _anonymous(node: onnx.NodeProto) -> onnx.NodeProto:
    """The node without its own names, so that like nodes in many layers are asked about once."""
    inputs = [name and f"input {index}" for index, name in enumerate(node.input)]
    outputs = [name and f"output {index}" for index, name in enumerate(node.output)]
    copy = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    copy.attribute.extend(node.attribute)
    return copy


def _ask_runtime(model: bytes) -> list[PartialType]:
    """Has onnxruntime load the model, which infers its shapes and runs nothing."""
    try:
        import onnxruntime
    except ImportError:
        raise InferenceError(
            "onnx does not know the op, and onnxruntime is not installed"
        ) from None
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    found = []
    for output in session.get_outputs():
        element = output.type.removeprefix("tensor(").removesuffix(")").upper()
        sizes = tuple(size if isinstance(size, int) else None for size in output.shape)
        # It reports an unknown shape as it does a scalar's, so neither is believed.
        found.append(PartialType(TensorProto.DataType.Value(element), sizes or None))
    return found
