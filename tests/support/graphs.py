"""Random graphs, and plain models of running one, to hold the planner against."""

import hashlib
import itertools

from memstow import Graph, Op


def random_graph(chance, op_count, sizes=(8, 8, 8, 16, 40, 0)):
    tensors, ops, external = {"x": 8, "w": 16}, [], []
    for index in range(op_count):
        known = list(tensors)
        inputs = chance.choices(
            known[-6:] if chance.random() < 0.7 else known, k=chance.randint(0, 3)
        )
        outputs = [f"t{index}.{i}" for i in range(chance.choice((1, 1, 1, 2, 3)))]
        alias, inplace = [], []
        for name in outputs:
            tensors[name] = chance.choice(sizes)
            if inputs and chance.random() < 0.2:
                alias.append((chance.choice(inputs), name))
                tensors[name] = tensors[alias[-1][0]]
            elif chance.random() < 0.08:
                external.append(name)
            else:
                fitting = [source for source in inputs if tensors[source] == tensors[name]]
                inplace += [(source, name) for source in fitting if chance.random() < 0.8]
        after = [op.name for op in ops if chance.random() < 0.03]
        ops.append(
            Op(f"n{index}", "Mix", inputs, outputs, inplace=inplace, alias=alias, after=after)
        )
    returned = chance.sample(list(tensors), chance.randint(1, 2))
    return Graph(
        tensors, ops, inputs=["x", "w"], external=external, outputs=returned, name="random"
    )


def execute(graph, order, offsets=None, arena_bytes=0):
    """Returns all that each op read, and the outputs. With no offsets, nothing is shared.

    An op first scribbles on each output that it has no leave to write in place, as a kernel may.
    """
    arena = memoryview(bytearray(arena_bytes))
    views = {name: memoryview(bytearray(value(name, graph.tensors[name]))) for name in graph.inputs}
    ops, seen = {op.name: op for op in graph.ops}, {}
    for op in (ops[name] for name in order):
        aliases = {result: source for source, result in op.alias}
        for name in op.outputs:
            size = graph.tensors[name]
            if offsets is not None and name in offsets:
                views[name] = arena[offsets[name] : offsets[name] + size]
            else:
                views[name] = (
                    views[aliases[name]] if name in aliases else memoryview(bytearray(size))
                )
        written = [name for name in op.outputs if name not in aliases]
        for name in written:
            in_place = any(
                result == name and offsets and offsets.get(source, -1) == offsets.get(name)
                for source, result in op.inplace
            )
            if not in_place:
                views[name][:] = b"?" * graph.tensors[name]
        seen[op.name] = [bytes(views[name]) for name in op.inputs]
        for name in written:
            views[name][:] = value((name, seen[op.name]), graph.tensors[name])
    return seen, {
        name: bytes(views[name]) for name in (*graph.outputs, *graph.external, *graph.inputs)
    }


def value(seed, size):
    return hashlib.shake_128(repr(seed).encode()).digest(size)


def all_orders(graph, done=()):
    if len(done) == len(graph.ops):
        yield done
    ready = {*graph.inputs, *(name for op in done for name in op.outputs)}
    finished = {op.name for op in done}
    for op in graph.ops:
        if (
            op.name not in finished
            and ready.issuperset(op.inputs)
            and finished.issuperset(op.after)
        ):
            yield from all_orders(graph, (*done, op))


def peak_of_order(graph, ops):
    """Live bytes at their highest, trying every choice of in-place pairs."""
    owner = {}
    for op in ops:
        aliases = {result: source for source, result in op.alias}
        for name in op.outputs:
            is_callers = name in graph.external
            owner[name] = (
                owner.get(aliases[name]) if name in aliases else None if is_callers else name
            )
    peak, made = 0, set()
    for step, op in enumerate(ops):
        needed_later = {owner.get(n) for later in ops[step + 1 :] for n in later.inputs}
        needed_later |= {owner.get(name) for name in graph.outputs}
        made |= {owner[name] for name in op.outputs}
        live = made & (needed_later | {owner.get(n) for n in (*op.inputs, *op.outputs)}) - {None}
        pairs = {
            (owner[source], result)
            for source, result in op.inplace
            if owner.get(source) not in {None, *needed_later, *(owner.get(s) for s, _ in op.alias)}
            and all((n, result) in op.inplace for n in op.inputs if owner.get(n) == owner[source])
        }
        saving = max(
            sum(graph.tensors[result] for _, result in chosen)
            for count in range(4)
            for chosen in itertools.combinations(pairs, count)
            if len({name for pair in chosen for name in pair}) == 2 * count
        )
        peak = max(peak, sum(graph.tensors[name] for name in live) - saving)
    return peak


def chain(sizes, name="chain"):
    tensors = {"x": 8} | {f"t{i}": size for i, size in enumerate(sizes)}
    names = list(tensors)
    ops = [Op(f"n{i}", "Step", [a], [b]) for i, (a, b) in enumerate(itertools.pairwise(names))]
    return Graph(tensors, ops, inputs=["x"], outputs=names[-1:], name=name)
