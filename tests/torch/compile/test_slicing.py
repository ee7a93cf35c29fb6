"""With "exact": False, budgets below one op's floor are met by slices."""

import copy
import dataclasses
import itertools
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import memstow
from bits import assert_same_bits
from harness import compiled, last_report, measured
from memstow.torch._compile.fusion import fuser
from memstow.torch._compile.slicing import bodies, check
from slices import assert_as_accurate, inexact

pytestmark = pytest.mark.hooked

KiB, MiB = 2**10, 2**20


@pytest.fixture(autouse=True)
def budgets_hold():
    with warnings.catch_warnings():
        warnings.simplefilter("error", memstow.BudgetWarning)
        warnings.simplefilter("error", RuntimeWarning)
        yield


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(3000, 16), nn.Linear(16, 3000)

    def forward(self, tokens):
        logits = self.head(self.embed(tokens).tanh())[:, :-1]
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Encoder(nn.Module):
    """A U-Net in small, whose skip connection outlives the layers between."""

    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.up, self.last = nn.ConvTranspose2d(16, 16, 2, 2), nn.Conv2d(32, 1, 3, padding=1)

    def forward(self, image):
        skip = functional.silu(self.first(image))
        inner = self.up(self.inner(functional.avg_pool2d(skip, 2)).tanh())
        return self.last(torch.cat([skip, inner], 1)).square().mean()


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, use_cache=False).loss


def llama():
    config = transformers.LlamaConfig(
        vocab_size=2000,
        hidden_size=16,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    return Loss(transformers.LlamaForCausalLM(config))


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    return nn.Sequential(transformers.ResNetModel(config).eval()).eval()


def tokens(*sizes):
    return torch.randint(2000, sizes)


def outcome(model, source, wrap=lambda model: model, *, trains=True):
    """The result and the gradients, and the peak of computing them."""
    call = wrap(model)
    model.zero_grad()
    torch.manual_seed(1)
    with measured() as memory, torch.set_grad_enabled(trains):
        result = call(source)
        result = result if torch.is_tensor(result) else result.pooler_output
        if trains:
            result.backward()
    return [result.detach(), *(p.grad for p in model.parameters() if trains)], memory.peak


def reference(model, source, *, trains=True):
    source = source.double() if source.is_floating_point() else source
    return outcome(copy.deepcopy(model).double(), source, trains=trains)[0]


CASES = {
    "a large vocabulary": (Decoder, lambda: tokens(1, 700), True, 10),
    "a language model": (llama, lambda: tokens(2, 500), True, 8),
    "image rows in training": (Encoder, lambda: torch.randn(1, 3, 302, 70), True, 4),
    "image rows": (resnet, lambda: torch.randn(1, 3, 611, 200), False, 3),
    "a batch": (resnet, lambda: torch.randn(13, 3, 96, 96), False, 4),
}


@pytest.mark.parametrize("name", CASES)
def test_a_budget_far_below_eager_holds_from_the_first_call(name):
    make_model, make_source, trains, factor = CASES[name]
    torch.manual_seed(0)
    model, source = make_model(), make_source()
    eager, eager_peak = outcome(model, source, trains=trains)
    sliced = inexact(model, eager_peak // factor)
    for _ in range(2):
        actual, peak = outcome(model, source, lambda _: sliced, trains=trains)
        assert peak <= eager_peak // factor + 16 * KiB
    assert peak <= last_report().peak_bytes <= eager_peak // factor
    assert last_report().sliced
    assert_as_accurate(actual, eager, reference(model, source, trains=trains))


def test_nothing_is_sliced_if_the_budget_is_met_without():
    model, source = Decoder(), tokens(1, 300)
    eager = outcome(model, source)[0]
    outcome(model, source, lambda model: compiled(model, "min"))
    least = last_report().peak_bytes
    actual = outcome(model, source, lambda model: inexact(model, least))[0]
    assert not last_report().sliced
    assert_same_bits(actual, eager)


def test_slices_are_as_large_as_fit():
    model, source, counts = Decoder(), tokens(1, 700), []
    for budget in (MiB, 4 * MiB):
        outcome(model, source, lambda model, budget=budget: inexact(model, budget), trains=False)
        (chain,) = last_report().sliced
        counts.append(chain.slices)
        assert last_report().peak_bytes > budget * (chain.slices - 1) / chain.slices * 0.9
    assert counts[0] >= 3 * counts[1]
    assert (chain.shape, chain.is_backward) == ((700, 3000), False)
    assert f"in {chain.slices} slices, along dimension 0 of 700 x 3000" in str(memstow.explain())


def test_what_a_backward_chain_computes_again_counts_as_extra_time():
    outcome(Decoder(), tokens(1, 700), lambda model: inexact(model, 4 * MiB))
    report = last_report()
    assert any(chain.is_backward for chain in report.sliced)
    assert report.recomputed
    assert report.extra_seconds > 0
    assert report.seconds > 0


def test_a_refusal_names_a_least_that_works():
    model, source = Decoder(), tokens(1, 700)
    with pytest.raises(memstow.BudgetError, match='"exact": False') as exact:
        outcome(model, source, lambda model: compiled(model, MiB))
    least = exact.value.least_inexact_bytes
    assert least < exact.value.least_bytes / 10
    with pytest.raises(memstow.BudgetError) as lower:
        outcome(model, source, lambda model: inexact(model, least // 2))
    assert (lower.value.least_bytes, lower.value.least_inexact_bytes) == (least, None)
    for budget in (least, "min"):
        sliced = inexact(model, budget)
        peaks = [outcome(model, source, lambda _, sliced=sliced: sliced)[1] for _ in range(2)]
        assert peaks[1] <= last_report().peak_bytes <= least


def test_shapes_may_vary():
    model = Decoder()
    sliced = inexact(model, 2 * MiB)
    for sizes in ((2, 300), (3, 411), (2, 10), (5, 123)):
        source = tokens(*sizes)
        actual, peak = outcome(model, source, lambda _: sliced)
        assert peak <= 2 * MiB + 16 * KiB
        assert bool(last_report().sliced) == (sizes != (2, 10))
        assert_as_accurate(actual, outcome(model, source)[0], reference(model, source))


def test_batch_norm_and_dropout_in_training_stay_the_same():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 64, 3), nn.Dropout(), nn.Tanh()
    model, source = nn.Sequential(*layers).double(), torch.randn(8, 2, 40, 40).double()
    found = []
    for wrap in (lambda function: function, lambda function: inexact(function, "min")):
        own = copy.deepcopy(model)
        results = outcome(own, source, lambda m, wrap=wrap: wrap(lambda x: m(x).square().mean()))[0]
        found.append([results, own.state_dict(), torch.get_rng_state()])
    torch.testing.assert_close(found[1], found[0], rtol=1e-10, atol=1e-12)
    assert last_report().sliced
    assert not any("batch_norm" in kind for chain in last_report().sliced for kind in chain.ops)


def test_sums_of_half_precision_are_kept_wide():
    torch.manual_seed(0)
    model, source = Decoder().bfloat16(), tokens(1, 1500)
    actual = outcome(model, source, lambda model: inexact(model, "min"))[0]
    assert max(chain.slices for chain in last_report().sliced) > 30
    assert_as_accurate(actual, outcome(model, source)[0], reference(model, source))


def test_an_unused_output_leaves_its_parameters_without_gradients():
    heads, source = nn.ModuleList(nn.Linear(8, 2000) for _ in range(2)), torch.randn(600, 8)
    source.requires_grad_()
    both = inexact(
        lambda: [
            head(source.sin()).sqrt().nan_to_num().mean() if i else head(source.sin()).tanh().mean()
            for i, head in enumerate(heads)
        ],
        MiB,
    )
    both()[0].backward()
    assert last_report().sliced
    assert heads[1].weight.grad is None
    torch.testing.assert_close(
        source.grad, torch.autograd.grad(heads[0](source.sin()).tanh().mean(), source)[0]
    )


def test_gradients_accumulate_and_a_graph_can_be_kept():
    model, source = Decoder().double(), tokens(1, 400)
    once, sliced = outcome(model, source)[0][1:], inexact(model, 2 * MiB)
    once = [each.clone() for each in once]
    loss = sliced(source)
    with pytest.warns(memstow.BudgetWarning, match="retain_graph"):
        loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [3 * each for each in once])


def test_a_window_of_only_minus_infinity_keeps_its_index():
    def pooled(x):
        values, indices = functional.max_pool2d(
            x.repeat(1, 32, 1, 1).log(), 3, 1, 1, return_indices=True
        )
        return values.amax(1), indices.amin(1)

    source = torch.rand(1, 1, 200, 20) * (torch.arange(200) > 5)[:, None]
    assert_same_bits(inexact(pooled, 100 * KiB)(source), pooled(source))
    assert [chain.dim for chain in last_report().sliced] == [2]


@pytest.mark.parametrize("fault", ["skipped", "twice", "misplaced"])
def test_the_checker_refuses_a_wrong_loop(fault, monkeypatch):
    calls = []
    monkeypatch.setattr(bodies, "check_loop", lambda *arguments: calls.append(arguments))
    inexact(lambda x: x.repeat(1, 64).sin().sum(1), 64 * KiB)(torch.randn(500, 8))
    loop, *rest = calls[-1]
    check.check_loop(loop, *rest)
    first, second, *others = loop.slices
    slices = {
        "skipped": [first, *others],
        "twice": [first, second, second, *others],
        "misplaced": [first, second._replace(inputs=first.inputs), *others],
    }
    with pytest.raises(memstow.PlanError):
        check.check_loop(dataclasses.replace(loop, slices=slices[fault]), *rest)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exact": "no"}, "True or False"),
        ({"exact": False, "kernels": "triton"}, '"eager" or "inductor"'),
        ({"exact": False, "freeze": True}, 'needs "kernels"'),
        ({"kernels": "inductor"}, 'needs "exact": False'),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(memstow.ArgumentError, match=words):
        torch.compile(torch.sin, backend="memstow", options=options)(torch.ones(1))


class Gated(nn.Module):
    """Its many pointwise ops are what Inductor is good at."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 512), nn.Linear(512, 8)

    def forward(self, x):
        x = functional.dropout(self.up(x), 0.5, self.training)
        for _ in range(4):
            x = x * 0.5 + x.abs() * 0.25 - 0.125
        return self.down(x).square().mean()


@pytest.mark.parametrize(("budget", "trains"), [(MiB, False), (12 * MiB, True), (None, False)])
def test_inductor_s_kernels_keep_the_budget_and_see_new_weights(budget, trains):
    torch.manual_seed(0)
    model, source = Gated().train(trains), torch.randn(2000, 8)
    fused = inexact(model, budget, "inductor")
    for _ in range(2):
        with torch.no_grad():
            model.up.weight.data.mul_(2)
        eager, eager_peak = outcome(model, source, trains=trains)
        actual, peak = outcome(model, source, lambda _: fused, trains=trains)
        assert_as_accurate(actual, eager, reference(model, source, trains=trains))
    assert peak <= last_report().peak_bytes <= (budget or eager_peak)
    assert last_report().fused > 10
    assert "by Inductor" in str(memstow.explain())


def test_frozen_weights_are_frozen_again_when_they_change():
    torch.manual_seed(0)
    model, source = Gated().eval(), torch.randn(2000, 8)
    options = {"budget": MiB, "exact": False, "kernels": "inductor", "freeze": True}
    fused = torch.compile(model, backend="memstow", options=options)
    with torch.no_grad():
        for _ in range(2):
            model.up.weight.mul_(2)
            torch.testing.assert_close(fused(source), expected := model(source))
            assert last_report().fused > 10
        # Such a write is the one that frozen weights miss, which shows that they are frozen.
        model.up.weight.data.zero_()
        torch.testing.assert_close(fused(source), expected)


@pytest.mark.parametrize(("slow_trials", "is_fused"), [(4, True), (1000, False)])
def test_a_stretch_is_dropped_only_if_every_trial_is_slow(monkeypatch, slow_trials, is_fused):
    trials, measure = itertools.count(), fuser.measure

    def disturbed(*arguments):
        result, cost = measure(*arguments)
        return result, cost._replace(seconds=60.0 if next(trials) < slow_trials else 0.0)

    monkeypatch.setattr(fuser, "measure", disturbed)
    with torch.no_grad():
        inexact(Gated().eval(), None, "inductor")(torch.randn(2000, 8))
    assert (last_report().fused > 10) == is_fused
