"""Archives from the real torch.export."""

import sys

import pytest
import torch
from torch import nn

import memstow
from memstow.formats import _aten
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


def test_control_flow_and_checkpoints_are_refused(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))

    export(tmp_path / "m.pt2", Branching(), torch.ones(3))
    with pytest.raises(memstow.FormatError, match=r"cond node .*control flow"):
        memstow.load(tmp_path / "m.pt2")
    torch.save({}, tmp_path / "weights.pt")
    with pytest.raises(memstow.FormatError, match="checkpoint has no graph"):
        memstow.load(tmp_path / "weights.pt")


def test_the_tables_cover_what_torch_s_schemas_say():
    may_view = _aten.VIEWS | _aten.PAIRED_VIEWS | _aten.RESHAPES | _aten.CONVERSIONS
    unknown = set()
    for schema in torch._C._jit_get_all_schemas():
        library, _, name = schema.name.partition("::")
        overload = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if library != "aten" or not torch._C._dispatch_has_kernel(overload):
            continue
        first = schema.arguments[0].alias_info if schema.arguments else None
        if first is not None and not first.is_write and name not in may_view:
            unknown.add(name)
    # Sparse and nested tensors are refused, so their views never arrive.
    assert not {
        name
        for name in unknown
        if not any(
            w in name for w in ("indices", "sparse", "nested", "coalesce", "values", "_test")
        )
    }
