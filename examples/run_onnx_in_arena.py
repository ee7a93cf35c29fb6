"""A small ONNX runtime that keeps every intermediate tensor in one arena planned by memstow.

It borrows onnxruntime's kernels, one node at a time, and has each write straight into the arena.
Then it compares the outputs with onnxruntime's run of the whole model.

    python examples/run_onnx_in_arena.py model.onnx batch_size=2 sequence_length=16
"""

import sys
from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import memstow

Arrays = Mapping[str, np.ndarray]


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def run_node(model: onnx.ModelProto, node: onnx.NodeProto, op: memstow.Op, arrays: Arrays) -> None:
    """Runs one kernel, from and into the given arrays."""

    def declare(name: str) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(arrays[name].dtype)
        return helper.make_tensor_value_info(name, element, arrays[name].shape)

    inputs = list(dict.fromkeys(op.inputs))
    graph = helper.make_graph([node], op.name, [*map(declare, inputs)], [*map(declare, op.outputs)])
    session = open_session(
        helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    )
    binding = session.io_binding()
    for bind, names in ((binding.bind_input, inputs), (binding.bind_output, op.outputs)):
        for name in names:
            array = arrays[name]
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)


def run_in_arena(
    model: onnx.ModelProto, graph: memstow.Graph, plan: memstow.Plan, feeds: Arrays
) -> Arrays:
    # The caller owns the inputs, the weights and the external tensors. The rest are in the arena.
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    arrays.update(feeds)
    for name in graph.external:
        arrays[name] = np.empty(graph.shapes[name], graph.dtypes[name])
    for name, view in memstow.allocator("heap").bind(plan).items():
        arrays[name] = np.from_dlpack(view)

    ops = {op.name: op for op in graph.ops}
    writers = {name: node for node in model.graph.node for name in node.output}
    for op in (ops[name] for name in plan.order):
        for source, result in op.alias:
            arrays[result] = arrays[source].reshape(graph.shapes[result])
        if not op.alias:
            run_node(model, writers[op.outputs[0]], op, arrays)
    return {name: arrays[name] for name in graph.outputs}


def main(path: str, *settings: str) -> None:
    dims = {name: int(value) for name, value in (setting.rsplit("=", 1) for setting in settings)}
    graph = memstow.load(path, dims)
    assert isinstance(graph, memstow.Graph)
    plan = memstow.plan(graph, reorder=True)
    print(plan)

    model = onnx.load(path)
    whole_model = open_session(model)
    random = np.random.default_rng(0)
    feeds = {
        # Whole-number inputs come out as 0 or 1, which suits tokens and masks.
        entry.name: random.uniform(0, 2, graph.shapes[entry.name]).astype(graph.dtypes[entry.name])
        for entry in whole_model.get_inputs()
    }
    outputs = run_in_arena(model, graph, plan, feeds)
    for name, expected in zip(graph.outputs, whole_model.run(graph.outputs, feeds), strict=True):
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-5)
        print(f"{name} matches onnxruntime")


if __name__ == "__main__":
    main(*sys.argv[1:])
