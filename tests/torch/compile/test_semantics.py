"""All that a program can see is as in eager."""

import gc
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import memstow
from bits import assert_same_bits
from harness import assert_as_eager, compiled, last_report, measured, state_of
from memstow.torch._compile.ir import kernels

pytestmark = pytest.mark.hooked


def network():
    return nn.Sequential(
        *(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.15)),
        *(nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 16)),
    )


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def with_gradients(function, *shapes):
    def scenario(wrap):
        inputs = [leaf(*shape) for shape in shapes]
        output = wrap(function)(*inputs)
        output.backward(torch.randn_like(output))
        return [output, inputs, [tensor.grad for tensor in inputs]]

    return scenario


def test_two_forwards_retain_graph_and_accumulation():
    def scenario(wrap):
        model, results = network(), []
        step = wrap(model)
        inputs = [leaf(200, 16), leaf(200, 16)]
        step(inputs[0]).sum().backward()
        first, second = (step(x * 1).square().sum() for x in inputs)
        for loss, keeps in ((first, True), (second, False), (first, True), (first, False)):
            loss.backward(retain_graph=keeps)
            results.append([state_of(model), inputs[0].grad.clone()])
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
        only_input = torch.autograd.grad(step(inputs[0]).square().sum(), inputs[0])
        return [results, only_input, state_of(model)]

    assert_as_eager(scenario)


def test_an_optimizer_may_run_inside_backward():
    def update(parameter):
        parameter.data -= parameter.grad
        parameter.grad = None

    def scenario(wrap):
        model = network()
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        wrap(model)(torch.randn(200, 16)).square().mean().backward()
        return state_of(model)

    assert_as_eager(scenario)


@pytest.mark.parametrize("accumulates", [False, True])
def test_double_backward_is_refused(accumulates):
    x = leaf(3)
    x.grad = torch.zeros(3) if accumulates else None
    (gradient,) = torch.autograd.grad(compiled(lambda x: x.sin().sum())(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (gradient + x).sum().backward()


def test_unused_outputs_give_no_gradient_and_add_no_zeros():
    def heads(x, first, second):
        left, right = (x * 2).chunk(2)
        return x * first, (x * second).exp(), left.sin(), right + second.sqrt()[:3]

    def scenario(wrap):
        step, results = wrap(heads), []
        for used in ([0], [1], [2], [0, 3], [0, 1, 2, 3]):
            inputs = leaf(6), leaf(6), leaf(6)
            outputs = step(*inputs)
            sum(
                (outputs[index] * torch.tensor(-0.0 if index == 0 else 1.0)).sum() for index in used
            ).backward()
            results.append([tensor.grad for tensor in inputs])
        return results

    assert_as_eager(scenario)


def test_mutated_inputs_and_aliased_outputs():
    def function(x, state, count):
        state.mul_(2)
        count[1:] += 1
        x[0] = 3
        y = (x * state).exp()
        return y, y[1:], x.t(), state, y.clone()

    def scenario(wrap):
        source, state, count = leaf(4, 4), torch.randn(4, 4), torch.zeros(3)
        x = source * 1
        y, rows, turned, same, copy = wrap(function)(x, state, count)
        (rows.sum() + (turned * copy).sum()).backward()
        assert same is state
        assert rows.data_ptr() == y[1:].data_ptr()
        assert turned.data_ptr() == x.data_ptr()
        assert copy.data_ptr() != y.data_ptr()
        return [y, x, state, count, source.grad]

    assert_as_eager(scenario)


def test_an_output_may_be_changed_unless_backward_reads_it():
    def function(x):
        doubled = x * 2
        return doubled, (doubled + 1).sin().sin().sin().sum()

    def scenario(wrap):
        x = leaf(999)
        doubled, loss = wrap(function)(x)
        doubled.detach().zero_()
        loss.backward()
        return x.grad

    assert_as_eager(scenario)
    loss, rows = compiled(lambda x: ((y := x.exp()).sum(), y.detach()[1:]))(leaf(4))
    rows.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_input_that_eager_does_not_save_may_change_before_backward():
    def function(x, shift, teacher):
        with torch.no_grad():
            target = shift @ teacher
        y = ((x + shift[0]).sin() * target).sin().sin()
        return shift.sum() + (y + shift).sin().sin().sum()

    def scenario(wrap):
        x, shift, teacher = leaf(64, 64), torch.randn(65, 64)[1:], torch.randn(64, 64)
        loss = wrap(function)(x, shift, teacher)
        shift.zero_()
        teacher.data.zero_()
        loss.backward()
        return x.grad

    assert_as_eager(scenario, ["min"])


def test_a_small_input_that_is_copied_may_change_too():
    def scenario(wrap):
        x, mask = leaf(32, 8, 8), torch.randn(9, 8)[1:]
        loss = wrap(lambda x, mask: (x + mask).sin().sin().sin().sin().sum() + x.sin().sum())(
            x, mask
        )
        mask.data.zero_()
        loss.backward()
        return x.grad

    assert_as_eager(scenario, ["min"])


def test_outputs_that_alias_are_known_to_autograd():
    whole, row = compiled(lambda x: (y := x * 2, y[0]))(torch.ones(2, 2))
    loss = (whole * leaf(2, 2)).sum()
    row.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_batched_gradients():
    def scenario(wrap):
        x = leaf(4)
        y = wrap(lambda x: x.tanh().sin() * x)(x)
        return torch.autograd.grad(y, x, torch.eye(4), is_grads_batched=True)

    assert_as_eager(scenario, [None])


def test_gradients_do_not_share_bytes():
    first, second = leaf(2, 3), leaf(6)
    compiled(lambda a, b: (a + b.view(2, 3)).sin().sum())(first, second).backward()
    assert first.grad.data_ptr() != second.grad.data_ptr()


def test_the_callers_gradient_and_hooked_tensors_are_not_overwritten():
    seen = []

    def pack(tensor):
        seen.append((tensor.detach(), tensor.clone()))
        return seen[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = compiled(lambda x: x.exp().tanh().relu() * 2)(leaf(99))
    gradient = torch.randn(99)
    seen.append((gradient, gradient.clone()))
    output.backward(gradient)
    assert_same_bits(*zip(*seen, strict=True))


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    def scenario(wrap):
        model = network()

        def twice(x):
            with torch.autocast("cpu", enabled=inside or torch.is_autocast_enabled("cpu")):
                return model[4](model(x)).float().softmax(1)

        with torch.autocast("cpu", enabled=not inside):
            output = wrap(twice)(torch.randn(50, 16))
        output.square().sum().backward()
        return [output, state_of(model)]

    assert_as_eager(scenario)


@pytest.mark.parametrize("inside", [False, True])
def test_the_users_checkpoints_still_save_memory(inside):
    def block(x):
        return functional.dropout(x.sin().cos().sin(), 0.15).sin().cos()

    peaks = []

    def scenario(wrap):
        inner = block if inside else wrap(block)

        def function(x):
            for _ in range(4):
                x = checkpoint(inner, x, use_reentrant=False)
            return x.sum()

        step, x = wrap(function) if inside else function, leaf(256, 256)
        step(x)
        with measured() as usage:
            step(x).backward()
        peaks.append(usage.peak)
        return x.grad

    assert_as_eager(scenario, [None])
    assert peaks[1] <= peaks[0]


def test_random_ops_repeat_their_draw_and_unused_ones_still_draw():
    def function(x):
        torch.rand(3)
        for _ in range(2):
            x = x.sin() * torch.randn_like(x) * torch.rand(x.shape)
            x = functional.dropout(x.t(), 0.15).t()
        return x.sum()

    assert_as_eager(with_gradients(function, (64, 64)))
    assert {"randn_like", "rand"} & last_report().recomputed.keys()


@pytest.mark.parametrize("dynamic", [False, True])
def test_native_kernels_are_kept(dynamic):
    def function(x):
        x = functional.interpolate(x, scale_factor=1.7, mode="bilinear")
        x = functional.interpolate(x, scale_factor=2, mode="nearest")
        return functional.softshrink(functional.interpolate(x, size=(5, 9), mode="bicubic"), 0.1)

    assert_as_eager(with_gradients(function, (2, 3, 7, 8)), [None], dynamic=dynamic)


def test_attention_with_a_row_that_is_all_masked():
    mask = torch.ones(8, 8, dtype=torch.bool).tril(-1)

    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.1)

    assert_as_eager(with_gradients(attend, *[(2, 2, 8, 4)] * 3))


@pytest.mark.parametrize("width", [300, 20_000])
def test_pool_indices_survive_being_packed(width):
    def pool(x):
        return functional.max_pool2d(x, (3, 2), (2, 3), (1, 1), (2, 1), ceil_mode=True)

    assert_as_eager(with_gradients(pool, (1, 2, 70_000 // width + 5, width)), [None])


def test_an_unknown_op_runs_once_and_its_tensors_are_left_alone():
    seen = []

    @torch.library.custom_op("tests::remember", mutates_args=())
    def remember(x: torch.Tensor) -> torch.Tensor:
        y = x * 2
        seen.extend([(x, x.clone()), (y, y.clone())])
        return y

    remember.register_fake(torch.empty_like)
    remember.register_autograd(lambda _, gradient: gradient * 2)

    def function(x):
        y = x + 1
        return (remember(y).relu() + y.neg()).sin().sin().sin()

    assert_as_eager(with_gradients(function, (999,)))
    assert len(seen) == 2 * 3
    assert_same_bits(*zip(*seen, strict=True))


def test_a_custom_backward_is_given_zeros_for_an_unused_output():
    class Odd(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first + second.exp()

    def scenario(wrap):
        x = leaf(5)
        wrap(lambda x: Odd.apply(x))(x)[0].sum().backward()
        return x.grad

    assert_as_eager(scenario, [None])


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_control_flow_sizes_from_data_and_sparse_gradients():
    def function(x, table):
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,))
        rows = functional.embedding(torch.tensor([1, 1, 3]), table, sparse=True)
        return x[x > 0].exp().sum() + rows.sin().sum()

    assert_as_eager(with_gradients(function, (20,), (5, 4)), fullgraph=True)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_with_no_bound_runs_but_cannot_have_a_budget():
    scenario = with_gradients(lambda x: x[x > 0].sin().sum(), (20,))
    assert_as_eager(scenario, [None], fullgraph=True, dynamic=True)
    with pytest.raises(memstow.BudgetError, match="no bound"):
        assert_as_eager(scenario, ["min"], fullgraph=True, dynamic=True)


def test_threads_share_a_graph_and_an_error_leaves_it_usable():
    def function(x, index):
        return x.sin()[index].exp().sum()

    step = compiled(function, "min", dynamic=True)

    def agrees(size):
        x, index = leaf(size), torch.tensor([0, 2])
        return torch.equal(*(torch.autograd.grad(f(x, index), x)[0] for f in (step, function)))

    with pytest.raises(IndexError):
        step(leaf(5), torch.tensor([0, 9]))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, list(range(3, 13)) * 4))


def test_nothing_outlives_a_step_or_its_model():
    model = network()
    step, data = compiled(model, "min"), torch.randn(200, 16)
    levels = []
    for _ in range(4):
        step(data)
        step(data).sum().backward()
        levels.append(memstow.stats().live_bytes)
    assert levels[1] == levels[3]
    weight = weakref.ref(model[0].weight)
    del model, step
    torch.compiler.reset()
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    "noise", [partial(functional.dropout, p=0.5), lambda x: x * torch.rand_like(x)]
)
def test_another_threads_draws_never_repeat_and_a_replay_still_matches(noise):
    data = torch.ones(64, 256, requires_grad=True)

    def noisy(x):
        return checkpoint(noise, x, use_reentrant=False)

    step, draws = compiled(noisy, "min"), []
    step(data)

    def draw():
        for _ in range(200):
            draws.append(torch.rand(5000, dtype=torch.float64))
            time.sleep(0.0005)

    thread = threading.Thread(target=draw)
    thread.start()
    while thread.is_alive():
        # The input is all ones, so its gradient is the same noise as the result.
        result = step(data)
        assert torch.equal(torch.autograd.grad(result.sum(), data)[0], result)
    assert last_report().recomputed
    assert len(torch.cat(draws).unique()) == 200 * 5000


@pytest.mark.parametrize("accumulates", [False, True])
def test_hooks_behind_an_unused_output_are_not_called(accumulates):
    def scenario(wrap):
        used, unused, far = (torch.ones(8, 8, requires_grad=True) for _ in range(3))
        inner, calls = far * 2, []
        for name, tensor in {"used": used, "unused": unused, "far": far, "inner": inner}.items():
            tensor.register_hook(lambda gradient, name=name: calls.append(name) or gradient / 2)
        used.grad = torch.zeros(8, 8) if accumulates else None
        step = wrap(lambda x, y: ((x @ used).sum(), (x @ unused @ y).sum()))
        loss = step(torch.ones(2, 8), inner)[0]
        del inner, tensor
        loss.backward()
        first = list(calls)
        step(torch.ones(2, 8), far * 2)[1].backward()
        return first, sorted(calls), used.grad, unused.grad, far.grad

    assert_as_eager(scenario)


def test_a_jagged_nested_tensor():
    def scenario(wrap):
        step, results = wrap(lambda x: (x.sin() * 2).values()), []
        for lengths in ((3, 5), (4, 2, 6)):
            parts = [torch.randn(length, 8) for length in lengths]
            data = torch.nested.nested_tensor(parts, layout=torch.jagged, requires_grad=True)
            result = step(data)
            result.sum().backward()
            results.append([result, data.grad.values()])
        return results

    assert_as_eager(scenario)


@pytest.mark.parametrize(
    "change",
    [
        lambda view: view.masked_fill_(view > 0, 0),
        lambda view: view.cumsum_(0),
        lambda view: view.tril_(),
        lambda view: view.scatter_(0, torch.zeros(1, 6, dtype=torch.int64), 2.0),
    ],
    ids=["masked_fill", "cumsum", "tril", "scatter"],
)
def test_a_write_through_a_transposed_view_keeps_the_layout(change):
    def function(x):
        base = x * 2
        change(base.T)
        return functional.dropout(base, 0.5)

    def scenario(wrap):
        data = torch.randn(6, 9, requires_grad=True)
        result = wrap(function)(data)
        result.sum().backward()
        return result, result.stride(), data.grad

    assert_as_eager(scenario, [None])


def test_writes_to_a_part_with_gaps_round_as_in_eager_and_may_use_flat_views():
    def function(x, y, z):
        x[:, 0] = torch.sigmoid(x[:, 0] * 2)
        y[:, 0] = (y[:, 0] * 2).add(y[0, 0, 0].clone(), alpha=0.3)
        part = z[:, :, :2] + 1
        part[0].view(-1).add_(1)
        z[:, :, :2] = part

    def scenario(wrap):
        tensors = torch.randn(1024, 4), torch.randn(64, 4, 64), torch.randn(3, 4, 5)
        wrap(function)(*tensors)
        return tensors

    assert_as_eager(scenario, [None])


def test_a_model_that_is_compiled_with_a_budget_can_be_pickled():
    model, data = compiled(nn.Sequential(nn.Linear(4, 4)), "1MiB"), torch.ones(4)
    assert torch.equal(pickle.loads(pickle.dumps(model))(data), model(data))


@pytest.mark.parametrize("strides", [[64, 1], [1, 64]])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_recorded_mask_replays_and_is_drawn_once_unless_another_draw_came_first(
    strides, is_interrupted
):
    shared, draws = torch.Generator().manual_seed(1), []

    def draw(*operands, generator):
        if is_interrupted and not draws:
            torch.rand(3, generator=shared)
        draws.append(generator)
        return kernels.dropout_mask(*operands, generator=generator)

    operands = [64, 64], strides, 0.9, torch.device("cpu")
    mask, state = kernels.recording(draw, shared, is_mask=True)(*operands)
    assert len(draws) == 3 if is_interrupted else len(draws) <= 1 + (strides[1] > 1)
    assert torch.equal(kernels.replaying(draw, operands[3])(state, *operands), mask)
