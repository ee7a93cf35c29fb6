"""With exact=False, `fit` slices the last projection with any loss that treats rows apart."""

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
    frozen,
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


def log_probabilities_and_entropy(logits):
    logs, chosen = (logits[:, :-1] / 0.7).log_softmax(-1), labels().clamp(min=0)[:, 1:, None]
    return (0.01 * (logs.exp() * logs).sum(-1) - logs.gather(-1, chosen)[..., 0]).mean()


def sequence_by_sequence(logits):
    chosen = torch.gather(logits, dim=-1, index=labels().clamp(min=0)[..., None])[..., 0]
    with torch.no_grad():
        pieces = (
            functional.softmax(each, dim=-1) for each in logits.reshape(-1, CLASSES).split(500)
        )
        confidence = torch.cat([each.amax(-1) for each in pieces]).view(BATCH, LENGTH)
    return (
        (torch.stack([torch.logsumexp(each, dim=-1) for each in logits]) - chosen) / confidence
    ).mean()


def with_a_temperature_in_place(logits):
    logits *= 2
    kept = logits[:, :-1][:, -380:]
    assert kept.div_(0.7) is kept
    return flat_loss(kept, labels()[:, -380:])


LOSSES = {
    "a temperature in place": with_a_temperature_in_place,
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
    "log-probabilities and entropy": log_probabilities_and_entropy,
    "sequence by sequence": sequence_by_sequence,
    "chosen rows": lambda logits: flat_loss(logits[labels() >= 0], labels()[labels() >= 0]),
    "two losses": lambda logits: flat_loss(logits) + logits.logsumexp(-1).square().mean(),
    "the largest": lambda logits: logits.max(-1).values.mean() + logits.topk(3).values.std(),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in LOSSES), ("mean", torch.bfloat16)]
)
def test_whole_logits_never_exist(name, dtype):
    actual, peak = outcome(head().to(dtype), LOSSES[name], budget=LOGITS_BYTES // 4, exact=False)
    assert peak < LOGITS_BYTES // 4
    assert memstow.explain().jobs[-1].sliced_rows >= BATCH * LENGTH * 0.8
    assert "the last projection and its loss" in str(memstow.explain())
    eager = outcome(head().to(dtype), LOSSES[name])[0]
    assert_as_accurate(actual, eager, outcome(head().to(dtype).double(), LOSSES[name])[0])


def test_distillation_has_neither_model_s_whole_logits():
    def distill(**settings):
        teacher, student, source = head().requires_grad_(False), head(), randn(BATCH, LENGTH, 8)
        for model in (teacher, student) if settings else ():
            memstow.fit(model, **settings)
        base = live_bytes()
        reset_peak()
        wanted, given = (teacher(source) / 2).softmax(-1), student(source).log_softmax(-1)
        (loss := functional.kl_div(given, wanted, reduction="batchmean")).backward()
        return [loss.detach(), *(p.grad for p in student.parameters())], peak_bytes() - base

    expected, (actual, peak) = distill()[0], distill(budget=LOGITS_BYTES // 3, exact=False)
    assert peak < LOGITS_BYTES // 3
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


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


def scaled_through_views(logits, late=lambda logits, part: part.cumsum(1)):
    sibling, part = logits[:, :9], logits[:, 2:]
    part /= 0.7
    part[1].mul_(3)
    return part[1].logsumexp(-1).mean() + late(logits, part).mean() + sibling.square().mean()


def scaled_and_hooked(logits, pick):
    # PyTorch itself crashes on a late hook if the base is a view, as a layer's result may be.
    logits = logits / 2
    part = logits[:, 1:].mul_(2)
    if pick == "base":
        logits.register_hook(lambda gradient: gradient.clamp(-1e-7, 1e-7))
    loss = part.logsumexp(-1).mean()
    if pick == "view":
        part.register_hook(lambda gradient: gradient.clamp(-1e-7, 1e-7))
    return loss


def scaled_under_a_detached_view(logits):
    earlier = logits.detach()[:, 1:]
    logits.mul_(2)
    return flat_loss(logits) * earlier.abs().mean()


def hooked_late(logits, pick=lambda logits: logits):
    picked = pick(logits)
    loss = picked.logsumexp(-1).mean() + logits.square().mean()
    picked.register_hook(lambda gradient: gradient.clamp(-1e-7, 1e-7))
    return loss


def hooked_and_read(logits):
    logits.register_hook(lambda gradient: gradient.clamp(-1e-7, 1e-7))
    return flat_loss(logits) + logits.cumsum(1).mean()


def differentiated(logits, **options):
    loss = flat_loss(logits)
    return loss * torch.autograd.grad(loss, logits, retain_graph=True, **options)[0].square().sum()


def with_retained_gradient(logits):
    logits.retain_grad()
    (loss := flat_loss(logits)).backward(retain_graph=True)
    return loss * logits.grad.abs().sum()


def with_a_tensor_that_changes(logits):
    offsets = torch.linspace(0, 1, CLASSES, dtype=logits.dtype, device=DEVICE)
    shifted = logits + offsets
    offsets.zero_()
    return flat_loss(shifted)


@pytest.mark.parametrize(
    "loss_of",
    [
        hooked_late,
        lambda logits: hooked_late(logits, lambda each: each[:, 1:]),
        lambda logits: hooked_late(logits, lambda each: each / 2),
        hooked_and_read,
        differentiated,
        lambda logits: differentiated(logits, create_graph=True),
        with_retained_gradient,
        with_a_tensor_that_changes,
        lambda logits: (logits - logits.logsumexp(-1, True)).exp().square().sum(),
        lambda logits: logits.softmax(1).square().sum() + logits[..., 5].mean(),
        lambda logits: logits[:, None, 3].sum(-1).mean() + logits[0, 0].logsumexp(-1),
        lambda logits: (logits.detach() * logits).transpose(0, 1).mean(-1)[7].sum(),
        lambda logits: Doubling.apply(logits[:, 1:] / 2.0).square().mean(),
        lambda logits: functional.cross_entropy(
            logits[..., :9].flatten(0, 1), labels().flatten() % 9
        ),
        lambda logits: functional.cross_entropy(logits, labels()[:, :1].expand(-1, CLASSES) % 9),
        changed_through_a_view,
        scaled_through_views,
        lambda logits: scaled_through_views(logits, lambda whole, _: whole.square()),
        lambda logits: scaled_and_hooked(logits, "base"),
        lambda logits: scaled_and_hooked(logits, "view"),
        lambda logits: differentiated(logits.div_(2), create_graph=True),
        scaled_under_a_detached_view,
        lambda logits: (logits.detach()[:, 1:].mul_(2), flat_loss(logits))[1],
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
    expected = functional.linear(model[:2](source), model[2].weight, model[2].bias)
    # This is how an average's weights are updated, and it leaves no trace in their versions.
    model[2].weight.data.zero_()
    assert type(logits) is not torch.Tensor
    assert_same_bits(logits.detach().cumsum(0), expected.detach().cumsum(0))
    memstow.unfit(model)


def test_trl_s_own_head_is_sliced_and_is_as_it_was_afterwards():
    from trl.kernels import chunked_logprob
    from trl.trainer.utils import add_fused_lm_head

    def run(**settings):
        torch.manual_seed(0)
        model, tokens = MODELS["Llama"]().to(DEVICE), labels().clamp(min=0)
        add_fused_lm_head(model, outputs=("log_probs", "entropy"))
        if settings:
            memstow.fit(model, offload=None, **settings)
        base = live_bytes()
        reset_peak()
        output = model(tokens, labels=tokens, fused_lm_head=True)
        (output.loss + output.entropy.mean()).backward()
        peak = peak_bytes() - base
        memstow.unfit(model)
        return [output.log_probs.detach(), *(p.grad for p in model.parameters())], peak

    usual_rows, (expected, plain_peak) = chunked_logprob.TOKEN_CHUNK_SIZE, run()
    actual, peak = run(budget=LOGITS_BYTES, exact=False)
    assert peak < LOGITS_BYTES < plain_peak
    assert memstow.explain().jobs[-1].sliced_rows == BATCH * (LENGTH - 1)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    assert usual_rows == chunked_logprob.TOKEN_CHUNK_SIZE
    assert_same_bits(run()[0], expected)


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
    program = Program(
        MODELS[name], lambda model, _: model(tokens, labels=tokens).loss, torch.optim.SGD
    )
    with pytest.raises(memstow.BudgetError, match="With exact=False") as refusal:
        program.run(LOGITS_BYTES // 2, offload=None)
    least = refusal.value.least_inexact_bytes
    assert least < 0.7 * refusal.value.least_bytes
    del refusal
    fitted = program.run(least, exact=False, offload=None)
    assert fitted.report.sliced_rows == tokens.numel()
    assert fitted.report.peak_bytes <= least


def test_a_loss_that_is_kept_holds_no_copy_of_the_weight():
    model, source = (
        memstow.fit(head(), budget="min", exact=False, offload=None),
        randn(BATCH, LENGTH, 8),
    )
    losses, counts = [], []
    for _ in range(3):
        losses.append(flat_loss(model(source)))
        losses[-1].backward()
        counts.append(live_bytes())
    assert counts[2] - counts[1] < model[2].weight.nbytes / 8


def steered():
    model = MODELS["Llama"]()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out - out.mean(1, True))
    return model


PROMPTED = {
    "a hook that looks along the prompt": steered,
    "a window that the model ignores": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL, sliding_window=32)
    ),
    "a decoder that is the head": lambda: transformers.ModernBertDecoderForCausalLM(
        transformers.ModernBertDecoderConfig(**SMALL, pad_token_id=0)
    ),
    "a model that looks ahead": MODELS["BERT"],
}


@pytest.mark.parametrize("name", PROMPTED)
def test_a_long_prompt_gives_the_plain_logits(name):
    model, tokens = PROMPTED[name]().to(DEVICE).eval(), labels().clamp(min=0)
    with torch.no_grad():
        expected = frozen(model(tokens).logits)
        memstow.fit(model, budget="min", exact=False)
        assert_same_bits(frozen(model(tokens).logits.cpu()), expected)
