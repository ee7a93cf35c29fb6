"""Random programs with views, mutation and draws give eager's bits."""

import contextlib
import os
import random

import pytest
import torch
from torch.nn import functional

from harness import assert_as_eager

pytestmark = pytest.mark.hooked

SEEDS = range(int(os.environ.get("FUZZ_PROGRAMS", "12")))

# Every tensor is square, so that any two combine.
PURE = [
    "{0} + {1}",
    "{0} - {1}[0]",
    "{0} * {1}",
    "{0} * 0.5",
    "{0} @ {1} / 8",
    "{0}.relu()",
    "{0}.tanh()",
    "{0}.sin()",
    "{0}.clone()",
    "{0}.softmax(0)",
    "{0}.log_softmax(1)",
    "{0}.double().cos().float()",
    "{0} + {0}.t()",
    "functional.gelu({0})",
    "functional.dropout({0}, 0.15)",
    "functional.layer_norm({0}, {0}.shape[1:])",
    "torch.where({0} > 0, {1}, {0})",
    "torch.cat([{0}, {1}])[1:-1:2].repeat(2, 1)[: len({0})]",
    "{0} * torch.rand_like({1})",
]
VIEWS = ["{0}.t()", "{0}[:]", "{0}.detach()", "{0}.unsqueeze(0)[0]", "{0}.contiguous()"]
MUTATIONS = [
    "{0}.mul_(0.5)",
    "{0}.add_({1} * 1)",
    "{0}.relu_()",
    "{0}[1:].copy_({1}[:-1] * 2)",
    "{0}[:, 0].zero_()",
    "{0}.diagonal().add_(1)",
]


def random_source(chance):
    names, lines = ["a", "b", "c"], []
    for index in range(chance.randint(6, 22)):
        operands = chance.choice(names[-3:]), chance.choice(names)
        kind = chance.choices([PURE, VIEWS, MUTATIONS], [6, 2, 2])[0]
        lines.append(f"v{index} = " + chance.choice(kind).format(*operands))
        if kind is not MUTATIONS:
            names.append(f"v{index}")
    lines.append(f"return {names[-1]}, {', '.join(chance.sample(names, 2))}")
    return "def program(a, b, c):\n" + "".join(f"    {line}\n" for line in lines)


def random_program(chance):
    """One that eager can differentiate, wherever the loss comes from."""
    while True:
        source, scope = random_source(chance), {"torch": torch, "functional": functional}
        exec(source, scope)
        _, inputs = make_inputs(3, trains=True)
        with contextlib.suppress(RuntimeError):
            outputs = scope["program"](*inputs)
            sum(tensor.sum() for tensor in (*outputs, *inputs)).backward()
            if outputs[0].requires_grad:
                print(source)
                return scope["program"]


def make_inputs(size, trains):
    leaves = [torch.randn(size, size, requires_grad=trains) for _ in range(2)]
    return leaves, [leaves[0] * 1, leaves[1] * 1, torch.randn(size, size)]


@pytest.mark.parametrize("seed", SEEDS)
def test_program(seed):
    chance, trains = random.Random(seed), seed % 4 > 0
    program = random_program(chance)

    def scenario(wrap):
        step, results = wrap(program), []
        for size in (9, 20):
            leaves, inputs = make_inputs(size, trains)
            outputs = step(*inputs)
            if trains:
                # Tracing assumes that a gradient is laid out like the tensor that it is for.
                outputs[0].backward(torch.randn_like(outputs[0]))
            results.append([outputs, inputs, [leaf.grad for leaf in leaves]])
        return results

    assert_as_eager(scenario, [chance.choice([None, "min"])], dynamic=seed % 3 == 0)
