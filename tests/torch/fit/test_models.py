"""`fit` holds any model to a budget with the same bits."""

import statistics

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from training import DEVICE, Program, Residual, mean_square, measured_device, randn, stack

pytestmark = pytest.mark.hooked
__all__ = ["measured_device"]

# The longest comes late, and the others are shorter than some that came before.
LENGTHS = (96, 64, 128, 80, 192, 96)
DECODER = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def tokens(number):
    return torch.randint(3, 1000, (4, LENGTHS[number]), device=DEVICE)


def language_loss(model, number):
    ids = tokens(number)
    return model(input_ids=ids, labels=ids).loss


def llama(**changes):
    config = transformers.LlamaConfig(**DECODER, attention_dropout=0.1, **changes)
    return transformers.LlamaForCausalLM(config)


def experts():
    config = transformers.MixtralConfig(
        **DECODER, num_local_experts=4, output_router_logits=True, router_jitter_noise=0.0
    )
    return transformers.MixtralForCausalLM(config)


def t5():
    config = transformers.T5Config(
        vocab_size=1000,
        d_model=64,
        d_kv=16,
        d_ff=192,
        num_layers=4,
        num_heads=4,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=1000, n_embd=64, n_layer=6, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def bert():
    options = {key: value for key, value in DECODER.items() if key != "num_key_value_heads"}
    return transformers.BertForMaskedLM(transformers.BertConfig(**options))


def autocast(loss):
    def wrapped(model, number):
        with torch.autocast(DEVICE, torch.bfloat16):
            return loss(model, number)

    return wrapped


@pytest.mark.parametrize("make", [llama, experts, t5, gpt2, bert])
@pytest.mark.parametrize("precision", [lambda loss: loss, autocast], ids=["float32", "autocast"])
def test_language_models_with_varying_lengths(make, precision):
    outcome = Program(make, precision(language_loss), steps=len(LENGTHS)).check(0.5)
    assert outcome.reports[4].recomputed
    # The experts' results are put back in order by indexing, which races if an index repeats.
    assert not outcome.report.kept or make is experts


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_resnet_of_nested_stages(layer_type, memory_format):
    def make():
        config = transformers.ResNetConfig(
            embedding_size=8,
            hidden_sizes=[32, 48, 64, 96],
            depths=[3, 3, 3, 2],
            layer_type=layer_type,
        )
        return transformers.ResNetForImageClassification(config).to(memory_format=memory_format)

    def loss(model, number):
        images = randn(16, 3, 96, LENGTHS[number]).contiguous(memory_format=memory_format)
        return model(images).logits.square().mean()

    fused = lambda parameters: torch.optim.AdamW(parameters, fused=True)  # noqa: E731
    outcome = Program(make, loss, fused, steps=len(LENGTHS)).check(0.6)
    assert any("stages.0" in name for name in outcome.reports[4].recomputed)


class Attributes(nn.Module):
    """Its blocks are attributes. One is called twice, one now and then, and one never."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.sometimes, self.never, self.fifth, self.last = stack(depth=6)

    def forward(self, x):
        x = self.twice(self.twice(self.first(x)))
        if torch.rand(()) < 0.5:
            x = self.sometimes(x)
        return self.last(self.fifth(x).tanh())


def test_blocks_that_are_attributes_repeated_or_skipped():
    outcome = Program(Attributes, mean_square, steps=8).check(0.5)
    assert outcome.reports[0].recomputed["twice"] == 2


class Functional(nn.Module):
    """It has no blocks at all: only simple layers, with functions between them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(24))

    def forward(self, x):
        for layer in self.layers:
            x = x + functional.dropout(functional.gelu(layer(x)), 0.1, self.training)
        return x


def flat():
    layers = (
        make()
        for _ in range(16)
        for make in (lambda: nn.Linear(64, 64), nn.SiLU, lambda: nn.BatchNorm1d(64))
    )
    return nn.Sequential(*layers)


@pytest.mark.parametrize("make", [Functional, flat])
@pytest.mark.devices("cpu", "sim")
def test_a_model_of_simple_layers_is_recomputed_about_once(make):
    outcome = Program(make, mean_square).check(0.45)
    assert statistics.mean(outcome.report.recomputed.values()) < 1.25


def test_nesting_goes_below_the_layers_inputs_alone():
    rows, depth = 2048, 64

    class Thin(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(64))

        def forward(self, x):
            return x + (x * self.scale).sin()

    outcome = Program(
        lambda: stack(Thin, depth), lambda model, _: mean_square(model, rows=rows)
    ).check(0.15, offload=None)
    assert outcome.peak_bytes - outcome.base_bytes < depth * rows * 64 * 4 / 3
    assert 2 <= max(outcome.report.recomputed.values()) <= 4


@pytest.mark.devices("cpu", "sim")
def test_pytorch_s_own_transformer():
    def make():
        return nn.Transformer(64, 4, 3, 3, 256, batch_first=True)

    def loss(model, number):
        return model(randn(8, LENGTHS[number], 64), randn(8, 48, 64)).square().mean()

    Program(make, loss, steps=len(LENGTHS)).check(0.5)


class UNet(nn.Module):
    """It passes its skip connections in a list that the blocks take from."""

    class Up(Residual):
        def forward(self, x, skips):
            return self.inner(x + skips.pop())

    def __init__(self):
        super().__init__()
        self.down, self.up = stack(depth=4), stack(self.Up, 4)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(x))
        for block in self.up:
            x = block(x, skips)
        return x


def test_skip_connections_in_a_list():
    assert "up.0" in Program(UNet, mean_square).check(0.5).reports[0].recomputed


@pytest.mark.skipif(DEVICE == "sim", reason="the simulated device has no fused cells")
def test_recurrent_layers():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.GRU(64, 64) for _ in range(4))

        def forward(self, x):
            for layer in self.layers:
                x, _ = layer(x)
            return x

    Program(Recurrent, lambda model, _: model(randn(24, 64, 64)).square().mean()).check(
        *((1.0, "min") if DEVICE == "cuda" else (0.6,))
    )


@pytest.mark.devices("cpu", "sim")
def test_a_cache_that_blocks_append_to_is_left_as_forward_made_it():
    def step(model, optimizer, _):
        ids = tokens(0)
        outputs = model(input_ids=ids, labels=ids, use_cache=True)
        outputs.loss.backward()
        assert outputs.past_key_values.get_seq_length() == ids.shape[1]
        assert len(outputs.hidden_states) == DECODER["num_hidden_layers"] + 1
        optimizer.step()

    outcome = Program(lambda: llama(output_hidden_states=True), None, step=step).check(0.6)
    assert outcome.report.recomputed


def test_transformers_own_checkpointing_is_not_doubled():
    def make():
        model = llama()
        model.gradient_checkpointing_enable()
        return model

    outcome = Program(make, language_loss).check(0.9)
    assert not any("layers" in name for report in outcome.reports for name in report.recomputed)
