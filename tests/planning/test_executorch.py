"""ExecuTorch's own runtime, on memstow's plans."""

import pytest
import torch
import transformers
from torch import nn

import memstow

# Importing ExecuTorch registers ops with PyTorch, so only the tests do it, in their own process.
pytestmark = pytest.mark.hooked(alone=True)

LAYERS = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2}
LAYERS |= {"num_hidden_layers": 1}
CONFIGS = {
    "resnet": transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], embedding_size=8),
    "convnext": transformers.ConvNextConfig(num_stages=2, depths=[1, 1], hidden_sizes=[8, 16]),
    "vit": transformers.ViTConfig(image_size=32, patch_size=8, **LAYERS),
    "bert": transformers.BertConfig(vocab_size=9, **LAYERS),
    "llama": transformers.LlamaConfig(vocab_size=9, use_cache=False, **LAYERS),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_gives_the_same_outputs_in_no_larger_an_arena(name):
    from benchmarks.executorch_arenas import FirstOutput, compare

    torch.manual_seed(0)
    x = torch.randint(9, (2, 24)) if name in ("bert", "llama") else torch.randn(2, 3, 32, 32)
    default, ours = compare((FirstOutput(CONFIGS[name]), x))
    assert sum(ours.arenas) == ours.lower_bound <= sum(default.arenas)


class Uneven(nn.Module):
    """Its tensors have many sizes, which ExecuTorch's own planner packs with gaps."""

    def forward(self, x):
        for size in (320, 400, 320, 320, 200, 80, 160):
            x = (nn.functional.pad(x, (0, size - len(x))) if size > len(x) else x[:size]).sin()
        return x


class Remembering(Uneven):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(50))

    def forward(self, x):
        self.total.copy_(x + self.total * x[0])
        return super().forward(self.total * 2)


class Branching(Uneven):
    def forward(self, x):
        kept, first = x.repeat(3).cos(), super().forward
        y = torch.cond(x.sum() > 0, lambda t: first(t), lambda t: first(t.exp()) + 1, (x.sin(),))
        return super().forward(y), kept + 1


class Mapping(Uneven):
    def forward(self, x):
        rows = torch._higher_order_ops.map(super().forward, x.repeat(3, 1).cumsum(0))
        return super().forward(rows.sum(0)), x + 1


def assert_same_as_eager(kind, planning):
    from benchmarks.executorch_arenas import run

    # The first input starts with 0, since ExecuTorch leaves a mutable buffer uninitialised.
    inputs = [torch.arange(50.0) / 50, -torch.rand(50), torch.rand(50)]
    result, model = run(torch.export.export(kind(), (inputs[0],)), planning, inputs), kind()
    expected = [list(torch.utils._pytree.tree_leaves(model(x))) for x in inputs]
    torch.testing.assert_close(result.outputs, expected, rtol=1e-4, atol=1e-4)
    return result.arenas


@pytest.mark.parametrize("kind", [Uneven, Remembering, Branching, Mapping])
def test_mutable_buffers_and_control_flow(kind):
    from executorch.exir.passes import MemoryPlanningPass

    [ours] = assert_same_as_eager(kind, memstow.executorch.planning_pass())
    assert ours < assert_same_as_eager(kind, MemoryPlanningPass())[0]


def test_memory_ids_and_alignment():
    planning, specs = memstow.executorch.planning_pass(alignment=256), []
    plan = planning.run

    def with_sines_apart(module, *arguments):
        for node in module.graph.nodes:
            if "sin" in str(node.target):
                node.meta["spec"].mem_id = 2
                specs.append(node.meta["spec"])
        return plan(module, *arguments)

    planning.run = with_sines_apart
    assert len(assert_same_as_eager(Uneven, planning)) == 2
    assert [(spec.mem_id, spec.mem_offset % 256) for spec in specs] == [(2, 0)] * 7


def test_a_bad_timeout_fails_at_once():
    with pytest.raises(memstow.ArgumentError, match="timeout"):
        memstow.executorch.planning_pass(timeout=-1)
