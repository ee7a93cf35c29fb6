import itertools
import random
from collections import Counter

import pytest

import memstow
from graphs import all_orders, chain, execute, peak_of_order, random_graph
from memstow import Buffer, Graph, Op


def assert_runs_right(graph, plan, arena_bytes=None):
    # `execute` gives a tensor with no offset its own bytes, where nothing can go wrong.
    aliases = {result for op in graph.ops for _, result in op.alias}
    made = {name for op in graph.ops for name in op.outputs}
    assert made - aliases - set(graph.external) <= plan.offsets.keys()
    expected = execute(graph, [op.name for op in graph.ops])
    assert execute(graph, plan.order, plan.offsets, arena_bytes or plan.arena_bytes) == expected


@pytest.mark.parametrize("strategy", ["offsets", "slots"])
@pytest.mark.parametrize("reorder", [False, True])
def test_the_arena_gives_the_same_values_as_separate_buffers(reorder, strategy):
    chance = random.Random(1)
    for _ in range(150):
        graph, alignment = random_graph(chance, chance.randint(0, 25)), chance.choice((1, 16))
        plan = memstow.plan(graph, reorder, strategy, alignment)
        assert_runs_right(graph, plan)
        assert all(offset % alignment == 0 for offset in plan.offsets.values())
        assert plan.peak_live_bytes <= plan.lower_bound <= plan.arena_bytes <= plan.unshared_bytes
        assert "Arena" in str(plan)


def test_the_bound_takes_the_best_in_place_choices():
    chance = random.Random(2)
    for _ in range(400):
        graph = random_graph(chance, 10, sizes=(8, 8, 8, 16))
        assert memstow.plan(graph, alignment=1).lower_bound == peak_of_order(graph, graph.ops)


def test_reordering_equals_brute_force():
    chance, gains = random.Random(3), 0
    for _ in range(200):
        graph = random_graph(chance, chance.randint(2, 7), sizes=(8, 8, 16, 24, 100))
        plan = memstow.plan(graph, reorder=True, alignment=1)
        assert plan.lower_bound == min(peak_of_order(graph, ops) for ops in all_orders(graph))
        gains += plan.arena_bytes < memstow.plan(graph, alignment=1).arena_bytes
    assert gains > 50


def test_reordering_a_large_graph_is_safe_and_never_worse():
    for seed in range(3):
        graph = random_graph(random.Random(seed), 300)
        plan = memstow.plan(graph, reorder=True)
        assert plan.arena_bytes < memstow.plan(graph).arena_bytes
        assert_runs_right(graph, plan)


def test_reordering_finishes_one_branch_before_the_next():
    branches = range(200)
    graph = Graph(
        {"x": 1, "y": 1} | {f"big{i}": 1000 for i in branches} | {f"small{i}": 1 for i in branches},
        [Op(f"grow{i}", "", ["x"], [f"big{i}"]) for i in branches]
        + [Op(f"shrink{i}", "", [f"big{i}"], [f"small{i}"]) for i in branches]
        + [Op("join", "", [f"small{i}" for i in branches], ["y"])],
        inputs=["x"],
        outputs=["y"],
    )
    assert memstow.plan(graph, alignment=1).arena_bytes > 200_000
    assert memstow.plan(graph, reorder=True, alignment=1).arena_bytes == 1200


def mxnet_bytes(graph, match_range):
    """MXNet's PlanMemory, for graphs with no aliases."""
    uses = Counter(name for op in graph.ops for name in op.inputs) + Counter(set(graph.outputs))
    sizes, free, block_of = [], [], {}
    for op in graph.ops:
        taken = set()
        for source, result in op.inplace:
            if (
                source in block_of
                and uses[source] == 1
                and uses[result]
                and not taken & {source, result}
            ):
                block_of[result] = block_of.pop(source)
                taken |= {source, result}
        new = [name for name in op.outputs if name not in taken and name not in graph.external]
        for name in sorted(new, key=graph.tensors.get, reverse=True):
            size = graph.tensors[name]
            above = [b for b in free if size <= sizes[b] <= size * match_range]
            below = [b for b in free if size // match_range <= sizes[b] < size]
            if above or below:
                block = (
                    min(above, key=sizes.__getitem__)
                    if above
                    else max(below, key=sizes.__getitem__)
                )
                free.remove(block)
                sizes[block] = max(sizes[block], size)
            else:
                block = len(sizes)
                sizes.append(size)
            block_of[name] = block
        uses.subtract(op.inputs)
        free += [
            block_of.pop(n) for n in (*op.inputs, *op.outputs) if n in block_of and not uses[n]
        ]
    return sum(sizes)


def test_slots_are_whole_buffers_and_never_larger_than_mxnet_s():
    chance, gains = random.Random(4), 0
    for _ in range(200):
        mixed = random_graph(chance, 30, sizes=(8, 8, 30, 100, 100, 700, 3000))
        ops = [Op(op.name, "", op.inputs, op.outputs, inplace=op.inplace) for op in mixed.ops]
        graph = Graph(
            mixed.tensors, ops, inputs=mixed.inputs, external=mixed.external, outputs=mixed.outputs
        )
        plan = memstow.plan(graph, strategy="slots", alignment=1)
        best = min(mxnet_bytes(graph, match_range) for match_range in (1, 2, 4, 8, 16))
        assert plan.arena_bytes == sum(plan.slot_bytes) <= best
        gains += plan.arena_bytes < best
        assert plan.slots.keys() == plan.offsets.keys()
        for name, slot in plan.slots.items():
            assert plan.offsets[name] == sum(plan.slot_bytes[:slot])
            assert graph.tensors[name] <= plan.slot_bytes[slot]
    assert gains > 20


@pytest.mark.parametrize("strategy", ["offsets", "slots"])
def test_buckets_share_one_arena_in_any_order(strategy):
    graphs = {count: random_graph(random.Random(count), count) for count in (10, 20, 40)}
    results = [
        memstow.plan_buckets({key: graphs[key] for key in keys}, strategy=strategy, alignment=8)
        for keys in itertools.permutations(graphs)
    ]
    for buckets in results:
        assert buckets.arena_bytes == results[0].arena_bytes
        assert buckets.plans.keys() == graphs.keys()
        for key, plan in buckets.plans.items():
            assert plan.offsets == results[0].plans[key].offsets
            assert_runs_right(graphs[key], plan, buckets.arena_bytes)
    alone = [memstow.plan(graph, strategy=strategy, alignment=8) for graph in graphs.values()]
    assert results[0].arena_bytes < sum(plan.arena_bytes for plan in alone)
    if strategy == "offsets":
        assert results[0].arena_bytes == max(plan.arena_bytes for plan in alone)


def test_a_value_and_its_copy_get_separate_bytes():
    ops = [Op("f", "", ["x"], ["a"]), Op("copy", "", ["a"], ["b"], inplace=[("a", "b")])]
    graph = Graph(dict.fromkeys("xab", 64), ops, inputs=["x"], outputs=["a", "b"])
    assert sorted(memstow.plan(graph).offsets.values()) == [0, 64]


def test_the_caller_s_tensors_and_their_aliases_have_no_offset():
    ops = [
        Op("view", "", ["x"], ["v"], alias=[("x", "v")]),
        Op("relu", "", ["v"], ["a"], inplace=[("v", "a")]),
        Op("store", "", ["a"], ["g"], alias=[("a", "g")]),
    ]
    graph = Graph(dict.fromkeys("xvag", 64), ops, inputs=["x"], external=["g"])
    assert memstow.plan(graph).offsets == {"a": 0}


def test_slots_with_two_aliases_from_one_op():
    ops = [
        Op("make", "", [], ["a"]),
        Op("split", "", ["a"], ["left", "right"], alias=[("a", "left"), ("a", "right")]),
        Op("first", "", ["left"], ["b"], inplace=[("left", "b")]),
        Op("second", "", ["right", "b"], ["c"]),
    ]
    graph = Graph(dict.fromkeys(["a", "left", "right", "b", "c"], 64), ops, outputs=["c"])
    assert_runs_right(graph, memstow.plan(graph, strategy="slots"))
    assert "Arena" in str(
        memstow.plan_buckets({0: chain([0]), 1: graph}, strategy="slots").plans[0]
    )


def test_in_place_can_be_refused_by_kind():
    ops = [Op("f", "", [], ["a"]), Op("g", "Relu", ["a"], ["b"], inplace=[("a", "b")])]
    graph = Graph(dict.fromkeys("ab", 64), ops)
    variants = graph.without_inplace("Gelu"), graph.without_inplace("Relu"), graph.without_inplace()
    assert [memstow.plan(variant).arena_bytes for variant in variants] == [64, 128, 128]


def test_ops_listed_too_early_wait():
    listed = chain([8, 8, 8])
    graph = Graph(listed.tensors, listed.ops[::-1], inputs=["x"])
    assert memstow.plan(graph).order == ["n0", "n1", "n2"]


def test_the_text_says_where_the_memory_goes():
    text = str(memstow.plan(chain([1024, 8192, 4096, 64], name="net")))
    assert text.splitlines()[0] == "net: 4 ops, 4 planned tensors, aligned to 64"
    for part in ("12,288 bytes  at the bound", "13,376 bytes", "op n2 (Step), step 3"):
        assert part in text
    assert text.index("8.0 KiB  t1") < text.index("4.0 KiB  t2")


def test_a_trace_is_planned_by_name():
    trace = memstow.Trace([Buffer(10, 0, 2, "a"), Buffer(10, 1, 3), Buffer(10, 2, 4, "c")])
    for strategy in ("offsets", "slots"):
        plan = memstow.plan(trace, strategy=strategy)
        assert (plan.arena_bytes, plan.peak_live_bytes, plan.order) == (128, 20, [])
        assert plan.offsets["a"] == plan.offsets["c"] != plan.offsets["1"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: memstow.plan("graph.json"),
        lambda: memstow.plan(chain([1]), strategy="best"),
        lambda: memstow.plan(chain([1, 1]), alignment=2**62),
        lambda: memstow.plan_buckets({}),
        lambda: memstow.plan_buckets([chain([1])]),
        lambda: memstow.Trace([Buffer(1, 0, 1, "a")] * 2),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(memstow.ArgumentError):
        call()
