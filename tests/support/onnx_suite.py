"""The node tests and the classic networks that come in onnx's own package."""

import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

CLASSIC_NETWORKS = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))


def node_tests():
    """Yields the name, model and inputs of each whose inputs and outputs are numeric tensors."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        graph = case.model.graph
        elements = {entry.type.tensor_type.elem_type for entry in (*graph.input, *graph.output)}
        if elements.isdisjoint({onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}):
            arrays = map(_as_array, case.data_sets[0][0])
            yield (
                case.name,
                case.model,
                dict(zip((e.name for e in graph.input), arrays, strict=True)),
            )


def _as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)


def evaluated_bytes(model, feeds):
    """The bytes of each tensor that the reference evaluator makes, as onnx stores them."""
    with warnings.catch_warnings(action="ignore"):
        made = ReferenceEvaluator(model).run(None, feeds, intermediate=True)
    return {
        name: len(numpy_helper.from_array(np.asarray(value)).raw_data)
        for name, value in made.items()
        if name and isinstance(value, np.ndarray | np.generic)
    }
