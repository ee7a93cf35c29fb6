"""Runs one scenario in eager and compiled, and measures it."""

import contextlib
import gc
from types import SimpleNamespace

import torch

import memstow
from bits import assert_same_bits

BOTH = (None, "min")


def compiled(function, budget=None, **settings):
    return torch.compile(function, backend="memstow", options={"budget": budget}, **settings)


def assert_as_eager(scenario, budgets=BOTH, **settings):
    """`scenario` takes a function to compile with, and returns all that is to be compared."""

    def outcome(wrap):
        torch.compiler.reset()
        torch.manual_seed(0)
        return [scenario(wrap), torch.get_rng_state()]

    expected = outcome(lambda function: function)
    for budget in budgets:
        before = memstow.explain().graphs
        actual = outcome(lambda function, budget=budget: compiled(function, budget, **settings))
        graphs = memstow.explain().graphs
        assert graphs, "nothing was compiled"
        assert not any(graphs[-1] is old for old in before), "nothing was compiled"
        assert_same_bits(actual, expected, f"with budget {budget}, result")


def last_report():
    return memstow.explain().graphs[-1]


def state_of(model):
    gradients = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
    return [gradients, [tensor.clone() for tensor in model.state_dict().values()]]


@contextlib.contextmanager
def measured():
    """Gives `.peak`, in bytes above the start. A collection midway would hide some."""
    result = SimpleNamespace()
    gc.disable()
    try:
        memstow.reset_peak()
        start = memstow.stats().live_bytes
        yield result
        result.peak = memstow.stats().peak_live_bytes - start
    finally:
        gc.enable()
