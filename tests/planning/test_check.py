"""The validator, against plans that were broken on purpose."""

import dataclasses
import itertools
import random

import pytest

import memstow
from graphs import chain, execute, random_graph
from memstow import Buffer, Graph, Op


def is_accepted(source, plan):
    try:
        memstow.check(source, plan)
    except memstow.PlanError:
        return False
    return True


def test_every_change_that_corrupts_a_value_is_rejected():
    chance, corrupting, accepted = random.Random(5), 0, 0
    for _ in range(150):
        graph = random_graph(chance, 12, sizes=(8, 8, 16))
        plan = memstow.plan(graph, alignment=1)
        expected = execute(graph, plan.order)
        for name in plan.offsets:
            offset = chance.randrange(0, plan.arena_bytes - graph.tensors[name] + 1, 4)
            broken = dataclasses.replace(plan, offsets=plan.offsets | {name: offset})
            runs_right = execute(graph, plan.order, broken.offsets, plan.arena_bytes) == expected
            assert runs_right or not is_accepted(graph, broken)
            corrupting += not runs_right
            accepted += offset != plan.offsets[name] and is_accepted(graph, broken)
    assert corrupting > 500
    assert accepted > 100


def test_traces_agree_with_a_pairwise_check():
    chance, verdicts = random.Random(6), []
    for _ in range(500):
        lowers = [chance.randrange(8) for _ in range(5)]
        trace = memstow.Trace(
            [Buffer(chance.randrange(5), t, t + chance.randint(1, 4)) for t in lowers]
        )
        offsets = {buffer.name: chance.randrange(12) for buffer in trace.buffers}
        cells = [
            set(
                itertools.product(
                    range(b.lower, b.upper), range(offsets[b.name], offsets[b.name] + b.size)
                )
            )
            for b in trace.buffers
        ]
        plan = dataclasses.replace(
            memstow.plan(trace, alignment=1), offsets=offsets, arena_bytes=20
        )
        verdicts.append(not any(a & b for a, b in itertools.combinations(cells, 2)))
        assert is_accepted(trace, plan) == verdicts[-1]
    assert 100 < sum(verdicts) < 400


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"offsets": {"t0": 0, "t1": 0, "t2": 64}}, "'t0' .* and 't1' .* collide at op 'n1'"),
        ({"offsets": {"t0": 0, "t1": 64}}, "no offset for 't2'"),
        ({"offsets": {"t0": 0, "t1": 64, "t2": 0, "x": 0}}, "caller: 'x'"),
        ({"offsets": {"t0": -64, "t1": 64, "t2": 0}}, "'t0' .* outside"),
        ({"offsets": {"t0": 0, "t1": 65, "t2": 0}, "arena_bytes": 999}, "'t1' .* not aligned"),
        ({"arena_bytes": 127}, "outside the arena"),
        ({"order": ["n1", "n0", "n2"]}, "'n1' runs before 'n0'"),
        ({"order": ["n0", "n1"]}, "leaves out 'n2'"),
        ({"order": ["n0", "n1", "n2", "n2"]}, "repeats 'n2'"),
        ({"order": ["n0", "n1", "n2", "n9"]}, "unknown ops: 'n9'"),
    ],
)
def test_each_fault_is_named(change, named):
    graph = chain([64, 64, 64])
    with pytest.raises(memstow.PlanError, match=named):
        memstow.check(graph, dataclasses.replace(memstow.plan(graph), **change))


@pytest.mark.parametrize(
    ("order", "offsets", "safe"),
    [
        ("make view read act", {"a": 0, "v": 0, "r": 16, "b": 0}, True),
        ("make view act read", {"a": 0, "v": 0, "r": 16, "b": 0}, False),
        ("make view read act", {"a": 0, "v": 0, "r": 16, "b": 4}, False),
        ("make view read act", {"a": 0, "v": 8, "r": 16, "b": 0}, False),
    ],
)
def test_in_place_needs_the_last_reader_of_every_alias_and_the_same_offset(order, offsets, safe):
    ops = [
        Op("make", "", [], ["a"]),
        Op("view", "", ["a"], ["v"], alias=[("a", "v")]),
        Op("read", "", ["v"], ["r"]),
        Op("act", "", ["a"], ["b"], inplace=[("a", "b")]),
    ]
    graph = Graph(dict.fromkeys("avrb", 8), ops, outputs=["b", "r"])
    plan = memstow.plan(graph, alignment=1)
    changed = dataclasses.replace(plan, order=order.split(), offsets=offsets, arena_bytes=24)
    assert is_accepted(graph, changed) == safe


def test_in_place_is_refused_while_another_view_is_read():
    ops = [
        Op("make", "", [], ["a"]),
        Op("transpose", "", ["a"], ["t"], alias=[("a", "t")]),
        Op("add", "", ["a", "t"], ["y"], inplace=[("a", "y")]),
    ]
    graph = Graph(dict.fromkeys("aty", 64), ops)
    shared = dataclasses.replace(memstow.plan(graph), offsets=dict.fromkeys("aty", 0))
    assert not is_accepted(graph, shared)


def test_slots_must_agree_with_the_offsets():
    graph = chain([64, 64])
    plan = memstow.plan(graph, strategy="slots")
    for change in ({"slots": {"t0": 0, "t1": 0}}, {"slot_bytes": [64, 1]}):
        assert not is_accepted(graph, dataclasses.replace(plan, **change))


def test_buckets_of_one_name_are_not_guessed_between(tmp_path):
    graphs = {1: chain([64, 64]), 8: chain([512, 512])}
    memstow.save_plan(memstow.plan_buckets(graphs), tmp_path / "plan.json")
    memstow.check(graphs[8], tmp_path / "plan.json", bucket=8)
    with pytest.raises(memstow.FormatError, match="choose one of its buckets"):
        memstow.check(graphs[8], tmp_path / "plan.json")


def test_a_faulty_packer_never_reaches_the_user(monkeypatch):
    monkeypatch.setattr("memstow._core.pack", lambda sizes, *_: ([0] * len(sizes), 64, 64, True))
    with pytest.raises(memstow.PlanError):
        memstow.plan(chain([64, 64]))
    with pytest.raises(memstow.PlanError):
        memstow.pack([Buffer(8, 0, 2), Buffer(8, 1, 3)])
