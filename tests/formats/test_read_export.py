"""Archives from the real torch.export."""

import json
import sys
import zipfile

import pytest
import torch
from torch import nn

import aten_effects
import memstow
from graphs import execute
from processes import succeed


class Tricky(nn.Module):
    """Views, changes through views, copies that look like views, and a mode switch."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        a = self.norm(self.linear(x))
        before = a.sum(0)
        a[:, 4:].mul_(2)
        left, _ = a.chunk(2, dim=1)
        with torch.no_grad():
            scale = left.cos().mean()
        square = a.T @ a
        mixed = square + square.T
        copied = a.T.reshape(-1).to(torch.float64)
        kept = nn.functional.dropout(a.contiguous().flatten(), training=False).float()
        return (mixed * scale).softmax(-1) + before, copied[3:], kept.relu()


def real_model(name):
    import transformers

    if name == "bert":
        config = transformers.BertConfig(vocab_size=9, hidden_size=48, num_hidden_layers=2)
        example = torch.randint(9, (2, 7))
    else:
        config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], embedding_size=8)
        example = torch.randn(2, 3, 32, 32)
    return transformers.AutoModel.from_config(config), example, {"return_dict": False}


def export(path, model, example, keywords=None, decompose=False, **options):
    program = torch.export.export(model.eval(), (example,), keywords, **options)
    program = program.run_decompositions() if decompose else program
    torch.export.save(program, path)
    return program


def storages_in_eager(program, example, keywords):
    """Runs the program, keeping every tensor, to see which really share memory."""
    interpreter = torch.fx.Interpreter(program.module(), garbage_collect_values=False)
    interpreter.run(example, *keywords.values(), enable_io_processing=False)
    return {
        node.name: value.untyped_storage()
        for node, value in interpreter.env.items()
        if isinstance(value, torch.Tensor) and value.numel() and node.op == "call_function"
    }


@pytest.mark.parametrize(
    ("name", "decompose"), [("tricky", False), ("tricky", True), ("bert", False), ("resnet", True)]
)
def test_sizes_and_aliases_are_those_of_eager(tmp_path, name, decompose):
    model, example, keywords = (
        (Tricky(), torch.randn(6, 8), {}) if name == "tricky" else real_model(name)
    )
    program = export(tmp_path / "m.pt2", model, example, keywords, decompose)
    graph = memstow.load(tmp_path / "m.pt2")
    owner = {}
    for op in graph.ops:
        owner.update({result: owner.get(source, source) for source, result in op.alias})
    storages = storages_in_eager(program, example, keywords)
    planned = [name for name in memstow.plan(graph, reorder=True).offsets if name in storages]
    assert len(planned) > 12
    for a in planned:
        assert graph.tensors[a] == storages[a].nbytes(), a
        for b in planned:
            shared = storages[a].data_ptr() == storages[b].data_ptr()
            assert shared == (owner.get(a, a) == owner.get(b, b)), (a, b)


def test_a_change_keeps_its_place_among_the_readers(tmp_path):
    export(tmp_path / "m.pt2", Tricky(), torch.randn(6, 8))
    ops = {op.name: op for op in memstow.load(tmp_path / "m.pt2").ops}
    assert "sum_1" in ops["mul_"].after
    assert "mul_" in ops["matmul"].after
    # square + square.T must not be written over square.
    graph = memstow.load(tmp_path / "m.pt2")
    offsets = memstow.plan(graph).offsets
    assert offsets["add"] != offsets["matmul"]
    assert offsets["add"] == offsets["mul"] == offsets["softmax"]


def test_dynamic_shapes_with_no_torch_imported(tmp_path):
    batch = torch.export.Dim("batch", max=64)
    export(tmp_path / "m.pt2", Tricky(), torch.randn(6, 8), dynamic_shapes=[{0: batch}])
    with pytest.raises(memstow.FormatError, match=r"'s\d+' \(axis 0 of 'x'\)") as caught:
        memstow.load(tmp_path / "m.pt2")
    symbol = str(caught.value).split("'")[1]
    with pytest.raises(memstow.FormatError, match="outside the range"):
        memstow.load(tmp_path / "m.pt2", {symbol: 65})
    program = (
        "import sys, memstow; sys.modules['torch'] = sys.modules['numpy'] = None\n"
        f"graph = memstow.load(sys.argv[1], {{'{symbol}': 50}})\n"
        "print(graph.tensors['linear'], graph.tensors['to'], memstow.plan(graph).optimal)"
    )
    assert succeed(sys.executable, "-c", program, tmp_path / "m.pt2").stdout == "1600 3200 True\n"


def test_a_number_read_from_a_tensor_orders_its_users(tmp_path):
    class Scaled(nn.Module):
        def forward(self, x):
            wave = x.cos()
            return (wave * (x + wave.sum()).sum().item()).sum()

    export(tmp_path / "m.pt2", Scaled(), torch.ones(100))
    order = memstow.plan(memstow.load(tmp_path / "m.pt2"), reorder=True).order
    assert order.index("item") < order.index("mul")


def test_a_scatter_into_a_view_gets_its_own_storage(tmp_path):
    class Zeroing(nn.Module):
        def forward(self, x):
            y = x.sin()
            y[1:, 0] = 0
            return y

    export(tmp_path / "m.pt2", Zeroing(), torch.ones(4, 4), decompose=True)
    scatters = [op for op in memstow.load(tmp_path / "m.pt2").ops if "scatter" in op.op]
    assert scatters
    assert not any(op.alias for op in scatters)


def graph_of(tmp_path, function, example=None):
    class Net(nn.Module):
        def forward(self, x):
            return function(x)

    export(tmp_path / "m.pt2", Net(), torch.ones(8, 8) if example is None else example)
    return memstow.load(tmp_path / "m.pt2")


def test_the_branches_of_a_cond_share_bytes(tmp_path):
    def branching(x):
        wave = x.sin()
        return torch.cond(
            x.sum() > 0, lambda t: t.repeat(8, 1).sum(0), lambda t: t.repeat(6, 1).amax(0), (wave,)
        )

    graph = graph_of(tmp_path, branching, torch.ones(64, 64))
    plan = memstow.plan(graph, reorder=True)
    assert 9 * 2**14 < plan.arena_bytes < 10 * 2**14
    assert execute(graph, plan.order, plan.offsets, plan.arena_bytes) == execute(graph, plan.order)


def test_loops_and_checkpoints_are_refused(tmp_path):
    def looping(x):
        return torch.while_loop(lambda t: t.sum() < 99, lambda t: (t + 1,), (x,))

    with pytest.raises(memstow.FormatError, match=r"while_loop node .*control flow"):
        graph_of(tmp_path, looping)
    torch.save({}, tmp_path / "weights.pt")
    with pytest.raises(memstow.FormatError, match="checkpoint has no graph"):
        memstow.load(tmp_path / "weights.pt")


@pytest.mark.parametrize(
    "view",
    [
        lambda y: torch.einsum("ii->i", y),
        lambda y: torch.einsum("ij->ji", y),
        lambda y: torch.einsum("ji", y),
        lambda y: y.unfold(0, 2, 2),
        lambda y: y.movedim(0, 1),
        lambda y: y.tensor_split(2)[1],
        lambda y: y.sum_to_size(8, 8),
        lambda y: torch.atleast_3d(y),
    ],
)
def test_a_write_through_any_view_keeps_its_place(tmp_path, view):
    def through_view(x):
        y = x + 1
        view(y).zero_()
        return y * 2

    ops = {op.name: op for op in graph_of(tmp_path, through_view).ops}
    assert "zero_" in ops["mul"].after


def test_an_einsum_that_sums_is_no_view(tmp_path):
    for equation in ("ij->i", "ii"):
        graph = graph_of(tmp_path, lambda x, equation=equation: torch.einsum(equation, x + 1))
        assert not graph.ops[-1].alias


def test_a_storage_that_grows_is_planned_at_its_largest(tmp_path):
    graph = graph_of(tmp_path, lambda x: (x + 1).resize_(1024).fill_(1))
    assert graph.tensors["add"] == graph.tensors["fill_"] == 4096


def test_every_out_argument_is_written(tmp_path):
    def two_outs(x):
        values, indices = x[0] + 1, torch.zeros(8, dtype=torch.long)
        early = values * 3, indices - 1
        torch.max(x, 0, out=(values, indices))
        return early, values + 1

    ops = {op.name: op for op in graph_of(tmp_path, two_outs).ops}
    assert {"mul", "sub"} <= set(ops["max_1"].after)


@pytest.mark.parametrize("scale", [0.7, 0.3, 1.1, 2.3])
def test_a_size_from_a_float_is_eager_s(tmp_path, scale):
    class Shrinking(nn.Module):
        def forward(self, x):
            return nn.functional.interpolate(x, scale_factor=scale)

    width = torch.export.Dim.DYNAMIC
    export(tmp_path / "m.pt2", Shrinking(), torch.ones(1, 1, 64), dynamic_shapes=[{2: width}])
    with pytest.raises(memstow.FormatError) as caught:
        memstow.load(tmp_path / "m.pt2")
    symbol = str(caught.value).split("'")[1]
    for size in range(10, 700, 30):
        graph = memstow.load(tmp_path / "m.pt2", {symbol: size})
        assert graph.tensors[graph.outputs[0]] == Shrinking()(torch.ones(1, 1, size)).nbytes


def test_a_size_that_depends_on_data_is_planned_at_its_bound(tmp_path):
    graph = graph_of(tmp_path, lambda x: x.nonzero() * 2)
    assert graph.tensors["nonzero"] == 64 * 2 * 8


def test_the_parts_of_a_concatenation_can_be_made_in_its_result(tmp_path):
    def joined(x):
        return torch.cat([x.sin(), x.cos(), x.exp(), x.relu()]).sum()

    graph = graph_of(tmp_path, joined, torch.ones(256, 1024))
    assert memstow.plan(graph).arena_bytes == 8 * 2**20
    plan = memstow.plan(graph, nest=True)
    assert plan.arena_bytes == 4 * 2**20 + 64
    parts = [plan.offsets[name] - plan.offsets["cat"] for name in ("sin", "cos", "exp", "relu")]
    assert parts == [0, 2**20, 2 * 2**20, 3 * 2**20]
    columns = graph_of(tmp_path, lambda x: torch.cat([x.sin(), x.cos()], 1))
    assert not columns.ops[-1].lies_within


def test_the_table_of_effects_is_what_torch_s_schemas_say():
    assert json.loads(aten_effects.TABLE.read_text()) == aten_effects.effects(), "run `make format`"


@pytest.mark.parametrize("version", [2, {"major": 5, "minor": 1}])
def test_a_program_from_an_old_pytorch_is_called_too_old(tmp_path, version):
    program = {"schema_version": version, "graph_module": {"graph": {"nodes": []}}}
    with zipfile.ZipFile(tmp_path / "old.pt2", "w") as archive:
        archive.writestr("serialized_exported_program.json", json.dumps(program))
    with pytest.raises(memstow.FormatError, match=r"too old.*Export the model again"):
        memstow.load(tmp_path / "old.pt2")
