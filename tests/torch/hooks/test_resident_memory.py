"""Resident memory follows live tensors, and a warm program takes almost no page faults."""

import ctypes
import itertools
import random
import resource
import threading
import time
from pathlib import Path

import pytest

import memstow
from processes import KiB, MiB, call_in_new_process, isolated


def rss():
    return memstow.stats().rss_bytes


def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def resnet18(width=64):
    """Written out, since importing transformers would take longer than most of these tests."""
    from torch import nn

    def convolution(inputs, outputs, size, stride=1):
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.first = convolution(inputs, outputs, 3, stride)
            self.second = convolution(outputs, outputs, 3)
            self.shortcut = convolution(inputs, outputs, 1, 2) if stride > 1 else nn.Identity()

        def forward(self, x):
            return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = (Block(*pair) for pair in itertools.pairwise(widths))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1)).eval().requires_grad_(False)


def small_cnn():
    from torch import nn

    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*layers).requires_grad_(False)


@isolated
def test_random_widths_hold_no_more_than_the_widest():
    import torch

    memstow.install()
    model = resnet18(width=32)
    weights = memstow.stats().live_bytes
    model(torch.randn(1, 3, 160, 1600))
    widest = memstow.stats().peak_reserved_bytes
    sizes, samples = random.Random(0), []
    for _ in range(300):
        model(torch.randn(1, 3, 160, sizes.randint(100, 1600)))
        samples.append(rss())
    assert memstow.stats().peak_reserved_bytes - weights <= 1.25 * (widest - weights)
    # The kernel caches are full by then. Uncapped, they would take 10 MiB more.
    assert max(samples[125:]) - max(samples[:125]) < 5 * MiB


def print_peak_for_batches(least):
    import torch

    memstow.install()
    model, batches = small_cnn(), random.Random(0)
    for _ in range(100):
        model(torch.randn(batches.randint(least, 30), 3, 96, 96))
    print(memstow.stats().peak_rss_bytes)


def test_random_batches_peak_like_the_largest():
    varying, constant = (int(call_in_new_process(print_peak_for_batches, n)) for n in (10, 30))
    assert varying < constant + 12 * MiB


@isolated
def test_an_encoder_on_random_lengths_stays_flat():
    import torch

    memstow.install()
    encoder = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    lengths = random.Random(0)
    with torch.inference_mode():
        for call in range(10_000):
            encoder(torch.ones(1, lengths.randint(8, 256), 32))
            if call == 2000:
                warm = memstow.stats()
    assert memstow.stats().reserved_bytes <= warm.reserved_bytes
    assert rss() < warm.rss_bytes + 4 * MiB


@pytest.mark.parametrize("huge_pages", ["on", "not asked for", "refused by the kernel"])
@isolated
def test_warm_steps_take_almost_no_page_faults(huge_pages):
    import torch

    if huge_pages == "refused by the kernel":
        pr_set_thp_disable = 41
        assert ctypes.CDLL(None).prctl(pr_set_thp_disable, 1, 0, 0, 0) == 0
    memstow.install(huge_pages=huge_pages != "not asked for")
    model, images = resnet18(), torch.randn(6, 3, 224, 224)
    for _ in range(3):
        expected = model(images)
    before = faults()
    for _ in range(8):
        assert torch.equal(model(images), expected)
    # One step writes well over 20,000 small pages.
    assert faults() - before < 500
    assert memstow.stats().peak_reserved_bytes < memstow.stats().peak_live_bytes + 16 * MiB
    if huge_pages != "on":
        assert " 0 kB" in huge_page_line(model[0][0].weight.data_ptr())


def huge_page_line(address):
    with open("/proc/self/smaps") as lines:
        inside = False
        for line in lines:
            first = line.split()[0]
            if "-" in first:
                start, end = (int(part, 16) for part in first.split("-"))
                inside = start <= address < end
            elif inside and first == "AnonHugePages:":
                return line
    raise AssertionError("the address is not mapped")


@isolated
def test_release_returns_a_step_s_temporaries():
    import torch

    memstow.install(idle_seconds=None)

    def step(count):
        return sum(torch.ones(count, MiB).sum() for _ in range(2))

    step(1)
    warm = rss()
    step(125)
    held = memstow.stats()
    assert held.live_bytes == 0
    assert held.reserved_bytes >= 500 * MiB
    assert abs(held.rss_bytes - warm - held.reserved_bytes) < 30 * MiB
    assert memstow.release() == held.reserved_bytes
    assert rss() < warm + 4 * MiB


@pytest.mark.parametrize("size", [20 * KiB, 200 * KiB])
@isolated
def test_survivors_do_not_pin_their_pages(size):
    import torch

    memstow.install()
    torch.ones(MiB)
    memstow.release()
    start = rss()
    survivors = [torch.full((size // 4,), float(i)) for i in range(300 * MiB // size)][::32]
    memstow.release()
    assert rss() - start < 50 * MiB
    assert all((tensor == 32 * i).all() for i, tensor in enumerate(survivors))


@isolated
def test_idle_pages_go_back_with_no_further_call():
    import torch

    memstow.install(idle_seconds=1)
    kept = torch.ones(MiB)
    start = rss()
    torch.ones(50 * MiB)
    assert rss() > start + 150 * MiB
    deadline = time.monotonic() + 30
    statm = Path("/proc/self/statm")
    while int(statm.read_text().split()[1]) * resource.getpagesize() > start + 8 * MiB:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert kept.all()


@pytest.mark.parametrize("after_dense_work", [False, True])
@isolated
def test_a_big_empty_tensor_costs_what_is_written(after_dense_work):
    import torch

    memstow.install()
    torch.ones((25 if after_dense_work else 1) * MiB)
    start = rss()
    for _ in range(3):
        sparse = torch.empty(1536, MiB, dtype=torch.uint8)
        sparse[:, 0] = 1
        assert rss() < start + 40 * MiB
        del sparse
    assert memstow.stats().reserved_bytes < 110 * MiB


@pytest.mark.parametrize("percent", [25, 40, 80])
@isolated
def test_a_partly_written_buffer_causes_no_fault_storm(percent):
    import torch

    memstow.install()
    torch.ones(64 * MiB, dtype=torch.uint8)
    for turn in range(12):
        if turn == 4:
            before = faults()
        torch.empty(128 * MiB, dtype=torch.uint8)[: 128 * MiB * percent // 100].fill_(1)
    small_pages_written = 8 * (128 * MiB * percent // 100) // (4 * KiB)
    assert faults() - before < small_pages_written / 20


@isolated
def test_threads_that_come_and_go_leave_nothing():
    import torch

    memstow.install()
    model, images = small_cnn(), torch.randn(2, 3, 48, 48)
    expected, matches = model(images), []
    for number in range(200):
        thread = threading.Thread(target=lambda: matches.append(model(images).equal(expected)))
        thread.start()
        thread.join()
        if number == 4:
            fifth = memstow.stats()
    assert matches == [True] * 200
    assert memstow.stats().reserved_bytes == fifth.reserved_bytes
    assert memstow.stats().live_bytes == fifth.live_bytes
