"""The scheduler and its checker, on graphs that know no framework."""

import random
from dataclasses import replace

import pytest

from memstow import Graph, Op, PlanError
from memstow.planning._schedule import Rules, Schedule, Scheduler, Step
from memstow.planning._schedule_check import check_schedule


def chain(length):
    """Each backward op reads the input of its forward op."""
    ops = [Op(f"f{i}", "", [f"a{i}"], [f"a{i + 1}"]) for i in range(length)]
    ops.append(Op("turn", "", [], [f"g{length}"]))
    ops += [Op(f"b{i}", "", [f"g{i + 1}", f"a{i}"], [f"g{i}"]) for i in reversed(range(length))]
    ops.append(Op("end", "", ["g0"]))
    sizes = {f"{kind}{i}": 100 for kind in "ag" for i in range(length + 1)}
    rules = Rules({op.name: op for op in ops if op.name[0] in "fb"}, "turn")
    return Graph(sizes, ops, inputs=["a0"]), rules


def random_training_graph(chance):
    sizes, ops, remat_ops, effects = {"x": 8}, [], {}, []
    count = chance.randint(4, 24)
    for index in range(count):
        if index == count // 2:
            ops.append(Op("turn", "", [chance.choice(list(sizes))]))
        inputs = [*chance.sample(list(sizes)[-3:], 1), chance.choice(list(sizes))]
        outputs = [f"t{index}.{i}" for i in range(chance.choice((1, 1, 2)))]
        sizes |= {name: chance.choice((8, 8, 8, 50)) for name in outputs}
        inplace = [(name, outputs[0]) for name in inputs if sizes[name] == sizes[outputs[0]]]
        op = Op(f"n{index}", f"kind{index}", inputs, outputs, inplace=inplace)
        if chance.random() < 0.75:
            remat_ops[op.name] = op
        else:
            if chance.random() < 0.5:
                remat_ops[op.name] = replace(op, name=f"{op.name} again")
            op = replace(op, after=effects[-1:])
            effects.append(op.name)
        ops.append(op)
    ops.append(Op("end", "", list(sizes)[-2:]))
    remakeable = [name for op in remat_ops.values() for name in op.outputs]
    forgotten = {name for name in remakeable if chance.random() < 0.2}
    return Graph(sizes, ops, inputs=["x"]), Rules(remat_ops, "turn", forgotten)


def execute(steps):
    """Returns what the last op reads. An overwritten tensor is gone."""
    memory = {"x": 1, "a0": 1}
    for op, overwrites in steps:
        read = tuple(memory[name] for name in op.inputs)
        memory.pop(overwrites, None)
        memory |= {name: hash((op.op, name, read)) for name in op.outputs}
    return read


@pytest.mark.parametrize("seed", range(40))
def test_every_schedule_computes_the_same_and_every_budget_from_the_least_is_met(seed):
    chance = random.Random(seed)
    graph, rules = random_training_graph(chance)
    scheduler = Scheduler(graph, rules)

    def within(budget):
        return scheduler.within(budget, {op.name: chance.random() for op in graph.ops})

    listed, reordered, least = scheduler.as_listed(), scheduler.reordered(), within(0)
    budget = chance.randint(least.peak_bytes, listed.peak_bytes)
    fitted = within(budget)
    assert within(0).peak_bytes == least.peak_bytes <= reordered.peak_bytes <= listed.peak_bytes
    assert fitted.peak_bytes <= budget
    assert scheduler.like(fitted) == fitted
    for schedule in (listed, reordered, least, fitted):
        check_schedule(graph, rules, schedule)
        assert execute(schedule.steps) == execute((op, None) for op in graph.ops)


def test_reordering_alone_often_lowers_the_peak():
    schedulers = [Scheduler(*random_training_graph(random.Random(seed))) for seed in range(40)]
    assert sum(s.reordered().peak_bytes < s.as_listed().peak_bytes for s in schedulers) >= 10


def test_a_chain_fits_in_twice_the_root_of_its_length_for_one_more_forward_pass():
    graph, rules = chain(100)
    schedule = Scheduler(graph, rules).within(20 * 100, {op.name: 1 for op in graph.ops})
    assert schedule.peak_bytes <= 20 * 100
    assert len(schedule.steps) <= len(graph.ops) + 100


def test_the_cheap_ops_are_the_ones_repeated():
    graph, rules = chain(20)
    seconds = {f"f{index}": 1 if index % 2 else 50 for index in range(20)}
    names = [op.name for op, _ in Scheduler(graph, rules).within(1500, seconds).steps]
    assert {seconds[name] for name in names if names.count(name) > 1} == {1}


def test_thousands_of_equal_tensors_can_still_be_recomputed():
    graph, rules = chain(4200)
    scheduler = Scheduler(graph, rules)
    budget = scheduler.as_listed().peak_bytes - 500
    assert scheduler.within(budget, {}).peak_bytes <= budget


DRAW = Op("draw", "", [], ["a"])
SCALE = Op("scale", "", ["a"], ["b"], inplace=[("a", "b")], after=["draw"])
TURN = Op("turn", "", ["b"])
USE = Op("use", "", ["a", "b"], ["c"], inplace=[("b", "c")])
END = Op("end", "", ["c"])


@pytest.mark.parametrize(
    ("ops", "overwrites", "forgotten", "message"),
    [
        ([DRAW, SCALE, TURN, USE, END], {}, [], "peak is 3 bytes"),
        ([DRAW, SCALE, TURN, USE, END], {"scale": "a"}, [], "reads a, which is not there"),
        ([DRAW, SCALE, TURN, USE, END], {}, ["a"], "reads a, which is not there"),
        ([DRAW, SCALE, TURN, USE, END], {"use": "b"}, [], "the caller's"),
        ([DRAW, SCALE, TURN, USE, END], {"use": "a"}, [], "cannot work in place"),
        ([SCALE, DRAW, TURN, USE, END], {}, [], "runs before draw"),
        ([DRAW, SCALE, DRAW, TURN, USE, END], {}, [], "runs 2 times"),
        ([DRAW, SCALE, USE, END, TURN], {}, [], "must run last"),
        ([Op("other"), END], {}, [], "not an op of this graph"),
    ],
)
def test_the_checker_names_each_fault(ops, overwrites, forgotten, message):
    graph = Graph(dict.fromkeys("abc", 1), [DRAW, SCALE, TURN, USE, END])
    schedule = Schedule([Step(op, overwrites.get(op.name)) for op in ops], 2)
    with pytest.raises(PlanError, match=message):
        check_schedule(graph, Rules({}, "turn", forgotten), schedule)


def test_a_deep_chain_is_lowered_as_far_and_serves_as_a_start_for_other_sizes():
    graph, rules = chain(600)
    seconds = {op.name: 1 for op in graph.ops}
    fitted = Scheduler(graph, rules).within(60 * 100, seconds)
    assert fitted.peak_bytes <= 60 * 100
    assert len(fitted.steps) <= len(graph.ops) + 600
    larger = replace(graph, tensors={name: 3 * size for name, size in graph.tensors.items()})
    scheduler = Scheduler(larger, rules)
    improved = scheduler.improved(scheduler.like(fitted), seconds)
    assert improved.peak_bytes < 0.8 * 3 * fitted.peak_bytes
    for sized, schedule in ((graph, fitted), (larger, improved)):
        check_schedule(sized, rules, schedule)
        assert execute(schedule.steps) == execute((op, None) for op in graph.ops)
