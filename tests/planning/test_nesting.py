"""Parts that lie inside a concatenation's result, or inside a split's input."""

import dataclasses
import json
import random
from itertools import accumulate

import pytest

import memstow
from example_files import model_bytes
from graphs import value
from memstow import Graph, Op


def random_graph(chance, op_count):
    tensors, ops = {"x": 16}, []
    for index in range(op_count):
        known, name = list(tensors)[-6:], f"t{index}"
        kind = chance.choice(["Concat", "Split", "Mix", "Mix", "Same", "View"])
        inputs = chance.choices(known, k=chance.randint(1, 3) if kind in ("Concat", "Mix") else 1)
        size, outputs, extra = tensors[inputs[0]], [name], {}
        if kind == "Concat":
            *starts, tensors[name] = accumulate((tensors[each] for each in inputs), initial=0)
            extra["lies_within"] = [
                (part, name, at) for part, at in zip(inputs, starts, strict=True)
            ]
        elif kind == "Split":
            cut, outputs = 8 * chance.randint(0, size // 8), [name, name + "b"]
            tensors |= dict(zip(outputs, (cut, size - cut), strict=True))
            extra["lies_within"] = [(name, inputs[0], 0), (outputs[1], inputs[0], cut)]
        elif kind == "Mix":
            tensors[name] = chance.choice((8, 16, 32))
        else:
            tensors[name] = size
            extra["inplace" if kind == "Same" else "alias"] = [(inputs[0], name)]
        ops.append(Op(f"n{index}", kind, inputs, outputs, **extra))
    return Graph(tensors, ops, inputs=["x"], outputs=chance.sample(list(tensors), 2))


def execute(graph, order, plan=None):
    """Returns all that each op read, and the outputs. A part that is in place is not copied."""
    offsets, arena = (plan.offsets, memoryview(bytearray(plan.arena_bytes))) if plan else ({}, None)
    views, seen = {"x": memoryview(bytearray(value("x", 16)))}, {}
    ops = {op.name: op for op in graph.ops}
    for op in (ops[name] for name in order):
        seen[op.name] = [bytes(views[name]) for name in op.inputs]
        for name in op.outputs:
            size, start = graph.tensors[name], offsets.get(name)
            own = memoryview(bytearray(size)) if start is None else arena[start : start + size]
            views[name] = views[op.inputs[0]] if op.alias else own
        for part, whole, at in op.lies_within:
            stretch = views[whole][at : at + graph.tensors[part]]
            target, source = (stretch, views[part]) if op.op == "Concat" else (views[part], stretch)
            if part not in offsets or offsets[part] - at != offsets.get(whole):
                target[:] = b"?" * len(target)
                target[:] = source
        if op.op in ("Mix", "Same"):
            views[op.outputs[0]][:] = value((op.name, seen[op.name]), size)
    return seen, [bytes(views[name]) for name in graph.outputs]


def test_nested_plans_compute_the_same_and_are_never_larger():
    chance, savings = random.Random(0), 0
    for _ in range(400):
        graph, reorder = random_graph(chance, chance.randint(2, 14)), chance.random() < 0.5
        plain, plan = (memstow.plan(graph, reorder, alignment=8, nest=n) for n in (False, True))
        assert execute(graph, plan.order, plan) == execute(graph, plan.order)
        assert plan.arena_bytes <= plain.arena_bytes
        savings += plan.arena_bytes < plain.arena_bytes
    assert savings > 100


def test_the_validator_passes_no_plan_that_computes_wrongly():
    chance, passed, failed = random.Random(1), 0, 0
    for _ in range(1500):
        graph = random_graph(chance, chance.randint(2, 7))
        plan = memstow.plan(graph, alignment=8, nest=True)
        parts = [p for op in graph.ops for p in op.lies_within if {*p[:2]} <= plan.offsets.keys()]
        if not parts:
            continue
        # The plan is changed to nest a part that the planner may have had a reason to leave out.
        part, whole, at = chance.choice(parts)
        old, new = plan.offsets[part], plan.offsets[whole] + at
        offsets = {
            name: new if (start, graph.tensors[name]) == (old, graph.tensors[part]) else start
            for name, start in plan.offsets.items()
        }
        changed = dataclasses.replace(plan, offsets=offsets)
        try:
            memstow.check(graph, changed)
        except memstow.PlanError:
            failed += 1
        else:
            passed += 1
            assert execute(graph, plan.order, changed) == execute(graph, plan.order)
    assert min(passed, failed) > 100


JOINED = """g (float[1, 64] x) => (float y) <int64[2] sizes = {32, 96}> {
    a = Neg(x)  b = Abs(x)  c = Concat<axis = 1>(a, b)
    d, e = Split<axis = 1>(c, sizes)  f = ReduceSum(d)  g = ReduceSum(e)  y = Add(f, g) }"""


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_a_nested_plan_is_saved_and_checked(tmp_path, suffix):
    (tmp_path / "model").write_bytes(model_bytes(JOINED))
    graph = memstow.load(tmp_path / "model")
    plan = memstow.plan(graph, nest=True)
    assert [plan.offsets[name] - plan.offsets["c"] for name in "abde"] == [0, 256, 0, 128]
    assert plan.arena_bytes < memstow.plan(graph).arena_bytes == 1024
    memstow.save_plan(plan, tmp_path / f"plan.{suffix}")
    memstow.check(graph, tmp_path / f"plan.{suffix}")
    if suffix == "json":
        saved = json.loads((tmp_path / "plan.json").read_text())
        assert [saved[key]["e"] for key in ("sizes", "shapes", "dtypes")] == [
            384,
            [1, 96],
            "float32",
        ]


def test_the_summary_lists_a_nest_under_the_name_of_its_whole():
    parts = [Op(name, "make", ["x"], [name]) for name in "ab"]
    join = Op("join", "cat", ["a", "b"], ["c"], lies_within=[("a", "c", 0), ("b", "c", 256)])
    graph = Graph(
        {"x": 64, "a": 256, "b": 256, "c": 512}, [*parts, join], inputs=["x"], outputs=["c"]
    )
    assert str(memstow.plan(graph, nest=True)).splitlines()[-1].split() == [
        "512",
        "B",
        "c",
        "(cat)",
    ]
