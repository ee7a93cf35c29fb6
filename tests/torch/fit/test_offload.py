"""Offloaded state is never lost or read too early, and leaves nothing behind."""

import contextlib
import ctypes
import mmap
import os
import resource
import signal
import sys
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import memstow
from bits import assert_same_bits
from memstow.torch._device import pinned_store
from memstow.torch._device.cpu import CpuDevice
from memstow.torch._fit import update
from memstow.torch._offload_folders import usual_folders
from processes import MiB, run
from training import (
    Program,
    collect_garbage,
    frozen,
    live_bytes,
    measured_device,
    plain_step,
    randn,
)

pytestmark = pytest.mark.hooked
__all__ = ["measured_device"]


def wide():
    return nn.Sequential(*(nn.Sequential(nn.Linear(300, 300), nn.Tanh()) for _ in range(24)))


def loss_of(model, _=0):
    return model(randn(16, 300)).square().mean()


class LazyStream:
    """Its copies happen only when someone waits for them, so a missing wait gives wrong bytes."""

    def __init__(self, _device=None):
        self.pending, self.started, self.finished = deque(), 0, 0

    def wait_stream(self, _):
        """The program's own stream is the CPU, whose work is always finished."""

    def record_event(self):
        mark = self.started
        return SimpleNamespace(synchronize=lambda: self.run_until(mark))

    def enqueue(self, destination, source):
        # A real stream holds addresses and no references, so memory that is freed early is lost.
        self.pending.append((destination.data_ptr(), source.data_ptr(), source.nbytes))
        self.started += 1
        destination.fill_(torch.nan)

    def run_until(self, mark):
        while self.finished < mark:
            ctypes.memmove(*self.pending.popleft())
            self.finished += 1


class LazyStore(pinned_store.PinnedStore):
    """The store of a GPU, over streams that are as late as they may be."""

    most_in_flight = 0

    def __init__(self):
        compute = SimpleNamespace(wait_event=lambda event: event.synchronize())
        cuda = SimpleNamespace(
            Stream=LazyStream, current_stream=lambda _: compute, stream=self.entered
        )
        super().__init__(torch.device("cpu"), cuda)

    @contextlib.contextmanager
    def entered(self, stream):
        self.current = stream
        yield
        in_flight = bool(self._inward.pending) + bool(self._outward.pending)
        LazyStore.most_in_flight = max(LazyStore.most_in_flight, in_flight)

    def _enqueue_copy(self, destination, source):
        self.current.enqueue(destination, source)

    def _map(self, offset, nbytes):
        return mmap.mmap(-1, nbytes)


@pytest.fixture
def lazy_device(monkeypatch):
    monkeypatch.setattr(CpuDevice, "open_store", lambda _: LazyStore())


def reading_state_at_once(model, optimizer, loss):
    plain_step(model, optimizer, loss)
    assert all(
        state["exp_avg"].isfinite().all() for state in optimizer.state_dict()["state"].values()
    )


@pytest.mark.parametrize("share", ["min", 0.6, 0.8])
def test_copies_that_finish_only_when_waited_for(lazy_device, share):
    assert (
        Program(wide, loss_of, step=reading_state_at_once, steps=4)
        .check(share)
        .report.offloaded_bytes
    )


def test_copies_in_both_directions_overlap_the_work(lazy_device):
    LazyStore.most_in_flight = 0
    fused = lambda parameters: torch.optim.AdamW(parameters, fused=True)  # noqa: E731
    # The activations need the room that the update then has for its copies.
    Program(wide, lambda model, _: model(randn(3000, 300)).square().mean(), fused).check(0.4)
    assert LazyStore.most_in_flight == 2


def test_the_lazy_device_does_show_a_missing_wait(lazy_device, monkeypatch):
    def install_without_waiting(self, move):
        held.append(move)
        return install(self, update._Move(update.Transfer(), move.items))

    held, install = [], update.Update._install
    monkeypatch.setattr(update.Update, "_install", install_without_waiting)
    program = Program(wide, loss_of)
    assert program.run("min").bits != program.run().bits


def started(**options):
    torch.manual_seed(0)
    model = wide()
    optimizer = torch.optim.AdamW(model.parameters())
    return memstow.fit(model, optimizer, budget="min", **options), optimizer


@pytest.mark.parametrize("has_state", [False, True])
def test_a_full_disk_is_an_error_before_any_state_moves(tmp_path, has_state):
    model, optimizer = started(offload=tmp_path)
    if has_state:
        memstow.unfit(model)
        plain_step(model, optimizer, lambda: loss_of(model))
        memstow.fit(model, optimizer, budget="min", offload=tmp_path)
    before = frozen([model.state_dict(), optimizer.state_dict()])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MiB, limits[1]))
    try:
        with pytest.raises(
            memstow.FileError, match=f"optimizer state in {tmp_path}.*No state was lost"
        ):
            plain_step(model, optimizer, lambda: loss_of(model))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_bits(frozen([model.state_dict(), optimizer.state_dict()]), before)
    plain_step(model, optimizer, lambda: loss_of(model))
    assert memstow.explain().jobs[-1].offloaded_bytes > 16 * MiB


def test_a_folder_that_is_memory_is_not_chosen(monkeypatch):
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    assert usual_folders()
    assert "/dev/shm" not in map(str, usual_folders())


def test_a_kill_leaves_no_file(tmp_path):
    program = f"""
import memstow, os, torch
model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(8)))
optimizer = torch.optim.Adam(model.parameters())
memstow.fit(model, optimizer, budget="min", offload={str(tmp_path)!r})
model(torch.ones(300)).sum().backward()
optimizer.step()
print({str(tmp_path)!r} in open("/proc/self/maps").read(), flush=True)
os.kill(os.getpid(), 9)
"""
    result = run(sys.executable, "-c", program)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "True\n")
    assert not list(tmp_path.iterdir())


def test_the_file_needs_few_descriptors_and_does_not_grow():
    def mappings():
        lines = open("/proc/self/maps").read().splitlines()  # noqa: SIM115
        return [line.split()[0] for line in lines if "(deleted)" in line]

    model, optimizer = started()
    plain_step(model, optimizer, lambda: loss_of(model))
    before, descriptors = set(mappings()), len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        plain_step(model, optimizer, lambda: loss_of(model))
    assert set(mappings()) <= before
    assert len(os.listdir("/proc/self/fd")) <= descriptors < 64


def test_a_forked_child_that_trains_does_not_change_its_parent_s_state():
    model, optimizer = started()
    plain_step(model, optimizer, lambda: loss_of(model))
    before = frozen(optimizer.state_dict())
    if (child := os.fork()) == 0:
        status = 1
        try:
            torch.set_num_threads(1)
            plain_step(model, optimizer, lambda: loss_of(model))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(frozen(optimizer.state_dict()), before)


def test_loading_state_of_another_type_keeps_the_budget():
    model, optimizer = started()
    plain_step(model, optimizer, lambda: loss_of(model))
    saved = optimizer.state_dict()
    saved["state"] = {
        key: {name: each.half() for name, each in state.items()}
        for key, state in saved["state"].items()
    }
    plain = torch.optim.AdamW(wide().parameters())
    plain.load_state_dict(saved)
    expected = frozen(plain.state_dict())
    del plain
    memstow.reset_peak()
    before = live_bytes()
    optimizer.load_state_dict(saved)
    assert memstow.stats().peak_live_bytes < before + MiB
    assert_same_bits(frozen(optimizer.state_dict()), expected)


def test_deleting_the_model_and_optimizer_frees_their_memory_at_once():
    collect_garbage()
    before = live_bytes()
    model, optimizer = started()
    plain_step(model, optimizer, lambda model=model: loss_of(model))
    del model, optimizer
    assert live_bytes() < before + MiB / 4
