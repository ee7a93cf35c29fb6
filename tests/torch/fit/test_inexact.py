"""With exact=False, `fit` slices the last projection with its loss, and prefills in pieces."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import memstow
from bits import assert_same_bits
from slices import assert_as_accurate
from training import (
    DEVICE,
    Program,
    live_bytes,
    measured_device,
    peak_bytes,
    randn,
    reset_peak,
)

# Its budgets are small, so what other files' tests leave behind would pass them.
pytestmark = pytest.mark.hooked(alone=True)
__all__ = ["measured_device"]

BATCH, LENGTH, CLASSES = 3, 401, 4099
LOGITS_BYTES = BATCH * LENGTH * CLASSES * 4
SMALL = {
    "vocab_size": CLASSES,
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def head():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, CLASSES)).to(DEVICE)


def labels():
    found = torch.arange(BATCH * LENGTH, device=DEVICE).view(BATCH, LENGTH) * 37 % CLASSES
    return found.where(found % 7 > 0, -100)


def flat_loss(logits, target=None, **options):
    target = labels() if target is None else target
    return functional.cross_entropy(logits.reshape(-1, CLASSES), target.flatten(), **options)


def outcome(model, loss_of, **settings):
    torch.manual_seed(1)
    source = randn(BATCH, LENGTH, 8).to(model[0].weight.dtype)
    if settings:
        memstow.fit(model, **settings)
    base = live_bytes()
    reset_peak()
    loss = loss_of(model(source))
    loss.sum().backward()
    peak = peak_bytes() - base
    memstow.unfit(model)
    return [loss.detach(), *(p.grad for p in model.parameters())], peak


LOSSES = {
    "mean": flat_loss,
    "each row": lambda logits: flat_loss(logits, reduction="none"),
    "shifted": lambda logits: flat_loss(
        logits[..., :-1, :].contiguous(), labels()[:, 1:], reduction="sum"
    ),
    "classes second": lambda logits: nn.CrossEntropyLoss()(logits.transpose(1, 2), labels()),
    "capped": lambda logits: flat_loss(torch.tanh(logits / 3.0) * 3.0),
    "weighted and smoothed": lambda logits: flat_loss(
        logits,
        weight=torch.arange(1, CLASSES + 1, device=DEVICE).to(logits.dtype),
        label_smoothing=0.1,
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in LOSSES), ("mean", torch.bfloat16)]
)
def test_whole_logits_never_exist(name, dtype):
    actual, peak = outcome(head().to(dtype), LOSSES[name], budget=LOGITS_BYTES // 4, exact=False)
    assert peak < LOGITS_BYTES // 4
    assert memstow.explain().jobs[-1].sliced_rows >= BATCH * (LENGTH - 1)
    assert "the last projection and its loss" in str(memstow.explain())
    eager = outcome(head().to(dtype), LOSSES[name])[0]
    assert_as_accurate(actual, eager, outcome(head().to(dtype).double(), LOSSES[name])[0])


def test_nothing_changes_if_there_is_room():
    actual = outcome(head(), flat_loss, budget=5 * LOGITS_BYTES, exact=False)[0]
    assert_same_bits(actual, outcome(head(), flat_loss)[0])


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def changed_through_a_view(logits):
    copied = logits * 2.0
    logits[:, 1:].mul_(3)
    return flat_loss(logits) + copied.mean()


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda logits: flat_loss(logits) + logits.logsumexp(-1).square().mean(),
        lambda logits: Doubling.apply(logits[:, 1:] / 2.0).square().mean(),
        lambda logits: functional.cross_entropy(
            logits[..., :9].flatten(0, 1), labels().flatten() % 9
        ),
        lambda logits: functional.cross_entropy(logits, labels()[:, :1].expand(-1, CLASSES) % 9),
        changed_through_a_view,
    ],
)
def test_logits_that_are_read_are_right(loss_of):
    def reading(logits):
        assert type(logits) is not torch.Tensor, "the projection was not put off"
        return loss_of(logits)

    actual = outcome(head().double(), reading, budget="min", exact=False)[0]
    torch.testing.assert_close(actual, outcome(head().double(), loss_of)[0], rtol=1e-10, atol=1e-12)


def test_logits_keep_their_values_after_the_update():
    model, source = head(), randn(BATCH, LENGTH, 8)
    expected = model(source).detach()
    memstow.fit(model, budget="min", exact=False)
    logits = model(source)
    flat_loss(logits).backward()
    assert memstow.explain().jobs[-1].sliced_rows == BATCH * LENGTH
    for parameter in model.parameters():
        parameter.data -= parameter.grad
    assert (logits.shape, logits.dtype) == (expected.shape, expected.dtype)
    assert_same_bits(pickle.loads(pickle.dumps(logits.detach())), expected)
    model[2].requires_grad_(False)
    logits = model(source)
    model[2].weight.zero_()
    with pytest.raises(memstow.RecomputeError, match="frozen weight"):
        logits.argmax(-1)
    memstow.unfit(model)


MODELS = {
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)),
    "Gemma 2": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**SMALL, num_key_value_heads=1, head_dim=8, sliding_window=50)
    ),
    "BERT": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_refusal_says_how_low_a_language_model_goes(name):
    tokens = labels().clamp(min=0)[:, :200].contiguous()
    program = Program(MODELS[name], lambda model, _: model(tokens, labels=tokens).loss)
    with pytest.raises(memstow.BudgetError, match="With exact=False") as refusal:
        program.run(LOGITS_BYTES // 2, offload=None)
    least = refusal.value.least_inexact_bytes
    assert least < 0.7 * refusal.value.least_bytes
    del refusal
    fitted = program.run(least, exact=False, offload=None)
    assert fitted.report.sliced_rows == tokens.numel()
    assert fitted.report.peak_bytes <= least


@pytest.mark.parametrize("name", ["Llama", "Gemma 2"])
@pytest.mark.devices("cpu", "sim")
def test_a_long_prompt_is_prefilled_in_pieces(name):
    torch.manual_seed(0)
    model = MODELS[name]().to(DEVICE).eval()
    prompt = labels().clamp(min=0)
    mask = torch.ones_like(prompt)
    mask[0, :70] = 0
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    def generated(model):
        base = live_bytes()
        reset_peak()
        output = model.generate(prompt, attention_mask=mask, do_sample=False, **options)
        return [output.sequences, *output.logits], peak_bytes() - base

    expected, plain_peak = generated(model)
    fitted = copy.deepcopy(model)
    memstow.fit(fitted, budget=live_bytes() + plain_peak // 2, exact=False)
    actual, peak = generated(fitted)
    memstow.unfit(fitted)
    assert peak <= plain_peak // 2
    assert memstow.explain().jobs[-1].prefill_pieces > 1
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("name", ["Llama", "GPT-2", "OPT"])
def test_a_long_text_is_scored_in_pieces_without_whole_logits(name, has_labels):
    torch.manual_seed(0)
    sizes = {"vocab_size": 4000, "max_position_embeddings": 2048, "num_hidden_layers": 2}
    sizes |= {"hidden_size": 32, "num_attention_heads": 2}
    config = {
        "Llama": transformers.LlamaConfig(**sizes, intermediate_size=1024),
        "GPT-2": transformers.GPT2Config(**sizes, n_inner=1024),
        "OPT": transformers.OPTConfig(**sizes, ffn_dim=2048, word_embed_proj_dim=32),
    }[name]
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    tokens = torch.randint(4000, (2, 2000), device=DEVICE)
    options, room = {"labels": tokens} if has_labels else {}, 20 * 2**20
    with torch.no_grad():
        expected = model(tokens, **options)
        base = live_bytes()
        memstow.fit(model, budget=base + room, exact=False)
        reset_peak()
        actual = model(tokens, **options)
        assert peak_bytes() - base <= room < expected.logits.nbytes / 3
        assert memstow.explain().jobs[-1].prefill_pieces > 1
        memstow.unfit(model)
        torch.testing.assert_close(actual.loss, expected.loss)
        torch.testing.assert_close(actual.logits.clone(), expected.logits)
    assert "forward" not in vars(model.get_decoder())


def test_a_model_that_looks_ahead_is_called_whole():
    model, tokens = MODELS["BERT"]().to(DEVICE).eval(), labels().clamp(min=0)
    with torch.no_grad():
        expected = model(tokens).logits
        memstow.fit(model, budget="min", exact=False)
        assert_same_bits(model(tokens).logits.clone(), expected)
    memstow.unfit(model)
    assert memstow.explain().jobs[-1].prefill_pieces == 0
