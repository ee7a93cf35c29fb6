"""The backend and compiled blocks on the device under test. TEST_DEVICE=cuda makes it a GPU."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import memstow
from bits import assert_same_bits
from training import (
    DEVICE,
    Program,
    Residual,
    collect_garbage,
    frozen,
    live_bytes,
    measured_device,  # noqa: F401
    peak_bytes,
    randn,
    reset_peak,
    stack,
)

pytestmark = pytest.mark.hooked


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 256), nn.Linear(256, 500)
        layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.1, functional.gelu, batch_first=True)
        layer.self_attn.dropout = 0.0
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(3))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class Convolutions(nn.Sequential):
    def __init__(self):
        layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU()) for _ in "1234"]
        super().__init__(*(module for layer in layers for module in layer), nn.MaxPool2d(2))

    def forward(self, x):
        return super().forward(x).square().mean()


SCALE = 1 if DEVICE == "cpu" else 32


def train(make, batch, budget):
    """The bits of three steps, and the highest peak of one, above what was live before it."""
    torch.compiler.reset()
    torch.manual_seed(0)
    step = model = make().to(DEVICE)
    if budget != "eager":
        step = torch.compile(model, backend="memstow", options={"budget": budget}, fullgraph=True)
    bits, peaks = [], []
    for _ in range(3):
        data = batch()
        model.zero_grad()
        collect_garbage()
        reset_peak()
        start = live_bytes()
        loss = step(data)
        loss.backward()
        peaks.append(peak_bytes() - start)
        bits.append(frozen([loss, [each.grad for each in model.parameters()]]))
    return bits, max(peaks[1:])


@pytest.mark.parametrize(
    ("make", "batch"),
    [
        (Tagger, lambda: torch.randint(500, (8 * SCALE, 128), device=DEVICE)),
        (Convolutions, lambda: randn(8 * SCALE, 16, 32, 32)),
    ],
)
def test_budgets_hold_with_the_bits_of_eager(make, batch):
    expected, eager_peak = train(make, batch, "eager")
    with pytest.raises(memstow.BudgetError) as caught:
        train(make, batch, 1)
    least = caught.value.least_bytes
    assert least < 0.75 * eager_peak
    for budget in (None, least):
        bits, peak = train(make, batch, budget)
        assert_same_bits(bits, expected)
        assert peak <= (budget or 1.02 * eager_peak)


def test_trials_make_up_no_operand_that_the_device_refuses():
    def function(x, counts):
        repeated = x.repeat_interleave(counts + 1, dim=0, output_size=12)
        picks = torch.multinomial(repeated.softmax(1), 1)
        return repeated.gather(1, picks), x.masked_scatter(x > 99, x[:1] * 2)

    arguments = randn(4, 8), torch.full((4,), 2, device=DEVICE)
    results = []
    for step in (function, torch.compile(function, backend="memstow", options={"budget": "min"})):
        torch.manual_seed(0)
        results.append(frozen(step(*arguments)))
    assert results[0] == results[1]


def graphs_named(name):
    return sum(report.name.startswith(name) for report in memstow.explain().graphs)


def test_fit_traces_one_block_for_all_and_keeps_the_budget():
    def varying(model, number):
        rows = (1024, 640, 1280)[number] * SCALE
        return model(randn(rows, 64).requires_grad_()).square().mean()

    def make():
        return stack(lambda: nn.Sequential(Residual()), depth=12)

    assert Program(make, varying).check(0.5, compile=True).report.recomputed
    assert graphs_named("Sequential.forward") == 1


def test_compiled_layers_of_a_language_model_are_copied_saved_and_restored():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=10, **sizes)
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    tokens = torch.randint(3, 99, (2, 16), device=DEVICE)
    expected = model(tokens, labels=tokens).loss
    memstow.fit(model, budget="1GiB", compile=True)
    try:
        model(tokens[:, :9], labels=tokens[:, :9]).loss.backward()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert torch.equal(model(tokens, labels=tokens).loss, expected)
            for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                assert torch.equal(other(tokens, labels=tokens).loss, expected)
            assert model.eval().generate(tokens, min_new_tokens=2, max_new_tokens=2).shape[1] == 18
        assert graphs_named("LlamaDecoderLayer.forward") == 1
    finally:
        memstow.unfit(model)
    assert not any(module._compiled_call_impl for module in model.modules())


def test_a_model_that_takes_no_use_cache_is_not_given_it():
    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids):
            return self.lm_head(self.model.embed_tokens(input_ids))

    config = transformers.LlamaConfig(vocab_size=9, hidden_size=32, num_hidden_layers=2)
    model = memstow.fit(Own(config).to(DEVICE), budget="1GiB", compile=True)
    try:
        assert model(torch.ones(1, 3, dtype=torch.int64, device=DEVICE)).shape == (1, 3, 9)
    finally:
        memstow.unfit(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*custom operator")
def test_blocks_that_inductor_compiled_are_recomputed_with_their_dropout():
    def make():
        model = stack()
        for block in model:
            block.compile()
        return model

    program = Program(make, lambda model, _: model(randn(1024 * SCALE, 64)).square().mean())
    assert len(program.check(0.5).report.recomputed) >= 4
