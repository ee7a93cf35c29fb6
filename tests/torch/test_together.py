"""Every pair of features works, and gives the results of the heap alone."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import memstow
from bits import assert_same_bits
from memstow.torch._fit import usage
from processes import MiB

pytestmark = [
    pytest.mark.hooked(alone=True),
    pytest.mark.filterwarnings("error::memstow.BudgetWarning"),
]

# What cannot be switched off again comes last.
FEATURES = ("heap", "pools", "limit", "backend", "budget", "tuned", "fit", "numpy", "static")
PAIRS = sorted(itertools.combinations(FEATURES, 2), key=lambda pair: FEATURES.index(pair[1]))
ALL = FEATURES[2:]
ALL_BUT_ONE = [tuple(each for each in ALL if each != name) for name in ("fit", "tuned")]
KNOWN_FAULTS = {
    ALL: pytest.mark.xfail(
        reason="a tuned model's first call breaks the graph of a block that is compiled apart",
        raises=memstow.BudgetWarning,
        strict=True,
    ),
}
CASES = [
    pytest.param(case, marks=KNOWN_FAULTS.get(case, ())) for case in (*PAIRS, *ALL_BUT_ONE, ALL)
]


@pytest.fixture(autouse=True)
def dropping_goes_first(monkeypatch):
    """Otherwise it would depend on measured times whether anything is recomputed."""
    monkeypatch.setattr(usage, "_LEAST_PAGING_PRICE", 1.0)


class Block(nn.Sequential):
    def forward(self, x):
        """Under `Module.compile`, Dynamo passes over a `forward` that is PyTorch's own."""
        return super().forward(x)


def train(features):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.GELU(), nn.Conv2d(16, 8, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
    # `fit` leaves a model alone that is compiled whole, so there each block is compiled apart.
    middle = [Block(nn.Conv2d(16, 16, 1), nn.Tanh()) for _ in range(4)]
    every = [Block(*layers[:2]), *middle, Block(*layers[2:])]
    blocks = every if "fit" in features else []
    model = forward = nn.Sequential(*every)
    if "heap" in features:
        # Its tensors stay on the heap whatever comes next.
        memstow.install()
        model(torch.ones(1, 3, 8, 8))
    kind = "pooled" if "pools" in features else "heap"
    memstow.install(allocator=kind, limit="48MiB" if "limit" in features else None)
    if "numpy" in features:
        memstow.numpy.install(allocator=kind)
    if "tuned" in features:
        memstow.tune_convs(model, "1MiB", registry=REGISTRY)
    if {"backend", "budget"} & set(features):
        options = {"budget": "5MiB" if "budget" in features else None}
        for block in blocks:
            block.compile(backend="memstow", options=options)
        forward = model if blocks else torch.compile(model, backend="memstow", options=options)
    if "fit" in features:
        memstow.fit(model, budget="min")

    def step(number):
        images = torch.from_numpy(np.sin(np.arange(4 * 3 * 64 * 64, dtype=np.float32) * number))
        return torch.autograd.grad(forward(images.view(4, 3, 64, 64)).sum(), [*model.parameters()])

    step = memstow.static(step) if "static" in features else step
    results = [step(number) for number in range(1, 8)]
    if "fit" in features:
        assert memstow.explain().jobs[-1].recomputed
        memstow.unfit(model)
    if {"backend", "budget"} & set(features):
        assert memstow.explain().graphs[-1].budget == (5 * MiB if "budget" in features else None)
    if "tuned" in features:
        assert memstow.conv_choices(model)
    if "numpy" in features:
        before, array = memstow.allocator(kind).stats().live_bytes, np.ones(MiB, np.uint8)
        assert memstow.allocator(kind).stats().live_bytes == before + array.nbytes
    if "limit" in features:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**24)
    if "static" in features:
        assert ("another allocator" if "pools" in features else "replaying") in step.stats().state
    memstow.install(allocator=kind)
    return results


REGISTRY = memstow.Registry()


@pytest.mark.parametrize("pair", CASES, ids="+".join)
def test_a_pair(pair):
    expected, actual = train(()), train(pair)
    if "tuned" in pair:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    else:
        assert_same_bits(actual, expected)
