import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

import memstow
from example_files import HEADER, HEADS, model_bytes
from examples.run_onnx_in_arena import run_node
from memstow.formats._onnx import sharing
from onnx_models import export_model
from processes import ROOT, succeed


def test_computed_shapes_aliases_and_in_place(load_onnx):
    graph = load_onnx(HEADS, batch=3, length=5)
    assert (graph.shapes["c"], graph.dtypes["lead"]) == ((3, 5, 2, 4), "int64")
    offsets = memstow.plan(graph).offsets
    assert offsets["a"] == offsets["b"] == offsets["c"] == offsets["y"] != offsets["z"]
    assert not {"x", "bias", "tail"} & offsets.keys()


def test_missing_dimensions_are_all_listed(load_onnx):
    with pytest.raises(memstow.FormatError, match=r"--dim.*'batch' \(axis 0 of 'x'\), 'length'"):
        load_onnx(HEADS)


def test_unnamed_and_computed_dimensions(load_onnx):
    text = 'g (float[?, "past + 1"] x) => (float[?, ?] y) { y = Neg(x) }'
    with pytest.raises(memstow.FormatError, match=r"'x:0'.*'past'"):
        load_onnx(text)
    assert load_onnx(text, past=9, **{"x:0": 2}).tensors["y"] == 80


def test_a_broadcast_view_of_the_input_rules_out_in_place(load_onnx):
    graph = load_onnx("""g (float[4, 1] x) => (float[4, 4] y) <int64[2] s = {1, 4}> {
        a = Neg(x)  row = Reshape(a, s)  y = Add(a, row) }""")
    assert not graph.ops[-1].inplace
    graph = load_onnx("""g (float[4, 4] x, float[4] row) => (float[4, 4] y) {
        a = Neg(x)  y = Add(a, row) }""")
    assert list(graph.ops[-1].inplace) == [("a", "y")]


@pytest.mark.parametrize("kind", sorted(sharing._ELEMENTWISE | sharing._NORMALISING))
def test_onnxruntime_s_kernel_is_right_in_place(kind):
    chance, shape = np.random.default_rng(0), (3, 50, 50)
    dtype = (
        bool if kind in ("And", "Not", "Or", "Xor") else np.uint32 if "Bit" in kind else np.float32
    )
    count = onnx.defs.get_schema(kind, 18).min_input
    arrays = {
        f"in{i}": chance.uniform(-2 * (dtype is np.float32), 2, shape).astype(dtype)
        for i in range(count)
    }
    if dtype is bool or kind == "Where":
        arrays["in0"] = chance.random(shape) < 0.5
    if kind.endswith("Normalization"):
        arrays |= {f"in{i}": chance.random(50, np.float32) for i in range(1, count)}
    attributes = {"BitShift": {"direction": "LEFT"}, "Mod": {"fmod": 1}}.get(kind, {})
    node = onnx.helper.make_node(kind, list(arrays), ["out"], **attributes)
    op, model = memstow.Op("n", kind, node.input, node.output), onnx.load_from_string(model_bytes())
    expected = np.empty(shape, dtype)
    run_node(model, node, op, arrays | {"out": expected})
    overwritable = [n for n, a in arrays.items() if (a.shape, a.dtype) == (shape, expected.dtype)]
    assert overwritable
    for name in overwritable:
        shared = arrays[name].copy()
        run_node(model, node, op, arrays | {name: shared, "out": shared})
        np.testing.assert_array_equal(shared, expected)


def test_local_functions_are_inlined(load_onnx):
    graph = load_onnx("""g (float[16] x) => (float[16] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["" : 18]> Twice (a) => (c) { b = Neg(a)  c = Abs(b) }""")
    assert [op.op for op in graph.ops] == ["Neg", "Abs"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("a = Neg(y)  y = Neg(a)", "cycle"),
        ("y = Neg(ghost)", "unknown tensor 'ghost'"),
        ("s = Constant<value_ints = [3]>()  y = Add(x, s)", "Add node"),
    ],
)
def test_what_cannot_be_planned_is_named(load_onnx, body, named):
    with pytest.raises(memstow.FormatError, match=named):
        load_onnx(f"g (float[2] x, bool c) => (float[2] y) {{ {body} }}")


def test_external_weights_need_not_exist(tmp_path):
    model = onnx.parser.parse_model(
        HEADER + "g (float[2, 64] x) => (float[2, 99] y) { y = MatMul(x, w) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(np.ones((64, 99), np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    assert memstow.plan(memstow.load(tmp_path / "m.onnx"), alignment=1).arena_bytes == 2 * 99 * 4


@pytest.mark.parametrize("architecture", ["bert", "resnet"])
def test_the_example_runs_a_real_model_in_the_arena(tmp_path, architecture):
    export_model(architecture, tmp_path / "model.onnx")
    script = ROOT / "examples" / "run_onnx_in_arena.py"
    result = succeed(sys.executable, script, tmp_path / "model.onnx", "batch=3", "size=40")
    assert result.stdout.endswith("matches onnxruntime\n")
