"""Every optimizer, and all that people do around one, gives the same bits under a budget."""

import copy
import gc
import io
import warnings

import pytest
import torch
from torch import nn, optim

import memstow
from bits import assert_same_bits
from training import (
    DEVICE,
    Program,
    Residual,
    device_generator,
    everything_of,
    frozen,
    live_bytes,
    mean_square,
    measured_device,
    peak_bytes,
    plain_step,
    randn,
    reset_peak,
    seed_everything,
    stack,
)

pytestmark = pytest.mark.hooked
__all__ = ["measured_device"]
MEASURES_PRICES = True

OPTIONS = {
    "Adam": [{}, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}, {"fused": True}],
    "AdamW": [{}, {"foreach": True}, {"fused": True}],
    "Adagrad": [{}, {"initial_accumulator_value": 0.5, "lr_decay": 0.1}],
    "RMSprop": [{}, {"momentum": 0.9, "centered": True}],
    "SGD": [{}, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.9, "fused": True}],
}
EVERY = [
    pytest.param(kind, options, id=f"{name}-{'-'.join(options)}")
    for name, kind in sorted(vars(optim).items())
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
    for options in OPTIONS.get(name, [{}])
]


def wide():
    """Its weights and state outweigh its activations. The odd width leaves tails in the kernels."""
    return nn.Sequential(nn.Linear(64, 251), *stack(lambda: Residual(251), 6), nn.Linear(251, 3))


def small_loss(model, _=0):
    return mean_square(model, rows=32)


def autocast_loss(model, _):
    with torch.autocast(DEVICE, torch.bfloat16):
        return small_loss(model)


@pytest.mark.parametrize(("kind", "options"), EVERY)
@pytest.mark.parametrize("loss", [small_loss, autocast_loss])
def test_every_optimizer_in_torch_optim(kind, options, loss):
    def make(parameters):
        chosen = [each for each in parameters if each.dim() == 2 or kind.__name__ != "Muon"]
        return kind(
            [{"params": chosen[:5], "lr": 2e-3}, {"params": chosen[5:]}], lr=1e-3, **options
        )

    is_stateless = kind.__name__ == "Adafactor" or (kind is optim.SGD and not options)
    # Weights and gradients are two thirds of the peak with one tensor of state, and half with two.
    has_one_tensor = kind.__name__ in ("ASGD", "SGD", "Muon", "Adagrad", "RMSprop")
    share = 1.01 if is_stateless else 0.75 if has_one_tensor else 0.6
    outcome = Program(wide, loss, make, steps=4).check(share, "min")
    assert is_stateless or outcome.report.offloaded_bytes > 2**20


@pytest.mark.skipif(DEVICE == "sim", reason="the simulated device has only dense tensors")
def test_sparse_adam():
    class Tables(nn.ModuleList):
        def __init__(self):
            super().__init__(nn.Embedding(4000, 64, sparse=True) for _ in range(6))

        def forward(self, ids):
            return sum(table(ids) for table in self)

    def loss(model, _):
        return model(torch.randint(4000, (128,), device=DEVICE)).square().mean()

    assert (
        Program(Tables, loss, lambda each: optim.SparseAdam(list(each)))
        .check(0.65)
        .report.offloaded_bytes
    )


def with_closure(model, optimizer, loss):
    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        closure.last = value.detach()
        closure.calls += 1
        return value

    closure.calls = 0
    returned = optimizer.step(closure)
    assert isinstance(optimizer, optim.LBFGS) or (closure.calls, returned) == (1, closure.last)


class Normalized(optim.Adam):
    """It couples all parameters, so stepping a few at a time would change the result."""

    def step(self, closure=None):
        parameters = [each for group in self.param_groups for each in group["params"]]
        norm = torch.stack([each.grad.norm() for each in parameters]).norm()
        for each in parameters:
            each.grad.add_(norm * 1e-3)
        return super().step(closure)


@pytest.mark.parametrize(
    "make",
    [lambda each: optim.LBFGS(each, max_iter=3, history_size=2), Normalized],
    ids=["LBFGS", "subclass"],
)
def test_an_optimizer_that_couples_parameters_runs_whole(make):
    step = plain_step if make is Normalized else with_closure
    loss = lambda model, _: mean_square(model, rows=2048)  # noqa: E731
    report = Program(stack, loss, make, step).check(0.7).report
    assert report.recomputed or report.offloaded_bytes


def with_clipping(model, optimizer, loss):
    loss().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def with_accumulation(model, optimizer, loss):
    for _ in range(3):
        loss().backward()
    optimizer.step()
    optimizer.zero_grad()


def with_late_zeroing(model, optimizer, loss):
    value = loss()
    optimizer.zero_grad()
    value.backward()
    optimizer.step()


def with_two_forward_passes(model, optimizer, loss):
    plain_step(model, optimizer, lambda: loss() + loss())


def with_evaluation(model, optimizer, loss):
    plain_step(model, optimizer, loss)
    with torch.inference_mode():
        mean_square(model, rows=600)


@pytest.mark.parametrize(
    "step",
    [
        with_closure,
        with_clipping,
        with_accumulation,
        with_late_zeroing,
        with_two_forward_passes,
        with_evaluation,
    ],
)
def test_the_usual_training_loops(step):
    loss = lambda model, _: mean_square(model, rows=512)  # noqa: E731
    report = Program(wide, loss, step=step, steps=4).check(0.5).report
    assert report.offloaded_bytes


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.devices("cpu", "sim")
def test_a_gradient_scaler_that_skips_a_step(fused):
    def step(model, optimizer, loss):
        scaler = vars(optimizer).setdefault("scaler", torch.amp.GradScaler(DEVICE))
        scaler.scale(loss()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    def loss(model, number):
        return small_loss(model) * (torch.inf if number == 1 else 1)

    make = lambda parameters: optim.AdamW(parameters, fused=fused)  # noqa: E731
    assert Program(wide, loss, make, step, steps=4).check(0.7).report.offloaded_bytes


@pytest.mark.parametrize("is_made_first", [False, True])
def test_schedulers_and_hooks(is_made_first):
    calls = []

    def add_extras(optimizer):
        def halve(optimizer, *_):
            calls.append("before")
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad.clamp_(-1e-4, 1e-4)

        optimizer.scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10)
        optimizer.register_step_pre_hook(halve)
        optimizer.register_step_post_hook(
            lambda each, *_: calls.append(len(each.param_groups[0]["params"]))
        )
        return optimizer

    def step(model, optimizer, loss):
        if not hasattr(optimizer, "scheduler"):
            add_extras(optimizer)
        plain_step(model, optimizer, loss)
        optimizer.scheduler.step()

    make = lambda each: (add_extras if is_made_first else lambda same: same)(optim.AdamW(each))  # noqa: E731
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Program(wide, small_loss, make, step).check(0.7).report.offloaded_bytes
    assert calls == ["before", len(list(wide().parameters()))] * 6


def test_group_settings_that_the_constructor_would_refuse():
    def make(parameters):
        first, *others = parameters
        groups = [{"params": [first], "momentum": 0}, {"params": others}]
        return optim.SGD(groups, momentum=0.9, nesterov=True)

    Program(wide, small_loss, make).check(0.75, "min")


def test_stepping_during_the_backward_pass():
    def make(parameters):
        optimizers = {each: optim.Adam([each]) for each in parameters}

        def step(parameter):
            optimizers[parameter].step()
            parameter.grad = None

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)
        return optimizers[parameter]

    Program(lambda: stack(depth=4), mean_square, make, lambda _, __, loss: loss().backward()).check(
        0.55, "min"
    )


def test_frozen_and_unused_parameters_gain_no_state():
    def make():
        model = wide()
        model[1].requires_grad_(False)
        model.register_parameter("unused", nn.Parameter(torch.ones(1000)))
        return model

    Program(make, small_loss).check(0.75)


def started(budget, *, with_optimizer=True):
    seed_everything()
    model = wide().to(DEVICE)
    if budget and not with_optimizer:
        memstow.fit(model, budget=budget)
    optimizer = optim.AdamW(model.parameters())
    if budget and with_optimizer:
        memstow.fit(model, optimizer, budget=budget)
    return model, optimizer


def train(model, optimizer, steps=2):
    for _ in range(steps):
        plain_step(model, optimizer, lambda: small_loss(model))
    return everything_of(model, optimizer)


def tight_budget():
    """Room for the weights and gradients of `wide`, and for a quarter of its state."""
    weights = sum(each.nbytes for each in wide().parameters())
    return live_bytes() + int(2.7 * weights)


@pytest.fixture
def expected():
    model, optimizer = started(None)
    train(model, optimizer)
    return train(model, optimizer)


@pytest.mark.parametrize("with_optimizer", [True, False])
@pytest.mark.devices("cpu", "sim")
def test_saving_and_resuming_keep_the_bits_and_the_budget(expected, tmp_path, with_optimizer):
    budget = tight_budget()
    model, optimizer = started(budget, with_optimizer=with_optimizer)
    train(model, optimizer)
    reset_peak()
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
    assert peak_bytes() <= budget
    generators = (
        torch.get_rng_state(),
        torch.get_device_module(DEVICE),
        copy.deepcopy(_other_generators()),
    )
    del model, optimizer
    model, optimizer = started(budget, with_optimizer=with_optimizer)
    reset_peak()
    saved = torch.load(tmp_path / "saved.pt", mmap=True, map_location="cpu")
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    del saved
    torch.set_rng_state(generators[0])
    _set_other_generators(generators[2])
    for _ in range(2):
        plain_step(model, optimizer, lambda: small_loss(model))
    assert peak_bytes() <= budget
    assert_same_bits(everything_of(model, optimizer), expected)


def _other_generators():
    import random

    import numpy

    return (
        random.getstate(),
        numpy.random.get_state(),
        device_generator().get_state(),
    )


def _set_other_generators(states):
    import random

    import numpy

    random.setstate(states[0])
    numpy.random.set_state(states[1])
    device_generator().set_state(states[2])


def test_a_state_dict_that_is_loaded_back_or_kept(expected):
    model, optimizer = started(tight_budget())
    train(model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    kept = optimizer.state_dict()["state"][2]["exp_avg"]
    before = frozen(kept)
    assert memstow.explain().jobs[-1].offloaded_bytes
    assert_same_bits(train(model, optimizer), expected)
    # Whether or not the optimizer still uses it, no other tensor may be written over it.
    assert frozen(kept) in (before, frozen(optimizer.state_dict()["state"][2]["exp_avg"]))


def test_a_deep_copy_is_independent_and_shares_the_budget(expected):
    model, optimizer = started("min")
    train(model, optimizer)
    before = frozen([model.state_dict(), optimizer.state_dict()])
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    assert_same_bits(train(twin, twin_optimizer), expected)
    assert_same_bits(frozen([model.state_dict(), optimizer.state_dict()]), before)
    assert memstow.explain().jobs[-1].steps == 4


def test_pickles_do_not_name_memstow():
    model, optimizer = started("min")
    train(model, optimizer)
    file = io.BytesIO()
    torch.save((model, optimizer), file)
    assert b"memstow" not in file.getvalue()
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert_same_bits(
        frozen([each.state_dict() for each in loaded]),
        frozen([model.state_dict(), optimizer.state_dict()]),
    )


def test_changing_the_model_s_type_after_fit():
    def step(model, optimizer, _):
        model.to(torch.float64)
        plain_step(model, optimizer, lambda: model(randn(32, 64).double()).square().mean())

    assert Program(wide, None, step=step).check(0.7).report.offloaded_bytes


@pytest.mark.devices("cpu", "sim")
def test_unfit_restores_both_objects_and_pytorch(expected):
    def surroundings():
        functions = nn.Module.__call__, torch._C._nn.cross_entropy_loss, optim.Optimizer.__init__
        hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_load_state_dict_pre_hooks
        return functions, list(map(len, hooks)), [set(vars(each)) for each in model.modules()]

    gc.collect()
    memstow.unfit(nn.Identity())
    base = live_bytes()
    model, optimizer = started(None)
    before = surroundings()
    memstow.fit(model, optimizer, budget="min")
    train(model, optimizer)
    assert surroundings() != before
    tensors = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
    whole = sum(each.nbytes for each in tensors)
    assert live_bytes() < base + whole / 2
    assert memstow.unfit(model) is model
    assert surroundings() == before
    assert live_bytes() == pytest.approx(base + whole, rel=0.02)
    assert_same_bits(train(model, optimizer), expected)


def test_two_models_that_take_turns_share_one_budget():
    class Gan(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = stack(depth=5), stack(depth=5)

    def run(budget):
        seed_everything()
        gan = Gan().to(DEVICE)
        optimizers = [optim.Adam(each.parameters()) for each in gan.children()]
        for model, optimizer in zip(gan.children(), optimizers, strict=True):
            if budget:
                memstow.fit(model, optimizer, budget=budget)
        reset_peak()
        for _ in range(4):
            fake = gan.generator(randn(1024, 64))
            plain_step(
                gan,
                optimizers[1],
                lambda fake=fake: (gan.critic(fake.detach()) - gan.critic(randn(1024, 64))).mean(),
            )
            plain_step(gan, optimizers[0], lambda: -gan.critic(fake).mean())  # noqa: B023
            optimizers[1].zero_grad()
        return peak_bytes(), [everything_of(gan, each) for each in optimizers]

    plain_peak, plain_bits = run(None)
    budget = (plain_peak + live_bytes()) // 2
    peak, bits = run(budget)
    assert peak <= budget
    assert_same_bits(bits, plain_bits)
