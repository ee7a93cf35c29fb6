import pickle
import re
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import memstow
from harness import assert_as_eager, compiled, last_report, measured, state_of
from memstow._sizes import parse_size
from processes import MiB

pytestmark = pytest.mark.hooked


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = (
            nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
            for channels in (3, 8, 16)
        )

    def forward(self, images):
        fine = self.down(images)
        coarse = functional.dropout(self.middle(functional.max_pool2d(fine, 2)), 0.15)
        wide = functional.interpolate(coarse, scale_factor=2, mode="bilinear")
        return self.up(torch.cat([wide, fine], 1)).square().mean()


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4}
        config = transformers.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes)
        self.model = transformers.BertModel(config)

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state.square().mean()


def mlp(depth=8, width=64):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.GELU())))


@pytest.mark.parametrize(
    ("make", "batch", "budget"),
    [
        (UNet, lambda size: torch.randn(4, 3, size, size), 4 * MiB),
        (Bert, lambda size: torch.randint(99, (8, size)), 3 * MiB),
    ],
    ids=["UNet", "Bert"],
)
def test_training_fits_and_keeps_its_bits_as_shapes_change(make, batch, budget):
    peaks = []

    def train(wrap):
        model, results = make(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
        step = wrap(model)
        for size in (48, 64, 32, 60, 64):
            data = batch(size)
            torch._dynamo.mark_dynamic(data, [2, 3] if data.dim() == 4 else 1)
            with measured() as usage:
                loss = step(data)
                loss.backward()
            peaks.append(usage.peak)
            optimizer.step()
            results.append([loss, state_of(model)])
            optimizer.zero_grad()
        return results

    assert_as_eager(train, [budget])
    assert max(peaks[5:]) <= budget < 0.8 * max(peaks[:5])


def test_many_shapes_share_one_compilation_and_all_fit():
    model = mlp(4)
    step = compiled(lambda x: model(x).sum(), 2 * MiB, dynamic=True)
    step(torch.randn(100, 64))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in [*range(800, 1900, 100), 7, 1500]:
            data = torch.randn(rows, 64)
            model.zero_grad()
            with measured() as usage:
                step(data).backward()
            assert usage.peak <= last_report().peak_bytes <= 2 * MiB
            if rows in (7, 1500):
                assert bool(last_report().recomputed) == (rows == 1500)


def test_an_impossible_budget_names_the_least_and_that_is_met():
    model, data = mlp(), torch.randn(2048, 64)

    def loss(x):
        return model(x).sum()

    with pytest.raises(memstow.BudgetError, match=r"loss \(test_budgets.py") as caught:
        compiled(loss, "1 KiB")(data)
    least = caught.value.least_bytes
    assert pickle.loads(pickle.dumps(caught.value)).least_bytes == least
    named = re.search(r"at least (\S+ \S+)", str(caught.value))[1]
    assert least <= parse_size(named) < 1.1 * least
    for budget in (least, "min"):
        model.zero_grad()
        with measured() as usage:
            compiled(loss, budget)(data).backward()
        assert 0.9 * least < usage.peak <= least
    with pytest.raises(memstow.BudgetError):
        compiled(loss, least - 1)(data)


def test_a_looser_budget_recomputes_less_and_explain_says_so():
    model, data = mlp(), torch.randn(4096, 64)

    def loss(x):
        return model(x).sum()

    with measured() as eager:
        loss(data).backward()
    counts = []
    for budget in (5 * MiB, 12 * MiB, 100 * MiB):
        compiled(loss, budget)(data).backward()
        counts.append(sum(last_report().recomputed.values()))
        assert last_report().peak_bytes_before == pytest.approx(eager.peak, rel=0.1)
        assert (last_report().extra_seconds > 0) == (counts[-1] > 0)
    assert counts[0] > counts[1] > counts[2] == 0
    assert re.search(r"peak after +\S+ MiB \(budget: 5.0 MiB\)", str(memstow.explain()))


def test_inference_works_in_place():
    data = torch.randn(512, 512)
    step = compiled(lambda x: functional.gelu((x * 2).relu() + x).softmax(-1))
    step(data)
    with measured() as usage:
        step(data)
    assert usage.peak < 1.01 * data.nbytes


def test_backward_frees_each_activation_after_its_last_use():
    model, data = mlp(12, 256), torch.randn(128, 256)
    step = compiled(lambda x: model(x).sum())
    peaks = []
    for function in (lambda x: model(x).sum(), step, step):
        model.zero_grad()
        with measured() as usage:
            function(data).backward()
        peaks.append(usage.peak)
    assert peaks[2] <= peaks[0]


@pytest.mark.parametrize("budget", [None, "min"])
def test_accumulating_gradients_costs_no_more_than_in_eager(budget):
    model, data = mlp(8, 256), torch.randn(4, 256)
    peaks = []
    for step in (model, compiled(model, budget)):
        step(data).sum().backward()
        with measured() as usage:
            step(data).sum().backward()
        peaks.append(usage.peak)
    assert peaks[1] <= peaks[0] + (0 if budget is None else model[0].weight.nbytes)


def test_a_cache_is_updated_where_it_is():
    def append(cache, position, row):
        cache.index_copy_(0, position, row)
        cache[0] += 1
        return cache.sum()

    step, arguments = (
        compiled(append),
        (torch.zeros(999, 256), torch.tensor([5]), torch.ones(1, 256)),
    )
    step(*arguments)
    with measured() as usage:
        assert step(*arguments) == 3 * 256
    assert usage.peak < 16 * 1024


def test_a_frozen_convolution_does_not_keep_its_input():
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(8))).requires_grad_(False)
    image, step = torch.randn(2, 8, 64, 64, requires_grad=True), compiled(lambda x: model(x).sum())
    step(image)
    start = memstow.stats().live_bytes
    loss = step(image)
    assert memstow.stats().live_bytes - start < image.nbytes
    assert torch.equal(*(torch.autograd.grad(y, image)[0] for y in (loss, model(image).sum())))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).index_put((x > -9,), torch.tensor(1.0), accumulate=True),
        lambda x: torch.multinomial(x.softmax(1), 1),
        lambda x: ((x * 2).sin() + 1).softmax(0).exp(),
    ],
    ids=["scratch that depends on a mask", "no zeros allowed", "all in place"],
)
def test_the_first_call_fits_too(function):
    data = torch.randn(64, 1024)
    with measured() as usage:
        compiled(function, "min")(data)
    assert usage.peak <= last_report().peak_bytes < 1.1 * usage.peak


def test_retain_graph_warns_that_it_may_not_fit():
    model = mlp()
    loss = compiled(lambda x: model(x).sum(), 3 * MiB)(torch.randn(2048, 64))
    with pytest.warns(memstow.BudgetWarning, match="retain_graph"):
        loss.backward(retain_graph=True)


def test_an_unknown_ops_scratch_is_learned_from_its_first_run():
    @torch.library.custom_op("tests::wasteful", mutates_args=())
    def wasteful(x: torch.Tensor) -> torch.Tensor:
        return x + torch.ones(MiB)[0]

    wasteful.register_fake(torch.empty_like)
    step = compiled(lambda x: wasteful(x) * 2, MiB)
    with pytest.warns(memstow.BudgetWarning, match=r"takes 4\.0 MiB"):
        assert step(torch.ones(1)) == 4
    with pytest.raises(memstow.BudgetError, match=r"at least 4\.1 MiB"):
        step(torch.ones(1))


@pytest.mark.parametrize("in_loop", [False, True])
def test_graph_breaks_warn_once_and_only_with_a_budget(in_loop):
    def halve(x):
        return x.sin() / 2

    def straight(x):
        x = halve(x)
        torch._dynamo.graph_break()
        x = halve(x)
        torch._dynamo.graph_break()
        return halve(x)

    def looping(x):
        for _ in range(3):
            x = halve(x)
            torch._dynamo.graph_break()
        return x

    broken, data = looping if in_loop else straight, torch.ones(3)
    for function, budget, count in ((broken, None, 0), (broken, MiB, 1), (halve, MiB, 0)):
        torch.compiler.reset()
        step = compiled(function, budget)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert all(torch.equal(step(data), function(data)) for _ in range(2))
        assert [w.category for w in caught].count(memstow.BudgetWarning) == count


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"budget": "lots"}}, "budget.*'lots'"),
        ({"options": {"budget": 0.3}}, "budget.*0.3"),
        ({"options": {"budget": -1}}, "budget.*-1"),
        ({"options": {"budgte": 1}}, "'budgte'"),
        ({"options": {"cache": "no"}}, "cache.*'no'"),
        ({"mode": "max-autotune"}, "no modes"),
    ],
)
def test_bad_options_are_named(settings, message):
    with pytest.raises(memstow.ArgumentError, match=message):
        torch.compile(lambda x: x + 1, backend="memstow", **settings)(torch.ones(1))


def test_another_device_runs_but_cannot_have_a_budget():
    data = torch.ones(3, device="meta", requires_grad=True)
    compiled(lambda x: x.sin().exp().sum())(data).backward()
    assert data.grad.is_meta
    with pytest.raises(memstow.BudgetError, match="not on the CPU"):
        compiled(lambda x: x.sin(), MiB)(data)
