"""Random chains, sliced at random, give the values and gradients of the whole."""

import os
import random

import pytest
import torch
from torch.nn import functional

from harness import last_report
from slices import assert_as_accurate, inexact, sliced_at_random

pytestmark = pytest.mark.hooked

SEEDS = range(int(os.environ.get("RANDOM_PROGRAMS", "40")))
C = 4


def window(chance, *, dilates=True):
    size = chance.choice([1, 2, 3, 3, 5])
    stride, padding = chance.choice([1, 1, 2, 3]), chance.randint(0, size // 2)
    return size, stride, padding, chance.choice([1, 1, 2]) if dilates else 1


def image_step(chance):
    k, s, p, d = window(chance)
    weight, pads = f"w[..., :{k}, :{k}]", [chance.randint(0, 3) for _ in range(4)]
    bias, mode = chance.choice(["b", "None"]), chance.choice(["nearest", "bilinear", "bicubic"])
    return chance.choice(
        [
            f"F.conv2d(x, {weight}, b, {s}, {p + chance.randint(0, 2)}, {d})",
            f"F.conv2d(x, {weight}.detach(), None, ({s}, 1), ({p}, 1), ({d}, 1))",
            f"F.conv2d(x, w[:, :1, :3, :3], b, 1, 1, 1, {C}).tanh() + x",
            f"F.conv_transpose2d(x, {weight}, {bias}, {s}, {p}, {min(p, s - 1)}, 1, {d})",
            "F.conv_transpose2d(x, w[..., :2, :2], b, 2)",
            f"F.max_pool2d(x, {k}, {s}, {p}, {d}, ceil_mode={chance.random() < 0.5})",
            f"F.avg_pool2d(x, {k}, {s}, {p}, count_include_pad={chance.random() < 0.7})",
            f"F.pad(x, {pads}, {chance.choice(['constant', 'reflect', 'replicate'])!r})",
            f"F.pad(x, {[each - 1 for each in pads]}, value=0.5)",
            f"F.interpolate(x, scale_factor=2, mode={mode!r})",
            "dense(F.batch_norm(x, b.detach(), b.detach().exp(), b, b))",
            "dense(F.batch_norm(x, None, None, b, b, True)).sin()",
            "F.group_norm(x, 2, b, b)",
            "dense(F.instance_norm(x, weight=b)).sin()",
            f"F.linear(F.layer_norm(x.movedim(1, 3), [{C}], b), w[..., 0, 0], b).movedim(3, 1)",
            "x * x.mean((2, 3), keepdim=True).sigmoid()",
            "torch.cat([x[:, :1].cos(), x[:, 1:]], 1)",
            "x[:, :, 1:] - x[:, :, :-1]",
            "F.silu(x).contiguous(memory_format=torch.channels_last)",
            "F.dropout(x, 0.5)",
        ]
    )


IMAGE_ENDS = (
    "x",
    "x.square().mean()",
    "x.flatten(2) @ x.flatten(2).mT",
    "F.mse_loss(x, x.detach().flip(1))",
    "F.cross_entropy(x, labels(x.shape[0], *x.shape[2:]))",
    "(x.sum((0, 2)), x.amax(1))",
)


def token_step(chance):
    heads = "x.unflatten(-1, (2, -1)).transpose(1, 2)"
    attention = f"F.scaled_dot_product_attention({heads}, {heads}.sin(), {heads}.cos(), %s)"
    return chance.choice(
        [
            "F.linear(F.gelu(F.linear(x, w.flatten(1).T)), w.flatten(1), b) + x",
            f"F.layer_norm(x, [{C}], b, b)",
            f"F.rms_norm(x, [{C}], b)",
            "(x @ x.sin().mT).softmax(-1) @ x",
            attention % f"is_causal={chance.random() < 0.5}" + ".transpose(1, 2).flatten(2)",
            attention % "x.detach() @ x.detach().mT if len(x) == 1 else None"
            + ".transpose(1, 2).flatten(2)",
            "x + F.embedding(labels(*x.shape[:2]).clamp(min=0), w[..., 0, 0], padding_idx=1)",
            "x.cumsum(1) / 4",
            "x[:, :-1].contiguous()",
            "torch.cat(x.chunk(2, -1)[::-1], -1) * x",
            "x.transpose(0, 1).contiguous().tanh().transpose(0, 1)",
            "F.conv1d(x.mT, w[..., 0, :3], b, padding=2, dilation=2).mT",
            "x - x.mean(1, keepdim=True)",
            "F.dropout(x, 0.5)",
        ]
    )


TOKEN_ENDS = (
    "x",
    "F.cross_entropy(x.flatten(0, 1), labels(*x.shape[:2]).flatten(), b.detach().exp())",
    "F.cross_entropy(x.flatten(0, 1), labels(*x.shape[:2]).flatten(), reduction='none')",
    "F.cross_entropy(x.mT, labels(*x.shape[:2]), label_smoothing=0.1)",
    "x.log_softmax(-1).gather(2, labels(*x.shape[:2], 1).clamp(min=0)).sum(1)",
    "F.smooth_l1_loss(x, x.detach().roll(1, 2), reduction='sum')",
)


def labels(*sizes):
    numbers = torch.arange(torch.Size(sizes).numel()).view(sizes) * 7 % (C + 1)
    return numbers.where(numbers < C, -100)


def dense(x):
    """PyTorch's batch norm gives wrong gradients for a batch of one with a transposed gradient."""
    return x.flatten().view_as(x) if len(x) == 1 else x


def random_program(chance):
    """Returns the source, the function and its inputs. Programs whose sizes fail are drawn anew."""
    while True:
        is_image, batch = chance.random() < 0.6, chance.choice([1, 1, 2, 3, 5])
        step, ends = (image_step, IMAGE_ENDS) if is_image else (token_step, TOKEN_ENDS)
        lines = [f"x = {step(chance)}" for _ in range(chance.randint(2, 5))]
        source = "\n    ".join(["def program(x, w, b):", *lines, f"return {chance.choice(ends)}"])
        names = {"torch": torch, "F": functional, "labels": labels, "dense": dense}
        exec(source, names)
        rows = chance.randint(17, 45)
        sizes = (batch, C, rows, chance.randint(7, 13)) if is_image else (batch, rows, C)
        inputs = [torch.randn(sizes), torch.randn(C, C, 5, 5) / 5, torch.randn(C)]
        try:
            if all(
                each.isfinite().all()
                for each in outcome(names["program"], inputs, True)
                if each is not None
            ):
                return source, names["program"], inputs
        except (RuntimeError, ValueError):
            continue


def outcome(program, inputs, trains):
    inputs = [each.clone().requires_grad_(trains) for each in inputs]
    torch.manual_seed(1)
    results = program(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    if not trains:
        return results
    weights = [torch.arange(each.numel()).view(each.shape).add(1).sin() for each in results]
    torch.autograd.backward(results, [w.to(r.dtype) for w, r in zip(weights, results, strict=True)])
    return [*(each.detach() for each in results), *(each.grad for each in inputs)]


def test_random_chains():
    sliced_count = 0
    for seed in SEEDS:
        torch.compiler.reset()
        torch.manual_seed(seed)
        chance = random.Random(seed)
        source, program, inputs = random_program(chance)
        trains, doubles = chance.random() < 0.8, [each.double() for each in inputs]
        reference, note = outcome(program, doubles, trains), f"of seed {seed}:\n{source}\n"
        # In float64 only a wrong formula can show, and in float32 a poor way to add up shows too.
        is_double = seed % 4 != 0
        with sliced_at_random(chance):
            actual = outcome(
                inexact(program, "min", dynamic=False), doubles if is_double else inputs, trains
            )
        if is_double:
            torch.testing.assert_close(
                actual, reference, rtol=1e-9, atol=1e-9, msg=lambda text, note=note: f"{note}{text}"
            )
        else:
            assert_as_accurate(actual, outcome(program, inputs, trains), reference, note)
        sliced_count += bool(last_report().sliced)
    assert sliced_count > 0.8 * len(SEEDS)
