"""No tensor of an ONNX model is planned smaller than a runtime makes it."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import memstow
from example_files import model_bytes
from onnx_models import export_model
from onnx_suite import CLASSIC_NETWORKS, evaluated_bytes, node_tests


def run(text, **feeds):
    return onnxruntime.InferenceSession(model_bytes(text)).run(None, feeds)


def test_onnx_s_node_tests(load_onnx):
    refused, too_small, count, compared = [], [], 0, 0
    for name, model, feeds in node_tests():
        count += 1
        try:
            graph = load_onnx(model)
        except memstow.FormatError:
            refused.append(name)
            continue
        memstow.plan(graph, reorder=True, nest=True, timeout=0)
        try:
            real = evaluated_bytes(model, feeds)
        except Exception:  # The evaluator lacks some ops, and fails in many ways.
            continue
        # A tensor that the graph lacks would count as large enough.
        compared += all(output.name in graph.tensors for output in model.graph.output)
        too_small += [(name, t) for t, size in real.items() if graph.tensors.get(t, size) < size]
    print(f"{count} tests, {count - len(refused)} planned, {compared} compared")
    assert not too_small
    assert len(refused) <= 0.03 * count, refused
    assert compared > 0.9 * count > 1000


def test_the_nine_classic_networks():
    assert len(CLASSIC_NETWORKS) == 9
    for path in CLASSIC_NETWORKS:
        plan = memstow.plan(memstow.load(path))
        assert 0 < plan.arena_bytes <= 1.01 * plan.lower_bound, path.name


@pytest.mark.parametrize(
    "element", sorted(set(helper.get_all_tensor_dtypes()) - {TensorProto.STRING})
)
def test_an_element_is_as_wide_as_onnx_stores_it(load_onnx, element):
    stored = numpy_helper.from_array(np.zeros(13, helper.tensor_dtype_to_np_dtype(element)))
    x = helper.make_tensor_value_info("x", element, [13])
    graph = load_onnx(helper.make_model(helper.make_graph([], "g", [x], [x])))
    assert graph.tensors["x"] == len(stored.raw_data)


@pytest.mark.parametrize("scale", [0.7, 0.3, 0.9, 1.1, 2.3])
def test_resize_rounds_as_the_runtime_does(load_onnx, scale):
    text = f"""g (float[1, n] x) => (float[1, ?] y) <float[2] s = {{1, {scale}}}> {{
        y = Resize(x, "", s) }}"""
    for n in range(10, 700, 30):
        [real] = run(text, x=np.zeros((1, n), np.float32))
        assert real.nbytes <= load_onnx(text, n=n).tensors["y"] <= real.nbytes + 4


@pytest.mark.parametrize(("limit", "step"), [(0.9, 0.3), (0.7, 0.1), (2.1, 0.7), (1.2, 0.4)])
def test_range_rounds_as_the_runtime_does(load_onnx, limit, step):
    text = f"""g () => (float[?] y)
        <float a = {{0}}, float b = {{{limit}}}, float c = {{{step}}}> {{ y = Range(a, b, c) }}"""
    [real] = run(text)
    assert real.nbytes <= load_onnx(text).tensors["y"] <= real.nbytes + 4


@pytest.mark.parametrize(("declared", "size"), [(3, 32), (20, 80)])
def test_the_larger_of_a_declared_and_an_inferred_shape_counts(load_onnx, declared, size):
    graph = load_onnx(f"""g (float[8] x) => (float[8] y) <float[{declared}] a> {{
        a = Neg(x)  y = Add(a, x) }}""")
    assert graph.tensors["a"] == size


@pytest.mark.parametrize(
    ("nodes", "most"),
    [
        ("found = NonZero(x)", 2 * 12 * 8),
        ("found = Unique(x)", 12 * 4),
        ("kept = Greater(x, x)  flat = Reshape(kept, all)  found = Compress(x, flat)", 12 * 4),
        ("found = Slice(x, n, all)", 12 * 4),
        ("found, at = TopK(x, n)", 12 * 4),
    ],
)
def test_a_size_that_depends_on_data_gets_its_upper_bound(load_onnx, nodes, most):
    graph = load_onnx(f"""g (float[3, 4] x, int64[1] n) => (int64 y) <int64[1] all = {{-1}}> {{
        {nodes}  twice = Concat<axis = 0>(found, found)  y = Size(twice) }}""")
    assert (graph.tensors["found"], graph.tensors["twice"]) == (most, 2 * most)


def test_the_user_may_give_such_a_size(load_onnx):
    body = "{ found = NonZero(x)  y = Size(found) }"
    text = f"g (float[9] x) => (int64 y) {body}"
    assert load_onnx(text, **{"found:1": 4}).tensors["found"] == 32
    text = f"g (float[9] x) => (int64 y) <int64[1, most] found> {body}"
    assert load_onnx(text, most=5).tensors["found"] == 40


def test_a_refusal_lists_all_that_is_missing(load_onnx):
    text = """g (float[b] x, float[2] w, int64[1] n, int64[1] m) => (float y) {
        p = ConstantOfShape(n)  q = ConstantOfShape(m)  r = local.Mystery(w)
        y = Sum(p, q, r, x) }"""
    with pytest.raises(memstow.FormatError) as caught:
        load_onnx(text)
    for missing in ("'b'", "'p:0'", "'q:0'", "Mystery"):
        assert missing in str(caught.value)
    assert (
        load_onnx("g (int64[1] n) => (float[?] p) { p = ConstantOfShape(n) }", n=7).tensors["p"]
        == 28
    )


def test_a_real_signal_needs_no_last_axis(load_onnx):
    text = """g (float[1, 200] x) => (float[?, ?, ?, ?] y) <int64 hop = {5}, int64 n = {20}> {
        y = STFT<onesided = 1>(x, hop, "", n) }"""
    assert load_onnx(text).shapes["y"] == run(text, x=np.ones((1, 200), np.float32))[0].shape


@pytest.mark.parametrize("architecture", ["bert", "resnet"])
def test_a_graph_that_onnxruntime_has_fused(tmp_path, architecture):
    export_model(architecture, tmp_path / "plain.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "plain.onnx", options)
    graph = memstow.load(tmp_path / "fused.onnx", {"batch": 3, "size": 40})

    model = onnx.load(tmp_path / "fused.onnx")
    assert any(node.domain.startswith("com.microsoft") for node in model.graph.node)
    made = [name for node in model.graph.node for name in node.output if name]
    model.graph.output.extend(
        helper.make_empty_tensor_value_info(n) for n in made if n not in graph.outputs
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    real = session.run(made, {"x": np.ones(graph.shapes["x"], graph.dtypes["x"])})
    assert [graph.tensors[name] for name in made] == [array.nbytes for array in real]
