"""Trains a model with and without `fit`, and compares every bit and the peak of live bytes.

TEST_DEVICE chooses the device: cpu, sim for the simulated one, or cuda under PyTorch's allocator.
"""

import functools
import gc
import os
import random
import sys
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import pytest
import torch
from torch import nn

import memstow
import sim_device
from bits import assert_same_bits
from memstow.torch._device import interface_for
from memstow.torch._events import events
from memstow.torch._fit import usage
from memstow.torch._fit.fitter import Fitter

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
IS_GPU = DEVICE != "cpu"
HAS_WRITE_BARRIER = torch.__version__ >= "2.13"
"""Without one, another thread's write to a recorded tensor is an error."""
if DEVICE == "sim":
    sim_device.load()


@pytest.fixture(autouse=True)
def measured_device(request, monkeypatch):
    """Import this into a test file. A warning about the budget fails a test that expects none.

    Whether a tensor is dropped or offloaded depends on measured times. So dropping goes first,
    except in a file that sets `MEASURES_PRICES`.
    """
    if not getattr(request.module, "MEASURES_PRICES", False):
        monkeypatch.setattr(usage, "_LEAST_PAGING_PRICE", 1.0)
    if DEVICE == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = False
    elif DEVICE == "cpu":
        memstow.install()
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    # The runs collect garbage often, which is quick once the imported libraries are set aside.
    _freeze_libraries(len(sys.modules))
    with warnings.catch_warnings():
        warnings.simplefilter("error", memstow.BudgetWarning)
        warnings.filterwarnings("default", ".* times as slow", memstow.BudgetWarning)
        yield
    # A budget holds for the whole process, so one that was left would reach the next test.
    fitter = events().listener(Fitter)
    for model in [m for each in fitter.registry.fittings for m in each.models] if fitter else ():
        memstow.unfit(model)


@functools.cache
def _freeze_libraries(_module_count):
    torch.optim.SGD([nn.Parameter(torch.ones(1))])
    collect_garbage()
    gc.freeze()


def collect_garbage():
    """Freeing one cycle can release others, through callbacks of weak references."""
    while gc.collect():
        pass


def live_bytes():
    return torch.accelerator.memory_allocated() if IS_GPU else memstow.stats().live_bytes


def peak_bytes():
    return torch.accelerator.max_memory_allocated() if IS_GPU else memstow.stats().peak_live_bytes


def reset_peak():
    (torch.accelerator.reset_peak_memory_stats if IS_GPU else memstow.reset_peak)()


def seed_everything(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def frozen(value):
    """A copy that takes no tensor memory, so that keeping it does not count against a budget."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu().contiguous()
        return (
            str(value.dtype),
            tuple(value.shape),
            dense.flatten().view(torch.uint8).numpy().tobytes(),
        )
    if isinstance(value, dict):
        return [(str(key), frozen(item)) for key, item in value.items()]
    return [frozen(item) for item in value] if isinstance(value, list | tuple) else value


def device_generator():
    return interface_for(torch.device(DEVICE)).default_generator()


def everything_of(model, optimizer):
    generators = [torch.get_rng_state(), device_generator().get_state()]
    state = optimizer.state_dict()
    state["state"] = dict(sorted(state["state"].items()))
    return frozen([model.state_dict(), state, generators, random.random(), numpy.random.rand()])


def plain_step(model, optimizer, loss):
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()


class Outcome(NamedTuple):
    bits: Any
    base_bytes: int
    """What was live before the model was made."""
    peak_bytes: int
    reports: list
    """The job's report after each step."""

    @property
    def report(self):
        return self.reports[-1]


@dataclass
class Program:
    make_model: Any
    loss: Any
    """Takes the model and the step's number."""
    make_optimizer: Any = lambda parameters: torch.optim.AdamW(parameters, lr=1e-3)
    step: Any = plain_step
    """Takes the model, the optimizer and a function that gives the loss."""
    steps: int = 3

    def run(self, budget=None, **options):
        collect_garbage()
        seed_everything()
        base_bytes = live_bytes()
        model = self.make_model().to(DEVICE)
        optimizer = self.make_optimizer(model.parameters())
        reset_peak()
        reports = []
        try:
            if budget is not None:
                memstow.fit(model, optimizer, budget=budget, **options)
            for number in range(self.steps):
                self.step(model, optimizer, lambda number=number: self.loss(model, number))
                reports += memstow.explain().jobs[-1:] if budget is not None else []
            peak = peak_bytes()
            return Outcome(everything_of(model, optimizer), base_bytes, peak, reports)
        finally:
            memstow.unfit(model)

    def check(self, share, budget=None, **options):
        """Asserts the plain run's bits within a share of its peak, which is the default budget."""
        plain = self.run()
        # Users leave deterministic algorithms off, and so does a test whose kernels allow it.
        if DEVICE == "cuda" and self.run().bits != plain.bits:
            torch.use_deterministic_algorithms(True)
            plain = self.run()
        collect_garbage()
        most_bytes = live_bytes() + int(share * (plain.peak_bytes - live_bytes()))
        fitted = self.run(budget or most_bytes, **options)
        assert_same_bits(fitted.bits, plain.bits)
        assert fitted.peak_bytes <= most_bytes
        return fitted


class Residual(nn.Module):
    def __init__(self, width=64, dropout=0.1):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def inner(self, x):
        return self.dropout(self.down(nn.functional.gelu(self.up(self.norm(x)))))

    def forward(self, x):
        return x + self.inner(x)


def stack(block=Residual, depth=8):
    return nn.Sequential(*(block() for _ in range(depth)))


def mean_square(model, _number=0, rows=1024):
    return model(randn(rows, 64)).square().mean()
