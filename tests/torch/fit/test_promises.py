"""A budget is kept or refused, its slack is spent, and `explain` says what was done."""

import random
import sys
import warnings

import pytest
import torch
from torch import nn

import memstow
from bits import assert_same_bits
from memstow.torch._events import events
from memstow.torch._fit.fitter import Fitter
from processes import MiB, succeed
from training import (
    DEVICE,
    Program,
    Residual,
    live_bytes,
    mean_square,
    measured_device,
    peak_bytes,
    plain_step,
    randn,
    reset_peak,
    stack,
)

# A refusal's margin is a share of all live bytes, so other files' tensors would widen it.
pytestmark = [pytest.mark.hooked(alone=True), pytest.mark.devices("cpu", "sim")]
__all__ = ["measured_device"]

CATEGORIES = {
    "weights",
    "gradients",
    "optimizer state",
    "inputs",
    "activations",
    "temporaries",
    "other",
}


def test_no_more_is_dropped_than_the_budget_needs_from_the_first_step_on():
    def step(model, optimizer, loss):
        plain_step(model, optimizer, loss)
        fitter = events().listener(Fitter)
        if fitter and model in fitter.registry.fitting_of:
            (job,) = fitter.registry.fitting_of[model].jobs.values()
            dropped[share].append(job.panel.dropped_bytes)

    # Which layers give up a tensor depends on measured times, so bytes are compared.
    program, dropped = Program(stack, mean_square, step=step, steps=4), {0.35: [], 0.8: [], 1.3: []}
    for share in dropped:
        outcome = program.check(share, offload=None)
        used = (outcome.peak_bytes - outcome.base_bytes) / (
            outcome.report.budget - outcome.base_bytes
        )
        assert used > 0.95 or share > 1
        assert all(bool(each.recomputed) == (share < 1) for each in outcome.reports)
    assert min(dropped[0.35]) > 2 * max(dropped[0.8])
    assert min(dropped[0.8]) > max(dropped[1.3]) == 0


def test_a_job_that_fits_is_left_alone():
    def step(model, optimizer, loss):
        recorded.clear()
        plain_step(model, optimizer, loss)

    class Watching(Residual):
        def forward(self, x):
            recorded.append("Fake" in str(torch._C._dispatch_tls_local_include_set()))
            return super().forward(x)

    recorded = []
    for share, steps in (("auto", 1), (1.1, 3), (0.8, 3)):
        program = Program(lambda: stack(Watching), mean_square, step=step, steps=steps)
        outcome = program.run("auto") if share == "auto" else program.check(share)
        assert recorded == [share == 0.8] * 8
        assert (outcome.report.offloaded_bytes + outcome.report.extra_seconds > 0) == (share == 0.8)


def test_layers_that_are_unfrozen_late_in_a_run():
    def loss(model, number):
        model[:-1].requires_grad_(number >= 6)
        return mean_square(model)

    reports = Program(lambda: stack(depth=12), loss, steps=8).check(0.4, offload=None).reports
    assert (bool(reports[5].recomputed), bool(reports[6].recomputed)) == (False, True)


def test_a_loop_that_goes_on_for_longer_than_before():
    def loss(model, number):
        x = randn(256, 64)
        for _ in range(60 if number == 4 else 2):
            x = model(x)
        return x.square().mean()

    assert Program(Residual, loss, steps=5).check(0.4).report.recomputed


def test_a_workspace_that_is_taken_once_is_forgotten():
    def loss(model, number):
        value = mean_square(model)
        torch.empty(0 if number else 20 * MiB, dtype=torch.uint8, device=DEVICE)
        return value

    reports = Program(stack, loss).check(0.85, offload=None).reports
    assert (bool(reports[0].recomputed), bool(reports[2].recomputed)) == (True, False)


def test_min_recomputes_each_op_at_most_once():
    program = Program(lambda: stack(depth=24), mean_square, torch.optim.SGD)
    report = program.check(0.25, "min", offload=None).report
    assert set(report.recomputed.values()) == {1}


def test_one_long_batch_late_in_a_run():
    def loss(model, number):
        return mean_square(model, rows=4096 if number == 8 else 300 + 10 * (number % 3))

    reports = Program(lambda: stack(depth=16), loss, steps=11).check(0.3).reports
    assert (
        bool(reports[7].recomputed),
        bool(reports[8].recomputed),
        bool(reports[10].recomputed),
    ) == (False, True, False)


def test_explain():
    outcome = Program(stack, mean_square).check(0.45)
    report, weights = outcome.report, sum(each.nbytes for each in stack().parameters())
    assert report.peak_bytes == pytest.approx(outcome.peak_bytes, rel=0.01)
    assert report.by_category.keys() == CATEGORIES
    assert sum(report.by_category.values()) == report.peak_bytes
    assert report.by_category["weights"] == weights
    assert 0 < report.extra_seconds < report.total_extra_seconds
    assert f"{len(report.recomputed)} numbered layers" in str(memstow.explain())


def test_a_budget_below_the_weights_and_gradients_is_refused_at_once():
    model = stack().to(DEVICE)
    weights = sum(each.nbytes for each in model.parameters())
    with pytest.raises(memstow.BudgetError, match=r"weights.*gradients") as caught:
        memstow.fit(
            model, torch.optim.AdamW(model.parameters()), budget=3 * weights // 2, offload=None
        )
    assert 4 * weights < caught.value.least_bytes < 5 * weights
    assert "_fitted" not in vars(model)


def test_a_refusal_comes_before_any_update_and_its_least_is_enough_and_tight():
    program = Program(stack, lambda model, _: mean_square(model, rows=2048))
    plain = program.run()
    model = stack().to(DEVICE)
    optimizer, before = torch.optim.AdamW(model.parameters()), model[0].up.weight.tolist()
    memstow.fit(model, optimizer, budget=live_bytes() + 5 * MiB, offload=None)
    with pytest.raises(memstow.BudgetError, match=r"it needs \d.*activations.*weights") as caught:
        plain_step(model, optimizer, lambda model=model: mean_square(model, rows=2048))
    assert model[0].up.weight.tolist() == before
    assert 'offload="auto"' in str(caught.value)
    least = caught.value.least_bytes
    del model, optimizer, caught
    outcome = program.run(least, offload=None)
    assert outcome.peak_bytes <= least
    assert_same_bits(outcome.bits, plain.bits)
    with pytest.raises(memstow.BudgetError):
        program.run(plain.base_bytes + (least - plain.base_bytes) * 8 // 10, offload=None)


@pytest.mark.parametrize("is_kept", [False, True])
def test_code_outside_the_model_gets_one_warning(is_kept):
    def step(model, optimizer, loss):
        plain_step(model, optimizer, loss)
        hog = torch.zeros(64 * MiB, dtype=torch.uint8, device=DEVICE)
        optimizer.hog = hog if is_kept else None

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Program(stack, mean_square, step=step, steps=4).run(live_bytes() + 40 * MiB, offload=None)
    # A hog that is kept is still there when the next one is made, which is clearly higher.
    message, *others = messages_of(caught)
    assert len(others) == is_kept
    assert "Code outside the model" in message
    assert "passes a budget of" in message


def messages_of(caught):
    """Those about overshoots. A slow machine may also give one about time."""
    messages = (str(each.message) for each in caught if each.category is memstow.BudgetWarning)
    return [each for each in messages if "times as slow" not in each]


@pytest.mark.parametrize("is_training", [True, False])
def test_after_progress_a_long_batch_is_reported_if_it_is_clearly_higher(is_training):
    model = stack().to(DEVICE)
    optimizer, counts = torch.optim.AdamW(model.parameters()), []
    memstow.fit(model, optimizer, budget=live_bytes() + 8 * MiB, offload=None)
    plain_step(model, optimizer, lambda: mean_square(model, rows=64))
    for rows in (6000, 6010, 64, 12000):
        with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled(is_training):
            warnings.simplefilter("always")
            if is_training:
                plain_step(model, optimizer, lambda rows=rows: mean_square(model, rows=rows))
            else:
                mean_square(model, rows=rows)
        counts.append(len(messages_of(caught)))
    assert counts == [1, 0, 0, 1]


def test_an_overshoot_while_resuming_is_reported():
    model = memstow.fit(stack().to(DEVICE), budget=live_bytes() + 8 * MiB, offload=None)
    torch.zeros(20 * MiB, dtype=torch.uint8, device=DEVICE)
    with pytest.warns(memstow.BudgetWarning, match="Code outside the model"):
        mean_square(model, rows=8).backward()


def test_the_state_of_an_unknown_optimizer_is_a_warning_since_the_weights_have_changed():
    class Hoarding(torch.optim.SGD):
        def step(self):
            self.hoard = torch.zeros(20 * MiB, dtype=torch.uint8, device=DEVICE)
            super().step()

    model = memstow.fit(stack().to(DEVICE), budget=live_bytes() + 8 * MiB, offload=None)
    with pytest.warns(memstow.BudgetWarning, match="The run goes on"):
        plain_step(model, Hoarding(model.parameters()), lambda: mean_square(model, rows=8))


def test_batch_size_finders_carry_on_after_a_refusal_that_leaves_no_gradient():
    from accelerate import find_executable_batch_size
    from lightning.pytorch.utilities.memory import is_oom_error

    model = memstow.fit(stack().to(DEVICE), budget=live_bytes() + 8 * MiB, offload=None)

    @find_executable_batch_size(starting_batch_size=2400)
    def train(rows):
        assert all(each.grad is None for each in model.parameters())
        try:
            mean_square(model, rows=rows).backward()
        except memstow.BudgetError as error:
            assert is_oom_error(error)  # noqa: PT017
            assert memstow.explain().jobs[-1].was_refused
            raise
        return rows

    assert 100 < train() < 2400
    assert not memstow.explain().jobs[-1].was_refused


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": len}, "torch.nn.Module"),
        ({"model": nn.ReLU()}, "no parameters"),
        ({"optimizer": "adam"}, "torch.optim.Optimizer"),
        ({"budget": "lots"}, '"auto" or "min"'),
        ({"budget": 0.5}, "must be bytes"),
        ({"budget": None}, "must be bytes"),
        ({"exact": "no"}, "True or False"),
        ({"offload": True}, "a folder or None"),
        ({"offload": "/no/such/folder"}, "does not exist"),
        ({"offload": __file__}, "not a folder"),
        ({"offload": "/dev/shm"}, "in memory"),
    ],
)
@pytest.mark.devices("cpu")
def test_bad_arguments(arguments, words):
    with pytest.raises(memstow.ArgumentError, match=words):
        memstow.fit(**{"model": Residual(), **arguments})


def test_fitting_again_replaces_the_budget():
    model = stack().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    memstow.fit(model, optimizer, budget="min")
    plain_step(model, optimizer, lambda: mean_square(model))
    memstow.fit(model, budget="8GiB")
    for _ in range(2):
        plain_step(model, optimizer, lambda: mean_square(model))
    report = memstow.explain().jobs[-1]
    assert (report.budget, report.recomputed, report.offloaded_bytes) == (2**33, {}, 0)


def test_the_user_s_peak_counter_is_left_alone():
    reset_peak()
    torch.zeros(200 * MiB, dtype=torch.uint8, device=DEVICE)
    before = peak_bytes()
    model = memstow.fit(stack().to(DEVICE), budget="min")
    mean_square(model).backward()
    assert peak_bytes() == before > memstow.explain().jobs[-1].peak_bytes


@pytest.mark.devices("cpu")
def test_weights_that_are_older_than_the_hook_count():
    program = """
import memstow, torch
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
data = torch.ones(2**21)
memstow.fit(model, budget="1GiB")
model(torch.ones(1, 1024)).sum().backward()
print(round(memstow.explain().jobs[-1].peak_bytes / 2**20))
"""
    assert succeed(sys.executable, "-c", program).stdout == "40\n"


def random_block(chance, width):
    kind = chance.choice(["residual", "residual", "norm", "plain", "nested"])
    if kind == "residual":
        return Residual(width, chance.choice([0, 0.2]))
    if kind == "norm":
        return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(inplace=True))
    if kind == "plain":
        return chance.choice([nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, width), nn.RReLU()])
    return nn.Sequential(*(random_block(chance, width) for _ in range(chance.randint(2, 3))))


@pytest.fixture
def one_thread():
    """Threads that sleep between thousands of tiny kernels would take most of the time."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.mark.devices("cpu")
@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("seed", range(40))
def test_random_models_and_budgets(seed):
    chance = random.Random(seed)
    width, rows = chance.choice([32, 96, 200]), [chance.randint(64, 700) for _ in range(5)]
    kind = chance.choice(
        [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD, torch.optim.Adagrad]
    )
    is_autocast, passes, share = (
        chance.random() < 0.3,
        chance.choice([1, 1, 2]),
        chance.uniform(0.3, 1.1),
    )
    offload = chance.choice(["auto", "auto", None])

    def make():
        shape = random.Random(seed)
        blocks = [random_block(shape, width) for _ in range(shape.randint(2, 14))]
        return nn.Sequential(nn.Linear(8, width), *blocks, *blocks[:1], nn.Linear(width, 300))

    def loss(model, number):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_autocast):
            target = torch.randint(300, (rows[number],), device=DEVICE)
            return nn.functional.cross_entropy(model(randn(rows[number], 8)), target)

    def step(model, optimizer, loss):
        for _ in range(passes - 1):
            loss().backward()
        plain_step(model, optimizer, loss)

    program = Program(make, loss, lambda each: kind(each, lr=1e-3), step, len(rows))
    plain = program.run()
    budget = live_bytes() + int(share * (plain.peak_bytes - live_bytes()))
    # Only the first step can be refused. A later one that is longer gets a warning.
    for _ in range(3):
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", memstow.BudgetWarning)
                outcome = program.run(budget, offload=offload)
            break
        except memstow.BudgetError as error:
            assert error.least_bytes > budget  # noqa: PT017
            budget = error.least_bytes
    is_told = any("passes a budget" in str(each.message) for each in caught)
    assert is_told == (outcome.peak_bytes > budget)
    assert outcome.reports[0].peak_bytes <= budget or passes > 1
    assert_same_bits(outcome.bits, plain.bits)
