"""Every pair of features works, and gives the results of the heap alone."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import memstow
from bits import assert_same_bits

pytestmark = pytest.mark.hooked(alone=True)

# What cannot be switched off again comes last.
FEATURES = ("heap", "pools", "limit", "backend", "budget", "tuned", "numpy", "static")
PAIRS = sorted(itertools.combinations(FEATURES, 2), key=lambda pair: FEATURES.index(pair[1]))


def train(features):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.GELU(), nn.Conv2d(16, 8, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
    model = forward = nn.Sequential(*layers)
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
        forward = torch.compile(model, backend="memstow", options=options)

    def step(number):
        images = torch.from_numpy(np.sin(np.arange(4 * 3 * 64 * 64, dtype=np.float32) * number))
        return torch.autograd.grad(forward(images.view(4, 3, 64, 64)).sum(), [*model.parameters()])

    step = memstow.static(step) if "static" in features else step
    results = [step(number) for number in range(1, 5)]
    if "limit" in features:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**24)
    if "static" in features:
        assert ("another allocator" if "pools" in features else "replaying") in step.stats().state
    memstow.install(allocator=kind)
    return results


REGISTRY = memstow.Registry()


@pytest.mark.parametrize("pair", [*PAIRS, FEATURES[2:]], ids="+".join)
def test_a_pair(pair):
    expected, actual = train(()), train(pair)
    if "tuned" in pair:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    else:
        assert_same_bits(actual, expected)
