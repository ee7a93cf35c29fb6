"""The program's Python runs once, and what is recomputed has the bits that it had."""

import itertools
import random
import threading

import numpy
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import memstow
from processes import python
from training import (
    DEVICE,
    Program,
    Residual,
    live_bytes,
    mean_square,
    measured_device,
    plain_step,
    randn,
    stack,
)

pytestmark = pytest.mark.hooked
__all__ = ["measured_device"]

LOSSES = []
CALLS = 0


def with_odd_block(odd):
    """The odd block comes early, so that it is among the first to be evicted."""
    return lambda: nn.Sequential(Residual(), odd(), *stack(depth=8))


class OwnGenerator(Residual):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator(DEVICE).manual_seed(1)

    def forward(self, x):
        return self.inner(x + torch.randn(x.shape, generator=self.generator, device=DEVICE))


class PythonRandom(Residual):
    def forward(self, x):
        return self.inner(x * random.random() * float(numpy.random.rand()))


class NumpyGenerator(Residual):
    def __init__(self):
        super().__init__()
        self.generator = numpy.random.default_rng(0)

    def forward(self, x):
        return self.inner(x * float(self.generator.random()))


class Counting(Residual):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.inner(x / self.calls)


class CountingGlobally(Residual):
    def __init__(self):
        global CALLS
        super().__init__()
        CALLS = 0

    def forward(self, x):
        global CALLS
        CALLS += 1
        return self.inner(x / CALLS)


class RunningMean(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(64))
        self.batch_norm = nn.BatchNorm1d(64, momentum=None)

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0), 0.5)
        return self.inner(self.batch_norm(x - self.mean))


def spectral():
    block = Residual()
    nn.utils.parametrizations.spectral_norm(block.up)
    nn.utils.spectral_norm(block.down)
    return block


class InnerGradient(Residual):
    def forward(self, x):
        (force,) = torch.autograd.grad(self.inner(x).sum(), x, create_graph=True)
        return x + force.tanh()


class InnerCheckpoint(Residual):
    def forward(self, x):
        return self.inner(checkpoint(self.inner, x, use_reentrant=False))


class Swallowing(Residual):
    def forward(self, x):
        try:
            return self.inner(x)
        except Exception:
            return self.inner(-x)


class NumpyCounter(Residual):
    def __init__(self):
        super().__init__()
        self.count = numpy.zeros(1)

    def forward(self, x):
        self.count += 1
        return self.inner(x / float(self.count[0]))


class LateAverage(Residual):
    def __init__(self):
        super().__init__()
        self.average, self.calls = nn.Parameter(torch.zeros(64), requires_grad=False), 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 1:
            self.average.data.lerp_(x.detach().mean(0), 0.5)
        return self.inner(x - self.average)


class Forking(Residual):
    def forward(self, x):
        with torch.random.fork_rng():
            return self.inner(x)


class HookOnWeight(Residual):
    def forward(self, x):
        self.up.weight.register_hook(lambda gradient: gradient / 2)
        return self.inner(x)


class HookOnInput(Residual):
    def forward(self, x):
        x.register_hook(lambda gradient: gradient / 2)
        return self.inner(x)


class WritesItsInput(Residual):
    def forward(self, x):
        return self.inner(x.mul_(0.5))


class WritesALargeBuffer(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(2048, 64))

    def forward(self, x):
        self.memory.data[7] += 1
        return self.inner(x + self.memory[7])


class WritesItsWeight(Residual):
    def forward(self, x):
        self.up.weight.data.mul_(0.99)
        return self.inner(x)


class Iterating(Residual):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.count(1)

    def forward(self, x):
        return self.inner(x / next(self.numbers))


class Unrepeatable(Residual):
    """Its noise changes the activations but neither the result nor any gradient."""

    def forward(self, x):
        noise = random.SystemRandom().random()
        return self.inner(x) + 0 * (x.detach().requires_grad_() + noise).sin()


@pytest.mark.parametrize(
    "odd",
    [
        *(OwnGenerator, PythonRandom, NumpyGenerator, Counting, CountingGlobally, RunningMean),
        *(spectral, InnerGradient, InnerCheckpoint, Swallowing, HookOnInput, HookOnWeight),
        *(NumpyCounter, LateAverage, Forking, WritesItsInput, WritesALargeBuffer, WritesItsWeight),
        *(Iterating, Unrepeatable),
    ],
)
def test_a_layer_with_state_is_recomputed_with_the_same_bits(odd):
    outcome = Program(with_odd_block(odd), mean_square, steps=4).check(0.4)
    assert all("1" in report.recomputed for report in outcome.reports)
    assert not outcome.report.kept


def test_a_lazy_block_is_recomputed_once_it_has_its_parameters():
    def lazy():
        return nn.Sequential(nn.LazyLinear(256), nn.GELU(), nn.Linear(256, 64))

    def growing(model, number):
        # The first step keeps the block, so a step of that size would have room to keep one too.
        return mean_square(model, rows=2048 if number else 1024)

    assert "1" in Program(with_odd_block(lazy), growing).check(0.25, "min").report.recomputed


def test_the_caller_may_write_to_an_input_after_the_block_has_returned():
    class Scaled(Residual):
        def forward(self, x):
            return self.inner(2 * x)

    class Accumulating(nn.ModuleList):
        def forward(self, x):
            x = x.clone()
            for block in self:
                x += block(x)
            return x

    outcome = Program(lambda: Accumulating(stack(Scaled)), mean_square).check(0.5)
    assert outcome.report.recomputed


def test_side_effects_happen_once():
    class Balancing(Residual):
        def forward(self, x):
            LOSSES.append(x.square().mean())
            return x + self.inner(x)

    def loss(model, _):
        seen = []
        handle = model[2].up.register_forward_hook(lambda *args: seen.append(args[2].mean()))
        total = mean_square(model) + sum(LOSSES) + sum(seen)
        handle.remove()
        assert (len(LOSSES), len(seen)) == (8, 1)
        LOSSES.clear()
        return total

    assert "2" in Program(lambda: stack(Balancing), loss).check(0.5).reports[0].recomputed
    assert not LOSSES


def test_a_choice_of_attention_that_ends_before_backward():
    class Attention(Residual):
        def forward(self, x):
            heads = self.inner(x).view(8, 4, -1, 16)
            return x + nn.functional.scaled_dot_product_attention(heads, heads, heads).reshape(
                x.shape
            )

    def loss(model, _):
        model.train()
        with sdpa_kernel(SDPBackend.MATH):
            result = mean_square(model, rows=512)
        model.eval()
        return result

    assert Program(lambda: stack(Attention), loss).check(0.5).report.recomputed


def test_parameters_that_were_swapped_in_for_the_forward_pass():
    def loss(model, _):
        doubled = {name: 2 * each for name, each in model.named_parameters()}
        return torch.func.functional_call(model, doubled, randn(1024, 64)).square().mean()

    assert Program(stack, loss).check(0.6).report.recomputed


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_user_s_own_checkpoints(reentrant):
    class Partly(nn.ModuleList):
        def forward(self, x):
            for index, block in enumerate(self):
                x = checkpoint(block, x, use_reentrant=reentrant) if index % 3 == 1 else block(x)
            return x

    outcome = Program(lambda: Partly(stack(depth=9)), mean_square).check(0.6)
    assert "0" in outcome.reports[0].recomputed
    assert "1" not in outcome.reports[0].recomputed


@pytest.mark.devices("cpu", "sim")
def test_retain_graph():
    def step(model, optimizer, _):
        output = model(randn(1024, 64))
        output.square().mean().backward(retain_graph=True)
        output.abs().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert max(Program(stack, None, step=step).check(0.5).report.recomputed.values()) == 2


@pytest.mark.devices("cpu", "sim")
def test_second_derivatives():
    def loss(model, _):
        x = randn(512, 64).requires_grad_()
        target = torch.randint(64, (512,), device=DEVICE)
        first = nn.functional.cross_entropy(model(x), target)
        (slope,) = torch.autograd.grad(first, x, create_graph=True)
        return first + 1000 * slope.square().sum()

    outcome = Program(stack, loss).check(0.85, "min")
    assert outcome.report.recomputed
    assert outcome.report.loss_rows == 512


def test_a_model_that_differentiates_its_own_blocks():
    class Forces(nn.Sequential):
        def forward(self, x):
            return torch.autograd.grad(
                super().forward(x.requires_grad_()).sum(), x, create_graph=True
            )[0]

    def step(model, optimizer, loss):
        loss().backward()
        optimizer.step()

    assert (
        Program(lambda: Forces(*stack()), mean_square, step=step)
        .check(0.85, "min")
        .report.recomputed
    )


@pytest.mark.parametrize("victim", ["output", "weight"])
def test_autograd_still_refuses_a_saved_tensor_that_was_changed(victim):
    class Squashing(Residual):
        def forward(self, x):
            self.hidden = self.inner(x).sigmoid()
            return x + self.hidden

    model = memstow.fit(stack(Squashing).to(DEVICE), budget="min")
    loss = mean_square(model)
    with torch.no_grad():
        (model[1].hidden if victim == "output" else model[1].up.weight).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model[1].norm.weight.data.mul_(3),
        lambda model: model[1].up.bias.detach().add_(1),
        lambda model: model[2].requires_grad_(False).requires_grad_(True),
    ],
    ids=["through data", "to a weight that is not saved", "freezing"],
)
def test_what_pytorch_allows_between_forward_and_backward(write):
    def step(model, optimizer, loss):
        value = loss()
        write(model)
        plain_step(model, optimizer, lambda: value)

    assert "1" in Program(stack, mean_square, step=step).check(0.4).report.recomputed


@pytest.mark.parametrize(
    ("read", "write", "other"),
    [
        (torch.get_num_threads, torch.set_num_threads, 3),
        (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False),
        (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    ],
    ids=["threads", "oneDNN", "default type"],
)
def test_switches_that_change_before_backward_do_not_reach_the_ops(read, write, other):
    class Sensitive(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(16, 16, 3, padding=1)

        def forward(self, x):
            return (self.conv(x) * torch.ones(1, device=DEVICE) - x.sum() / 1e5).tanh().sin()

    def step(model, optimizer, _):
        loss, usual = model(randn(8, 16, 32, 32)).square().mean(), read()
        write(other)
        try:
            loss.backward()
            assert read() == other
        finally:
            write(usual)
        optimizer.step()

    assert Program(lambda: stack(Sensitive, 12), None, step=step).check(0.5).report.recomputed


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.t(), x.t() @ gradient * getattr(weight, "rate", 1)


class AttributeOfAWeight(Residual):
    def forward(self, x):
        self.down.weight.rate = 0.5
        return self.down(Scaling.apply(self.inner(x), self.down.weight))


class SwappedWeight(Residual):
    def forward(self, x):
        real, self.norm.weight.data = self.norm.weight.data, -self.norm.weight.data
        result = self.inner(x)
        self.norm.weight.data = real
        return result


class SwappedActivation(Residual):
    def forward(self, x):
        hidden = self.inner(x)
        result = hidden.sin().exp()
        hidden.data, result.data = hidden.data.sign(), result.data.round()
        return x + result


class FreedInput(Residual):
    def forward(self, x):
        noise = torch.zeros_like(x).index_put((torch.arange(9, device=DEVICE),), x[0].detach())
        result = self.inner(x + noise)
        noise.untyped_storage().resize_(0)
        return result


class LetGoWhileWriting(Residual):
    def forward(self, x):
        places = (torch.arange(9, device=DEVICE),)
        doubled = 2 * torch.zeros_like(x).index_put(places, x[0].detach())
        return self.inner(doubled.add_(x.double()))


@pytest.mark.devices("cpu", "sim")
@pytest.mark.parametrize(
    "odd", [AttributeOfAWeight, SwappedWeight, SwappedActivation, FreedInput, LetGoWhileWriting]
)
def test_what_a_program_does_to_tensors_behind_autograd_s_back(odd):
    assert Program(lambda: stack(odd), mean_square, steps=2).check(0.8, "min").report.recomputed


def test_a_step_beside_a_forgotten_graph_keeps_the_budget():
    def make():
        return stack(lambda: Residual(256), 8)

    def step(model, optimizer, _):
        if not hasattr(optimizer, "forgotten"):
            optimizer.forgotten = model(randn(1024, 256)).sum()
        plain_step(model, optimizer, lambda: model(randn(1024, 256)).square().mean())

    Program(make, None, lambda each: torch.optim.SGD(each, 0.01), step).check(0.35, offload=None)


def test_a_second_backward_pass_after_a_step_on_other_weights():
    def step(model, optimizer, _):
        output = model(randn(1024, 64))
        output.square().mean().backward(retain_graph=True, inputs=list(model[0].parameters()))
        optimizer.step()
        optimizer.zero_grad()
        output.abs().mean().backward(inputs=list(model[1:].parameters()))
        optimizer.step()
        optimizer.zero_grad()

    assert "0" in Program(stack, None, step=step).check(0.5).report.recomputed


@pytest.mark.devices("cpu", "sim")
def test_a_cell_that_the_loop_unrolls():
    class Cell(nn.Linear):
        def forward(self, state):
            return super().forward(state).tanh()

    def loss(cell, _):
        state = randn(64, 128)
        for _ in range(300):
            state = (2 * cell(state)).sin() * torch.rand(128, device=DEVICE)
        return state.square().mean()

    assert "Cell" in Program(lambda: Cell(128, 128), loss, steps=2).check(0.15).report.recomputed


def test_a_residual_stream_that_autograd_does_not_save():
    class Casting(Residual):
        def forward(self, x):
            return x + self.inner(x.float()).double()

    def loss(model, _):
        return model(randn(512, 64).double()).square().mean()

    outcome = Program(lambda: stack(Casting, 32), loss, steps=2).check(0.35, "min")
    assert max(outcome.report.recomputed.values()) <= 2


def test_a_frozen_model_s_pass_is_not_kept_for_the_one_that_is_trained():
    def make():
        return nn.Sequential(stack(depth=12).requires_grad_(False), stack(depth=2))

    Program(make, mean_square).check(1.0, offload=None)


def test_torch_func_works_between_forward_and_backward():
    def loss(model, _):
        value = mean_square(model)
        return value * torch.func.grad(lambda x: x.sin().sum())(randn(3)).sum()

    assert Program(stack, loss).check(0.5).report.recomputed


def test_a_backward_pass_is_charged_to_the_model_whose_tensors_it_uses():
    first, second = stack().to(DEVICE), stack(depth=1).to(DEVICE)
    memstow.fit(first, budget="min")
    memstow.fit(second, budget="1GiB")
    loss, other = mean_square(first), mean_square(second)
    loss.backward()
    other.backward()
    by_budget = {report.budget == 2**30: report for report in memstow.explain().jobs[-2:]}
    assert by_budget[False].recomputed.keys() >= set("0123456")
    assert "6" not in by_budget[True].recomputed


def test_graphs_that_are_never_used_are_freed():
    class Remembering(Residual):
        def forward(self, x):
            self.last = self.inner(x)
            return x + self.last

    model = memstow.fit(stack(Remembering).to(DEVICE), budget="min")
    levels = []
    for _ in range(6):
        mean_square(model)
        levels.append(live_bytes())
    assert levels[-1] <= levels[2] + 2**16


def test_results_that_blocks_leave_in_an_argument_are_freed():
    class Collecting(Residual):
        def forward(self, x, features):
            features.append(x.sin().cos())
            return x + self.inner(x)

    class Collector(nn.ModuleList):
        def forward(self, x):
            features = []
            for block in self:
                x = block(x, features)
            return x

    model, levels = memstow.fit(Collector(stack(Collecting)).to(DEVICE), budget="min"), []
    for _ in range(4):
        mean_square(model).backward()
        levels.append(live_bytes())
    assert levels[-1] == levels[1]


def test_other_threads_can_train_and_serve_meanwhile():
    model, other = (
        stack(lambda: Residual(dropout=0)).to(DEVICE),
        stack(lambda: Residual(dropout=0)).to(DEVICE),
    )
    x = randn(256, 64)
    expected = torch.autograd.grad(other(x).sum(), other[0].up.weight)[0]
    memstow.fit(model, budget="min")
    agreed = []

    def work():
        for _ in range(20):
            agreed.append(
                torch.equal(torch.autograd.grad(other(x).sum(), other[0].up.weight)[0], expected)
            )

    thread = threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        model(x).sum().backward()
    assert agreed == [True] * 20


MAKING_ROOM_ON_A_THREAD = """
import threading, memstow, torch
from memstow.torch._events import events
from memstow.torch._fit.fitter import Fitter
model, kept = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(40))), []
for layer in model:
    # Making room has to ask whether the program still holds each of these Python objects.
    layer.register_forward_hook(lambda _, __, output: kept.append(output.untyped_storage()))
model.insert(0, torch.nn.Linear(64, 64))
memstow.fit(model, budget="min")
output = model(torch.randn(256, 64))
(job,) = events().listener(Fitter).registry.fitting_of[model].jobs.values()
thread = threading.Thread(target=lambda: [torch.empty(n << 20).numel() for n in range(1, 30)])
thread.start()
while thread.is_alive():
    job.recorder.trim()
"""


def test_a_thread_that_makes_room_never_waits_for_python_s_lock():
    python("-c", MAKING_ROOM_ON_A_THREAD, timeout=120)


@pytest.mark.devices("cpu", "sim")
def test_another_thread_s_draws_are_never_repeated():
    draws, is_done = [], threading.Event()

    def draw():
        while not is_done.wait(0.0005):
            draws.append(torch.rand(2, dtype=torch.float64, device=DEVICE).sum().item())

    model, thread = memstow.fit(stack().to(DEVICE), budget="min"), threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(5):
            mean_square(model).backward()
    finally:
        is_done.set()
        thread.join()
    assert memstow.explain().jobs[-1].recomputed
    assert len(set(draws)) == len(draws) > 10
