"""A replay sees what the forward pass saw, leaves no trace, or is not used."""

import copy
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
from training import (
    DEVICE,
    Program,
    Residual,
    live_bytes,
    mean_square,
    measured_device,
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


@pytest.mark.parametrize(
    "odd",
    [
        *(OwnGenerator, PythonRandom, NumpyGenerator, Counting, CountingGlobally, RunningMean),
        *(spectral, InnerGradient, InnerCheckpoint, Swallowing, HookOnInput),
        *(NumpyCounter, LateAverage, Forking),
    ],
)
def test_a_block_with_state_is_recomputed_with_the_same_bits(odd):
    outcome = Program(with_odd_block(odd), mean_square).check(0.55)
    assert "1" in outcome.reports[0].recomputed
    assert "1" not in outcome.report.kept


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
    ("odd", "reason"),
    [
        (WritesItsInput, "writes to its input"),
        (WritesALargeBuffer, "large buffer"),
        (WritesItsWeight, "parameter"),
        (HookOnWeight, "hook"),
        (Iterating, "iterator"),
        (Unrepeatable, "different result"),
    ],
)
def test_a_block_that_cannot_be_replayed_is_kept(odd, reason):
    outcome = Program(with_odd_block(odd), mean_square, steps=4).check(0.55)
    assert reason in outcome.report.kept["1"]
    assert not any("1" in report.recomputed for report in outcome.reports)
    assert outcome.report.recomputed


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


def test_settings_that_change_before_backward_do_not_reach_the_replay():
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


def test_retain_graph():
    def step(model, optimizer, _):
        output = model(randn(1024, 64))
        output.square().mean().backward(retain_graph=True)
        output.abs().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert max(Program(stack, None, step=step).check(0.5).report.recomputed.values()) == 2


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


def test_a_replay_that_differs_after_its_trial_is_an_error_and_then_the_block_is_kept():
    model = stack().to(DEVICE)
    twin = copy.deepcopy(model)
    memstow.fit(model, budget="1GiB")
    loss = mean_square(model)
    # A write through `.data` is invisible to autograd's version counters.
    model[1].norm.weight.data.mul_(3)
    with pytest.raises(memstow.RecomputeError, match=r"recompute 1 .*other values"):
        loss.backward()
    twin[1].norm.weight.data.mul_(3)
    for each in (model, twin):
        each.zero_grad()
        torch.manual_seed(0)
        mean_square(each).backward()
    assert torch.equal(model[0].up.weight.grad, twin[0].up.weight.grad)
    assert "1" in memstow.explain().jobs[-1].kept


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


def test_a_large_attribute_that_changes_before_backward_is_an_error():
    model = memstow.fit(with_odd_block(Residual)().to(DEVICE), budget="1GiB")
    model[1].bank = torch.zeros(2**20, device=DEVICE)
    loss = mean_square(model)
    model[1].bank[5] = 1
    with pytest.raises(memstow.RecomputeError, match="attributes was modified"):
        loss.backward()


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
