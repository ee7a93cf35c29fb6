"""If, Loop and Scan."""

import pytest

import memstow
from graphs import execute

BRANCHES = """g (float[256] x, bool c) => (float y) <int64[1] four = {4}, int64[1] three = {3}> {
    a = Neg(x)
    y = If<
        then_branch = t () => (float r) { wide = Tile(a, four)  r = ReduceSum<keepdims = 0>(wide) },
        else_branch = e () => (float r) { wide = Tile(a, three)  r = ReduceMax<keepdims = 0>(wide) }
    >(c) }"""
GROWING = """g (float[4] x, int64 n, bool c) => (float[?] y, float[?, 4] each) {
    a = Neg(x)
    y, each = Loop<body = l (int64 i, bool k, float[?] v) => (bool m, float[?] w, float[4] s) {
        m = Identity(k)  s = Abs(a)  w = Concat<axis = 0>(v, s) }>(n, c, x) }"""


def lives_at(graph, plan, tensor, op):
    """Whether no tensor that `op` writes lies on `tensor`."""
    start, end = plan.offsets[tensor], plan.offsets[tensor] + graph.tensors[tensor]
    return all(
        plan.offsets[name] >= end or plan.offsets[name] + graph.tensors[name] <= start
        for name in op.outputs
    )


@pytest.mark.parametrize("reorder", [False, True])
def test_branches_share_bytes(load_onnx, reorder):
    graph = load_onnx(BRANCHES)
    plan = memstow.plan(graph, reorder=reorder)
    assert 5 * 1024 <= plan.arena_bytes <= 5 * 1024 + 128
    assert execute(graph, plan.order, plan.offsets, plan.arena_bytes) == execute(graph, plan.order)


def test_a_known_condition_leaves_one_branch(load_onnx):
    graph = load_onnx(BRANCHES, c=0)
    assert "ReduceSum" not in {op.op for op in graph.ops}
    assert memstow.plan(graph).arena_bytes == 4 * 1024


def test_branches_of_two_shapes_give_room_for_either(load_onnx):
    graph = load_onnx("""g (float[2, 5] x, bool c) => (float[?, ?] y) { y = If<
        then_branch = t () => (float[?, ?] r) { r = Neg(x) },
        else_branch = e () => (float[?, ?] r) { r = Transpose(x) }>(c) }""")
    assert graph.shapes["y"] == (5, 5)


def test_a_loop_has_room_for_its_last_round(load_onnx):
    graph = load_onnx(GROWING, n=6)
    assert (graph.shapes["y"], graph.shapes["each"]) == ((28,), (6, 4))
    with pytest.raises(
        memstow.FormatError, match=r"Loop node .*keeps growing.*trip count.*--dim n=N"
    ):
        load_onnx(GROWING)


def test_what_a_body_reads_from_outside_lasts_for_every_round(load_onnx):
    graph = load_onnx(GROWING, n=6)
    plan = memstow.plan(graph, reorder=True, nest=True)
    body = [op for op in graph.ops if "/body/" in op.name and not op.alias]
    assert len(body) == 2
    assert all(lives_at(graph, plan, "a", op) for op in body)


def test_a_scan_takes_slices_and_stacks_its_results(load_onnx):
    graph = load_onnx("""g (float[3] h, float[3, 7] x) => (float[?] last, float[?, ?] all) {
        last, all = Scan<num_scan_inputs = 1, scan_input_axes = [1], body =
            b (float[?] s, float[?] row) => (float[?] t, float[?] u) { t = Add(s, row)  u = Neg(t) }
        >(h, x) }""")
    assert (graph.shapes["last"], graph.shapes["all"]) == ((3,), (7, 3))


def test_bodies_nest_sixteen_deep(load_onnx):
    def nested(depth):
        inner = "r0 = Neg(x)"
        for level in range(depth):
            inner = f"""r{level + 1} = If<then_branch = t () => (float[2] r{level}) {{ {inner} }},
                else_branch = e () => (float[2] other) {{ other = Abs(x) }}>(c)"""
        return f"g (float[2] x, bool c) => (float[2] r{depth}) {{ {inner} }}"

    assert load_onnx(nested(16)).tensors["r16"] == 8
    with pytest.raises(memstow.FormatError, match="16 deep"):
        load_onnx(nested(17))


def test_a_branch_that_is_never_taken_names_the_input_that_would_rule_it_out(load_onnx):
    model = """g (float[1, 512] x, int64 sr) => (float[?, ?] y)
        <int64 wide = {16000}, int64[2] halves = {2, 256}> {
        c = Equal(sr, wide)
        y = If<
            then_branch = t () => (float[?, ?] r) { r = Reshape(x, halves) },
            else_branch = e () => (float[?, ?] r) { a = Reshape(x, halves)  r = MatMul(a, x) }
        >(c) }"""
    with pytest.raises(memstow.FormatError, match=r"input .sr.*--dim sr=N"):
        load_onnx(model)
    assert load_onnx(model, sr=16000).shapes["y"] == (2, 256)
