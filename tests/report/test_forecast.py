"""The forecast does what `fit` does, since it runs the same policy."""

import os

import pytest
import torch
from torch import nn

import memstow
from memstow import _core
from memstow.torch._events import events
from memstow.torch._offload_folders import usual_folders
from memstow.torch._watch.op_log import OpLog
from processes import MiB, isolated_with_torch


def forecast_and_fit(model, loss_of, budget):
    """The forecast for one step, and the report of a real one."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train():
        for _ in range(4):
            loss_of().backward()
            optimizer.step()
            optimizer.zero_grad()

    events().add(log := OpLog())
    train()
    program = log.finish()
    assert program.steps == 2
    assert program.peak_bytes == pytest.approx(memstow.stats().peak_live_bytes, rel=0.02)
    outcome = program.run(budget, _core.measure_paces([*map(os.fsencode, usual_folders())]))
    memstow.fit(model, optimizer, budget=budget)
    train()
    job = memstow.explain().jobs[-1]
    assert outcome.do_ops_fit
    assert outcome.peak_bytes == pytest.approx(job.peak_bytes, rel=0.1)
    return outcome, job


@isolated_with_torch
def test_it_offloads_the_bytes_that_fit_does():
    memstow.install()
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(32)))
    outcome, job = forecast_and_fit(model, lambda: model(torch.randn(8, 512)).sum(), 48 * MiB)
    assert outcome.bytes_read / 2 == pytest.approx(job.bytes_read, rel=0.15)
    assert outcome.bytes_written / 2 == pytest.approx(job.bytes_written, rel=0.15)
    assert job.bytes_written > 48 * MiB


@isolated_with_torch
def test_it_knows_that_the_loss_by_rows_holds_one_copy_of_the_logits():
    memstow.install()
    model, tokens = nn.Sequential(nn.Embedding(99, 8), nn.Linear(8, 8192)), torch.arange(2048) % 99
    outcome, job = forecast_and_fit(
        model, lambda: nn.functional.cross_entropy(model(tokens), tokens), 88 * MiB
    )
    assert outcome.bytes_written == job.bytes_written == 0


def test_a_log_that_uses_an_unknown_storage_is_refused():
    operand = bytes([8, 0, 0, 0, 5]).ljust(32, b"\0")
    with pytest.raises(ValueError, match="storage that does not exist"):
        _core.LoggedProgram(operand)
