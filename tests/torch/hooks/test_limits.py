"""Running out of memory is an exception, after which the program can go on."""

import contextlib
import functools
import os
import resource
from pathlib import Path

import pytest

import memstow
from benchmarks.cgroups import memory_cgroup
from processes import TRANSFORMERS, GiB, MiB, call_in_new_process, isolated, isolated_with_torch


def filled(size):
    import torch

    return torch.ones(size, dtype=torch.uint8)


@isolated_with_torch
def test_the_error_has_the_numbers_and_leaves_counters_right():
    import torch

    memstow.install(limit="64MiB")
    kept = filled(40 * MiB)
    before = memstow.stats()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        filled(30 * MiB)
    for figure in ("requested 30.0 MiB", "live 40.0 MiB", "reserved 40.0 MiB", "limit 64.0 MiB"):
        assert figure in str(caught.value)
    after = memstow.stats()
    assert (after.live_bytes, after.allocations) == (before.live_bytes, before.allocations)
    assert filled(20 * MiB).all()

    memstow.install(limit="128MiB")
    assert filled(30 * MiB).all()
    memstow.install()
    assert filled(200 * MiB).all()
    with pytest.raises(torch.OutOfMemoryError, match="limit none"):
        torch.empty(2**60, dtype=torch.uint8)
    assert kept.all()


@functools.partial(isolated, preload=TRANSFORMERS)
def test_the_batch_size_finders_of_accelerate_and_lightning_settle():
    import tempfile

    import lightning
    import torch
    from accelerate.utils.memory import find_executable_batch_size
    from lightning.pytorch.tuner import Tuner

    class Greedy(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.batch_size, self.scale = 2, torch.nn.Parameter(torch.ones(()))

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(1000), self.batch_size)

        def training_step(self, batch):
            return self.scale * filled(len(batch) * MiB)[0]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    memstow.install(limit="60MiB")
    find = find_executable_batch_size(lambda batch: len(filled(batch * MiB)) // MiB, 128)
    assert 30 <= find() < 60
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder, logger=False)
        assert 30 <= Tuner(trainer).scale_batch_size(Greedy(), steps_per_trial=1) < 60


@isolated_with_torch
def test_a_program_halves_its_batch_and_goes_on():
    import torch
    from torch import nn

    memstow.install(limit="96MiB")
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU())
    batch, results = 256, []
    while len(results) < 3:
        torch.manual_seed(0)
        model.zero_grad()
        try:
            model(torch.randn(batch, 3, 64, 64)).mean().backward()
        except torch.OutOfMemoryError:
            batch //= 2
        else:
            results.append(model[0].weight.grad.clone())
    assert 8 <= batch < 128
    assert torch.equal(results[0], results[2])
    assert memstow.stats().peak_reserved_bytes <= 96 * MiB
    assert memstow.stats().live_bytes < MiB


@isolated_with_torch
def test_small_survivors_do_not_block_a_big_tensor():
    memstow.install(limit="512MiB")
    for _ in range(50):
        filled(300 * MiB)
        survivors = [filled(MiB) for _ in range(20)]
        assert filled(300 * MiB)[-1] == 1
    assert all(survivor.all() for survivor in survivors)
    assert memstow.stats().peak_reserved_bytes <= 344 * MiB


@isolated_with_torch
def test_cached_memory_does_not_count_against_a_larger_request():
    memstow.install(limit="128MiB")
    filled(64 * MiB)
    assert filled(96 * MiB).all()


@isolated_with_torch
def test_holes_between_survivors_are_given_up_for_a_request():
    memstow.install(limit="128MiB")
    survivors = [filled(100_000) for _ in range(1200)][::15]
    assert filled(100 * MiB).all()
    assert all(survivor.all() for survivor in survivors)


@pytest.mark.parametrize("limit_comes_first", [True, False])
@isolated_with_torch
def test_under_ulimit_v_numpy_still_gets_its_share(limit_comes_first):
    import numpy as np
    import torch

    (torch.ones(MiB) * 2).sum()  # starts the threads, whose stacks take addresses
    if not limit_comes_first:
        memstow.install()
        filled(MiB)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + GiB, resource.RLIM_INFINITY))
    memstow.install()
    survivors = []
    for size in (500, 600, 700):
        big = filled(size * MiB)
        survivors.append(filled(3 * MiB))
        del big
        assert np.ones(550 * MiB, np.uint8)[-1] == 1
    with pytest.raises(torch.OutOfMemoryError, match="ulimit -v"):
        filled(2 * GiB)
    assert filled(700 * MiB)[-1] == 1
    assert all(survivor.all() for survivor in survivors)


@pytest.fixture
def container():
    """A real cgroup of 700 MiB, inside the one that the tests run in."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(memory_cgroup(700 * MiB))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")
        yield folder


def fill_the_container(folder):
    (Path(folder) / "cgroup.procs").write_text(str(os.getpid()))
    import torch

    memstow.install(limit="auto")
    free, total = memstow.memory_info("cpu")
    assert 0 < free < total == 700 * MiB
    for size in (20 * MiB, 300_000):
        tensors = []
        with pytest.raises(torch.OutOfMemoryError, match="auto"):
            # Nothing is written until all are made, so the kernel has yet to count any of them.
            tensors.extend(torch.empty(size, dtype=torch.uint8) for _ in range(GiB // size))
        for tensor in tensors:
            tensor.fill_(1)
        assert len(tensors) * size > free - 100 * MiB
        del tensors, tensor
        memstow.release()
    print("survived")


def test_limit_auto_raises_where_a_container_would_kill(container):
    assert call_in_new_process(fill_the_container, str(container)) == "survived\n"
