"""Resident memory follows live tensors, and a warm program takes almost no page faults.

A bound has a control beside it: the same workload with memstow's remedy off, which must break
that bound. `pytest -s` prints the figures of both.
"""

import ctypes
import itertools
import json
import os
import random
import resource
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import memstow
from processes import KiB, MiB, call_in_new_process

# For workloads that count pages. On a slow machine, the idle timer would take some away midway.
NO_IDLE_RELEASE = {"idle_seconds": None}
POOLED = {"allocator": "pooled", **NO_IDLE_RELEASE}
GLIBC = None


def measure(workload, *arguments, env=None):
    """Runs the workload in a new process, and returns what it gave to `report`."""
    figures = json.loads(call_in_new_process(workload, *arguments, env=env))
    print(f"\n{workload.__name__}{arguments}: {figures}")
    return SimpleNamespace(**figures)


def report(**figures):
    print(json.dumps(figures))


def install(settings):
    if settings is not GLIBC:
        memstow.install(**settings)


def rss():
    """It is read from the kernel, since a call into memstow could prompt the heap to act."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def kernel_offers_huge_pages():
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return mode.exists() and "[never]" not in mode.read_text()


def refuse_huge_pages():
    pr_set_thp_disable = 41
    assert ctypes.CDLL(None).prctl(pr_set_thp_disable, 1, 0, 0, 0) == 0


def wait_until(condition):
    """The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def resnet18():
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

    widths = [64 * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = (Block(*pair) for pair in itertools.pairwise(widths))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1)).eval().requires_grad_(False)


def small_cnn():
    from torch import nn

    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*layers).requires_grad_(False)


def random_widths(settings, images=300):
    import torch

    install(settings)
    model = resnet18()
    weights = memstow.stats().live_bytes
    model(torch.randn(1, 3, 160, 1600))
    widest = memstow.stats().peak_reserved_bytes
    sizes, samples = random.Random(0), []
    for _ in range(images):
        model(torch.randn(1, 3, 160, sizes.randint(100, 1600)))
        samples.append(rss())
    report(
        times_the_widest=(memstow.stats().peak_reserved_bytes - weights) / (widest - weights),
        growth_after_50=max(samples) - max(samples[:50]),
        growth_after_125=max(samples) - max(samples[:125]),
    )


def test_random_widths_hold_no_more_than_the_widest():
    ours = measure(random_widths, {})
    uncapped = measure(random_widths, {"kernel_cache": None})
    # A peak only rises, so the first images are proof enough.
    pooled = measure(random_widths, {**POOLED, "max_cached": None}, 10)
    assert ours.times_the_widest <= 1.25 < pooled.times_the_widest
    assert ours.growth_after_50 < 8 * MiB < uncapped.growth_after_50
    # The capped kernel caches are full by then, so the bound is tighter.
    assert ours.growth_after_125 < 5 * MiB < uncapped.growth_after_125


def random_batches(settings, least):
    import torch

    install(settings)
    model, batches = small_cnn(), random.Random(0)
    for _ in range(100):
        model(torch.randn(batches.randint(least, 30), 3, 96, 96))
    report(peak=memstow.stats().peak_rss_bytes)


def test_random_batches_peak_like_the_largest():
    def cost_of_varying(settings):
        varying, constant = (measure(random_batches, settings, least) for least in (10, 30))
        return varying.peak - constant.peak

    assert cost_of_varying({}) < 12 * MiB < cost_of_varying(POOLED)


def random_lengths(settings, calls=10_000, is_watched=False):
    import torch

    def watch():
        while not is_done.wait(0.001):
            memstow.stats()

    install(settings)
    encoder = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    lengths, is_done = random.Random(0), threading.Event()
    with torch.inference_mode():
        for call in range(calls):
            encoder(torch.ones(1, lengths.randint(8, 256), 32))
            if call == 2000:
                warm = memstow.stats()
                if is_watched:
                    threading.Thread(target=watch, daemon=True).start()
    is_done.set()
    end = memstow.stats()
    # Peaks are compared, since the idle timer may have just taken a page that is needed again.
    report(
        reserved=end.peak_reserved_bytes,
        reserved_growth=end.peak_reserved_bytes - warm.peak_reserved_bytes,
        rss_growth=end.rss_bytes - warm.rss_bytes,
    )


def test_an_encoder_on_random_lengths_stays_flat():
    ours = measure(random_lengths, {})
    assert ours.reserved_growth == 0
    assert ours.rss_growth < 4 * MiB
    # A pool is flat too once it has met every length, so it is the level that tells them apart.
    assert ours.reserved <= 8 * MiB < measure(random_lengths, POOLED, 2001).reserved


def test_reading_the_counters_does_not_grow_the_heap():
    """Each reading sends other threads down the slow path, which must take no more memory.

    The idle timer reads them too, but so seldom that the test above would fail only now and then.
    """
    assert measure(random_lengths, {}, 4000, True).reserved_growth == 0


def warm_steps(settings, is_refused):
    import torch

    if is_refused:
        refuse_huge_pages()
    install(settings)
    model, images = resnet18(), torch.randn(6, 3, 224, 224)
    for _ in range(3):
        expected = model(images)
    before = faults()
    for _ in range(8):
        assert torch.equal(model(images), expected)
    report(
        faults=faults() - before,
        waste=memstow.stats().peak_reserved_bytes - memstow.stats().peak_live_bytes,
        huge_bytes=huge_bytes_around([each.data_ptr() for each in model.parameters()]),
    )


def huge_bytes_around(addresses):
    """Sums over the mappings that hold any of the addresses."""
    found = []
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first = line.split()[0]
        if "-" in first:
            start, end = (int(part, 16) for part in first.split("-"))
            inside = any(start <= address < end for address in addresses)
        elif inside and first == "AnonHugePages:":
            found.append(int(line.split()[1]) * KiB)
    assert found, "no address is mapped"
    return sum(found)


@pytest.fixture(scope="module")
def warm_step_controls():
    # The naive allocator keeps no freed page. Huge pages would hide most of its faults.
    naive = measure(warm_steps, {"allocator": "naive"}, True)
    return SimpleNamespace(faults=naive.faults, waste=measure(warm_steps, POOLED, False).waste)


@pytest.mark.parametrize("huge_pages", ["on", "not asked for", "refused by the kernel"])
def test_warm_steps_take_almost_no_page_faults(huge_pages, warm_step_controls):
    settings = {"huge_pages": huge_pages != "not asked for", **NO_IDLE_RELEASE}
    ours = measure(warm_steps, settings, huge_pages == "refused by the kernel")
    assert ours.faults < 500 < warm_step_controls.faults
    assert ours.waste < 16 * MiB < warm_step_controls.waste
    assert (ours.huge_bytes > 0) == (huge_pages == "on" and kernel_offers_huge_pages())


def released_temporaries():
    import torch

    memstow.install(**NO_IDLE_RELEASE)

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
    report(with_release=rss() - warm, without=held.rss_bytes - warm)


def test_release_returns_a_step_s_temporaries():
    growth = measure(released_temporaries)
    assert growth.with_release < 4 * MiB < growth.without


def scattered_survivors(size):
    import torch

    memstow.install(**NO_IDLE_RELEASE)
    torch.ones(MiB)
    memstow.release()
    start = rss()
    survivors = [torch.full((size // 4,), float(i)) for i in range(300 * MiB // size)][::32]
    without = rss() - start
    memstow.release()
    report(with_release=rss() - start, without=without)
    assert all((tensor == 32 * i).all() for i, tensor in enumerate(survivors))


@pytest.mark.parametrize("size", [20 * KiB, 200 * KiB])
def test_survivors_do_not_pin_their_pages(size):
    growth = measure(scattered_survivors, size)
    assert growth.with_release < 50 * MiB < growth.without


def idle_spell(idle_seconds, bound):
    import torch

    memstow.install(idle_seconds=idle_seconds)
    kept = torch.ones(MiB)
    start = rss()
    # It is measured while it lives, since the timer may take its pages at any time after that.
    temporary = torch.ones(50 * MiB)
    assert rss() > start + 150 * MiB
    del temporary
    if idle_seconds is None:
        time.sleep(2)
    else:
        wait_until(lambda: rss() - start < bound)
    report(growth=rss() - start)
    assert kept.all()


def test_idle_pages_go_back_with_no_further_call():
    bound = 8 * MiB
    assert measure(idle_spell, 1, bound).growth < bound < measure(idle_spell, None, bound).growth


def big_empty_tensors(settings, after_dense_work):
    import torch

    install(settings)
    torch.ones((25 if after_dense_work else 1) * MiB)
    start, samples = rss(), []
    for _ in range(3):
        sparse = torch.empty(1536, MiB, dtype=torch.uint8)
        sparse[:, 0] = 1
        samples.append(rss())
        del sparse
    report(growth=max(samples) - start, reserved=memstow.stats().reserved_bytes)


@pytest.mark.parametrize("after_dense_work", [False, True])
def test_a_big_empty_tensor_costs_what_is_written(after_dense_work):
    ours = measure(big_empty_tensors, NO_IDLE_RELEASE, after_dense_work)
    assert ours.growth < 40 * MiB
    pooled = measure(big_empty_tensors, POOLED, after_dense_work)
    assert ours.reserved < 110 * MiB < pooled.reserved
    if kernel_offers_huge_pages():
        # With this variable, PyTorch asks for huge pages without seeing what gets written.
        always_huge = {"THP_MEM_ALLOC_ENABLE": "1"}
        control = measure(big_empty_tensors, GLIBC, after_dense_work, env=always_huge)
        assert control.growth > 40 * MiB


def partly_written_buffers(settings, written_bytes):
    import torch

    if settings is GLIBC:
        # A kernel that gives huge pages unasked would hide most of glibc's faults.
        refuse_huge_pages()
    install(settings)
    torch.ones(64 * MiB, dtype=torch.uint8)
    for turn in range(12):
        if turn == 4:
            before = faults()
        torch.empty(128 * MiB, dtype=torch.uint8)[:written_bytes].fill_(1)
    report(faults=faults() - before)


@pytest.mark.parametrize("percent", [25, 40, 80])
def test_a_partly_written_buffer_causes_no_fault_storm(percent):
    written_bytes = 128 * MiB * percent // 100
    small_pages_written = 8 * written_bytes // (4 * KiB)
    ours = measure(partly_written_buffers, NO_IDLE_RELEASE, written_bytes)
    glibc = measure(partly_written_buffers, GLIBC, written_bytes)
    assert ours.faults < small_pages_written / 20 < glibc.faults


def passing_threads(do_exit, count=200):
    import torch

    memstow.install(**NO_IDLE_RELEASE)
    model, images = small_cnn(), torch.randn(2, 3, 48, 48)
    expected, matches = model(images), []
    has_run = threading.Semaphore(0)

    def work():
        matches.append(model(images).equal(expected))
        has_run.release()
        if not do_exit:
            threading.Event().wait()

    lasting = set(os.listdir("/proc/self/task"))
    for number in range(count):
        threading.Thread(target=work, daemon=True).start()
        assert has_run.acquire(timeout=120)
        if do_exit:
            # join() returns before a thread and its OpenMP workers have given up their caches.
            wait_until(lambda: lasting.issuperset(os.listdir("/proc/self/task")))
        if number == 4:
            fifth = memstow.stats()
    assert matches == [True] * count
    assert memstow.stats().live_bytes == fifth.live_bytes
    report(growth=memstow.stats().reserved_bytes - fifth.reserved_bytes)


def test_threads_that_come_and_go_leave_nothing():
    # A thread that stays keeps its cache, as every thread would if its exit went unnoticed. There
    # are fewer of those, since each also keeps an OpenMP worker for every core.
    assert measure(passing_threads, True).growth == 0 < measure(passing_threads, False, 50).growth
