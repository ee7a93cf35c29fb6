"""What the backend assumes of PyTorch's private names, so that a new release names what broke."""

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint

import memstow
from harness import compiled, last_report
from memstow.torch._compile import internals
from memstow.torch._compile.capture import native, tracing
from memstow.torch._compile.ir import ops

pytestmark = pytest.mark.hooked

aten = torch.ops.aten


@pytest.fixture
def traced(monkeypatch):
    """Each graph's nodes as tracing left them, with what was known while compiling."""
    found = []

    def spy(graph, **options):
        found.append([(node, node.target) for node in graph.module.graph.nodes])
        assert internals.is_whole_joint_graph(graph.module)
        return translate(graph, **options)

    translate = tracing.translate
    monkeypatch.setattr(tracing, "translate", spy)
    return found


def test_nodes_say_which_pass_and_checkpoint_they_belong_to(traced):
    def function(x):
        return checkpoint(torch.sin, x, use_reentrant=False).exp()

    compiled(function)(torch.ones(2, requires_grad=True))
    nodes = {target: node for node, target in traced[0]}
    assert [internals.is_tangent(node) for node, _ in traced[0][:2]] == [False, True]
    assert internals.is_tagged_backward(nodes[aten.cos.default])
    assert not internals.is_tagged_backward(nodes[aten.exp.default])
    assert internals.checkpoint_region(nodes[aten.sin.default]) is not None
    assert internals.checkpoint_region(nodes[aten.exp.default]) is None
    assert ".function (test_internals.py:" in last_report().name


def test_tracing_is_changed_for_the_backend_alone(traced):
    op = aten.upsample_bilinear2d.default
    before = dict(op.py_kernels)
    compiled(lambda x: op(x, [4, 4], False))(torch.ones(1, 1, 2, 2))
    assert op in [target for _, target in traced[0]]
    with pytest.raises(KeyError), native.native_kernels():
        raise KeyError
    assert op.py_kernels == before


def test_a_nested_region_is_left_to_pytorch():
    region = torch.compiler.nested_compile_region(lambda x: torch.dropout(x.sin(), 0.5, True))
    x = torch.ones(8, requires_grad=True)
    loss = compiled(lambda x: region(region(x)).sum())(x)
    state = torch.get_rng_state()
    loss.backward()
    assert torch.equal(state, torch.get_rng_state())


def test_schemas():
    assert internals.argument_names(aten.add.out) == ["self", "other", "alpha", "out"]
    assert internals.written_arguments(aten.add.out) == ["out"]
    assert internals.overload_name(aten.add.out) == "out"
    assert ops._overload_with_generator(aten.rand.default) is aten.rand.generator
    assert internals.direct(aten.neg.default)(torch.ones(())) == -1
    image = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert internals.suggested_format(image) == torch.channels_last
    # A plan reserves room for the state once, so its size must never change.
    assert torch.get_rng_state().nbytes == 5056


def test_symbolic_sizes():
    size = ShapeEnv().create_unbacked_symint()
    assert internals.expression(2 * (size + 1)) == internals.expression(2 * size + 2)
    assert [*internals.upper_bounds(size).values()] == [None]
    torch._check(size <= 9)
    assert [*internals.upper_bounds(size).values()] == [9]
    assert internals.size_hint(size) == 0
    assert isinstance(internals.any_symint(), torch.SymInt)


def test_below_autograd_tracks_no_view_and_casts_nothing():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"), internals.below_autograd():
        assert x[0]._base is None
        assert (x @ x).dtype == torch.float32


def test_the_state_of_a_backward_pass():
    seen, x = [], torch.ones(2, requires_grad=True)

    def watch(gradient):
        seen.append((internals.backward_id(), internals.backward_keeps_graph()))
        assert not internals.is_batched(gradient)
        internals.after_backward(lambda: seen.append("done"))

    x.register_hook(watch)
    assert not internals.takes_gradient_early(x)
    loss = x.sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert seen == [(seen[0][0], True), "done", (seen[0][0] + 1, False), "done"]
    assert internals.takes_gradient_early(x)
    assert not internals.saved_tensors_are_hooked()
    with torch.autograd.graph.save_on_cpu():
        assert internals.saved_tensors_are_hooked()


def test_a_compiled_node_is_found_from_a_view_of_its_output():
    output = compiled(torch.sin)(torch.ones(2, requires_grad=True))
    node, numbers = internals.saved_numbers(output[0])
    assert node is output.grad_fn
    assert isinstance(numbers[-1], tracing.ForwardContext)


def test_a_torch_that_lacks_them_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0+cpu"))
    with pytest.raises(memstow.HookError, match=r"needs torch 2\.9 or later, and this is 2\.8\.0"):
        torch.compile(lambda x: x + 1, backend="memstow")(torch.ones(2))
