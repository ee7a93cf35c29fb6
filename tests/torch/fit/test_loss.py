"""Cross-entropy by rows has the bits of PyTorch's own, in less memory."""

import pytest
import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from torch.nn import functional

import memstow
from bits import assert_same_bits
from training import DEVICE, Program, live_bytes, measured_device, peak_bytes, randn, reset_peak

pytestmark = pytest.mark.hooked
__all__ = ["measured_device"]

ROWS, CLASSES = 333, 4099


def head():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, CLASSES))


def targets(ignored=-100):
    target = torch.randint(CLASSES, (ROWS,), device=DEVICE)
    target[::7] = ignored
    return target


def loss_and_gradient(compute, dtype, is_fitted):
    torch.manual_seed(0)
    model = head().to(DEVICE, dtype)
    if is_fitted:
        memstow.fit(model, budget="min")
    loss = compute(model)
    loss.backward(torch.rand_like(loss))
    memstow.unfit(model)
    return loss, model[0].weight.grad, model[1].weight.grad


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-100, 5])
@pytest.mark.parametrize("precision", ["float32", "float64", "bfloat16", "autocast"])
def test_the_same_bits(reduction, ignored, precision):
    dtype = getattr(torch, precision.replace("autocast", "float32"))

    def compute(model):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast"):
            logits = 9 * model(randn(ROWS, 16).to(dtype))
            return functional.cross_entropy(
                logits, targets(ignored), ignore_index=ignored, reduction=reduction
            )

    expected = loss_and_gradient(compute, dtype, False)
    assert_same_bits(loss_and_gradient(compute, dtype, True), expected)
    assert memstow.explain().jobs[-1].loss_rows == ROWS


def written_afterwards(logits):
    loss = nn.CrossEntropyLoss()(logits, targets())
    logits.detach().zero_()
    return loss


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits: functional.cross_entropy(logits, targets(), label_smoothing=0.1),
        lambda logits: functional.cross_entropy(
            logits, targets(), torch.rand(CLASSES, device=DEVICE)
        ),
        lambda logits: functional.cross_entropy(logits, randn(ROWS, CLASSES).softmax(1)),
        lambda logits: functional.cross_entropy(
            logits.t()[None], targets()[None], reduction="none"
        ),
        lambda logits: functional.cross_entropy(logits[:, 1:], targets().clamp(max=9)),
        lambda logits: functional.cross_entropy(logits, torch.full_like(targets(), -100)),
        lambda logits: functional.cross_entropy(logits, targets()) + logits.square().mean(),
        written_afterwards,
    ],
)
def test_other_forms_of_the_loss(loss):
    def compute(model):
        return loss(model(randn(ROWS, 16)))

    expected = loss_and_gradient(compute, torch.float32, False)
    assert_same_bits(loss_and_gradient(compute, torch.float32, True), expected)


@pytest.mark.devices("cpu", "sim")
def test_a_loss_after_the_model_takes_one_copy_of_the_logits_not_three():
    def loss(model, _):
        return functional.cross_entropy(model(randn(4 * ROWS, 16)), targets().repeat(4))

    Program(head, loss).check(0.45)
    Program(lambda: head()[1], loss).check(0.45)


def test_batched_gradients():
    def jacobian(model):
        losses = functional.cross_entropy(model(x), target, reduction="none")
        rows = torch.eye(ROWS, device=DEVICE)[:3]
        return torch.autograd.grad(losses, model[0].weight, rows, is_grads_batched=True)

    model, x, target = head().to(DEVICE), randn(ROWS, 16), targets()
    expected = jacobian(model)
    assert_same_bits(jacobian(memstow.fit(model, budget="1GiB")), expected)


def test_evaluation_takes_no_second_copy():
    model = memstow.fit(head().to(DEVICE), budget="min")
    with torch.no_grad():
        logits, target = model(randn(4 * ROWS, 16)), targets().repeat(4)
        reset_peak()
        before = live_bytes()
        functional.cross_entropy(logits, target)
    assert peak_bytes() - before < logits.nbytes / 4


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU does not recover from a bad index")
def test_a_bad_target_gets_pytorch_s_own_error():
    model = memstow.fit(head(), budget="min")
    with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
        functional.cross_entropy(model(randn(ROWS, 16)), targets(CLASSES))


def test_torchscript_and_the_compiler_still_see_cross_entropy():
    def loss(logits, target):
        return functional.cross_entropy(logits, target)

    model = memstow.fit(head().to(DEVICE), budget="min")
    logits, target = model(randn(ROWS, 16)), targets()
    for compiled in (
        torch.jit.script(loss),
        torch.compile(loss, backend="aot_eager", fullgraph=True),
    ):
        assert_same_bits(compiled(logits, target), loss(logits, target))


def test_half_precision_logits_get_no_float32_copy_from_transformers_or_accelerate(monkeypatch):
    # On a processor without bfloat16, oneDNN's own scratch is a float32 copy of the logits.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def make():
        config = transformers.LlamaConfig(
            vocab_size=8192,
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
        )
        model = transformers.LlamaForCausalLM(config)
        model.forward = convert_outputs_to_fp32(
            torch.autocast(DEVICE, torch.bfloat16)(model.forward)
        )
        return model

    def step(model, optimizer, _):
        tokens = torch.randint(8192, (4, 256), device=DEVICE)
        outputs = model(input_ids=tokens, labels=tokens)
        outputs.loss.backward()
        optimizer.step()

    outcome = Program(make, None, step=step, steps=2).check(0.4)
    float32_bytes = 4 * 256 * 8192 * 4
    assert outcome.peak_bytes - outcome.base_bytes < 1.5 * float32_bytes
