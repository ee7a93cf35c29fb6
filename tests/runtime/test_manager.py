"""PyTorch on each kind of allocator, leak checks, and an op written on the workspace."""

import inspect
import threading

import numpy as np
import pytest
import torch
from torch import nn

import memstow
from bits import assert_same_bits
from devices import KINDS, every_kind, new_device
from examples import sparse_embedding as op
from processes import MiB

# A leak check hooks NumPy for good.
pytestmark = pytest.mark.hooked(alone=True)


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3))
    for side in (40, 64, 40):
        model(torch.randn(4, 3, side, side)).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_install_takes_each_kind_and_tensors_survive_a_switch():
    results = []
    for kind in KINDS:
        memstow.install(allocator=kind, limit="64MiB")
        before = memstow.allocator(kind).stats().allocations
        results.append(train())
        assert memstow.allocator(kind).stats().allocations > before
        with pytest.raises(torch.OutOfMemoryError, match=r"limit 64.0 MiB"):
            torch.empty(2**25)
        memstow.install(allocator=kind)
    assert_same_bits(results[:-1], results[-1:] * 3, "gradients")
    results.clear()
    assert [memstow.allocator(kind).stats().live_bytes for kind in KINDS[:-1]] == [0, 0, 0]


@every_kind
def test_release_returns_a_step_s_temporaries_to_the_system(kind):
    memstow.install(allocator=kind)
    memstow.release()
    start = memstow.stats().rss_bytes
    [torch.ones(2**18 * size) for size in [1] * 100 + [20] * 20]
    held = memstow.stats()
    assert held.rss_bytes - start < held.reserved_bytes + 110 * MiB
    memstow.release()
    assert memstow.stats().rss_bytes - start < 30 * MiB


def test_a_step_says_why_a_pool_gets_no_plan():
    memstow.install(allocator="pooled")
    step = memstow.static(lambda: torch.ones(2**20).sum().item())
    assert [step(), step()] == [2**20] * 2
    assert "another allocator" in step.stats().state


def test_a_leak_has_its_size_source_and_line():
    kept, before = [], torch.ones(5)
    with pytest.raises(memstow.LeakError) as caught, memstow.no_leaks():  # noqa: PT012
        line = inspect.currentframe().f_lineno
        kept.append(torch.zeros(1))
        kept.append(np.ones(1, np.int32))
        kept.append(memstow.allocator("pooled").alloc(4))
        kept.append(memstow.allocator("heap").empty(MiB, "int32"))
        del before
    sizes, sources = (4, 4, 4, 4 * MiB), ("torch", "numpy", "direct", "direct")
    origins = [f"test_manager.py:{line + offset}" for offset in (1, 2, 3, 4)]
    assert list(caught.value.leaks) == list(zip(sizes, sources, origins, strict=True))
    assert f"4 bytes from NumPy at {origins[1]}" in str(caught.value)


def test_what_is_no_leak():
    earlier = np.ones(10)
    with memstow.no_leaks():
        earlier.resize(MiB, refcheck=False)
        for _ in range(3):
            with memstow.workspace(4) as block:
                flag = np.from_dlpack(block)
                flag[0] = 0
        cycle = [torch.ones(3), np.ones(3)]
        cycle.append(cycle)
        del cycle
        with memstow.workspace(3 * MiB), memstow.allocator("pooled").alloc(8):
            train()
    with pytest.raises(KeyError), memstow.no_leaks():
        raise KeyError(torch.ones(1))


def test_checks_nest_and_see_other_threads_and_hoarded_scratch():
    kept = []

    def hoard():
        for _ in range(2):
            with memstow.workspace(4) as block:
                kept.append(memoryview(block))

    with pytest.raises(memstow.LeakError, match="from workspace"), memstow.no_leaks():  # noqa: PT012
        thread = threading.Thread(target=hoard)
        thread.start()
        thread.join()
        with memstow.no_leaks():
            np.ones(3)
    device = new_device()
    with pytest.raises(memstow.LeakError, match=f"1 block leaked on {device}"):  # noqa: SIM117
        with memstow.no_leaks(device):
            kept.append(memstow.allocator("naive", device).alloc(4))


def sparse_weight(density, rows=50, width=3):
    stored = torch.randperm(rows)[: int(rows * density)].sort().values
    return op.RowSparse(stored, torch.randn(len(stored), width), rows)


@pytest.mark.parametrize("density", [0, 0.5, 1])
@pytest.mark.parametrize("shape", [(4, 30), (), (0, 2)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_the_sparse_embedding_equals_pytorch_s(density, shape, dtype):
    torch.manual_seed(0)
    weight, indices = sparse_weight(density), torch.randint(50, shape, dtype=dtype)
    dense = weight.to_dense().requires_grad_()
    expected = nn.functional.embedding(indices, dense)
    gradient = torch.randn_like(expected)
    expected.backward(gradient)
    assert torch.equal(op.forward(indices, weight), expected)
    found = op.backward(indices, gradient, 50)
    assert torch.equal(found.rows, indices.unique().long())
    assert torch.equal(found.to_dense(), dense.grad)


def test_the_sparse_embedding_leaks_nothing_in_100_000_calls():
    weight, gradient = sparse_weight(0.5), torch.ones(3, 3)
    good, bad = torch.tensor([1, 7, 1]), torch.tensor([1, -2, 50])
    calls = [
        lambda indices: op.forward(indices, weight),
        lambda indices: op.backward(indices, gradient, 50),
    ]
    messages = []
    with memstow.no_leaks():
        for number in range(100_000):
            try:
                calls[number % 2](good if number % 3 == 0 else bad)
            except IndexError as error:
                messages.append(str(error))
            if number == 100:
                warm = memstow.stats()
    assert set(messages) == {"index -2 at position 1 is out of range for 50 rows"}
    assert (len(messages), memstow.stats().live_bytes) == (66_666, warm.live_bytes)
