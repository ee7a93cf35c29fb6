"""Varying shapes, threads, forks, out-of-memory errors and interrupts, with every result checked.

Memory, mappings and bookkeeping must stay flat, and fall back after an idle spell.
"""

import argparse
import copy
import ctypes
import faulthandler
import gc
import os
import random
import signal
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch
from torch import nn

import memstow

MiB = 2**20
LIMIT = 512 * MiB
SHAPES = 48
IDLE_SECONDS = 0.5


class Work:
    """Each job's results are first computed by PyTorch and NumPy alone."""

    def __init__(self, shapes):
        torch.manual_seed(0)
        self.encoder = nn.TransformerEncoderLayer(64, 2, 256, dropout=0, batch_first=True)
        self.convs = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU())
        self.data = torch.randn(2**21)
        self.jobs = {"train": self.train, "see": self.see, "arrays": self.arrays}
        self.expected = {
            (name, n): job(n) for name, job in self.jobs.items() for n in range(shapes)
        }
        self.tolerances = {}

    def train(self, number, model=None):
        batch = self.data[: 6 * 64 * (8 + 5 * number)].view(6, -1, 64)
        loss = (model or self.encoder)(batch).square().mean()
        return [
            loss.item(),
            *(
                each.sum().item()
                for each in torch.autograd.grad(loss, [*self.encoder.parameters()])
            ),
        ]

    def see(self, number, model=None):
        with torch.no_grad():
            images = self.data[: 4 * 3 * 96 * (32 + 9 * number)].view(4, 3, 96, -1)
            return [(model or self.convs)(images).double().mean().item()]

    def arrays(self, number):
        values = np.zeros(1000 + 2100 * number**2)
        values[::3] += np.arange(len(values[::3]))
        values.resize(len(values) * 3 // 2, refcheck=False)
        return [float(np.sqrt(values * 2 + 1).sum())]

    def switch_on(self):
        memstow.install(limit=LIMIT, idle_seconds=IDLE_SECONDS)
        tuned = memstow.tune_convs(
            copy.deepcopy(self.convs), "4MiB", registry=memstow.Registry(progress=False)
        )
        self.jobs |= {
            "train, static": memstow.static(self.train),
            "arrays, static": memstow.static(self.arrays),
            "see, tuned": lambda number: self.see(number, tuned),
        }
        self.tolerances["see, tuned"] = 1e-6

    def check(self, chance):
        name = chance.choice(list(self.jobs))
        key = name.partition(",")[0], chance.randrange(len(self.expected) // 3)
        found, tolerance = self.jobs[name](key[1]), self.tolerances.get(name, 0)
        np.testing.assert_allclose(
            found, self.expected[key], rtol=tolerance, err_msg=f"{name} {key}"
        )


def on_threads(work, chance):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work.check, [random.Random(chance.random()) for _ in range(5)]))


def in_a_child(work, chance):
    kept, busy = (
        torch.full((MiB,), 3.0),
        threading.Thread(target=work.check, args=[random.Random(chance.random())]),
    )
    busy.start()
    if (child := os.fork()) == 0:
        try:
            faulthandler.enable()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            assert kept.min() == kept.max() == 3
            kept.zero_()
            assert work.arrays(7) == work.expected["arrays", 7]
            os._exit(0)
        finally:
            os._exit(1)
    busy.join()
    assert os.waitpid(child, 0)[1] == 0
    assert kept.min() == 3


def out_of_memory(work, chance):
    hoard = []
    try:
        while True:
            make = chance.choice([lambda n: torch.empty(n // 4), lambda n: np.empty(n // 8)])
            hoard.append(make(chance.randrange(MiB, 64 * MiB)))
    except (torch.OutOfMemoryError, MemoryError):
        pass
    try:
        work.check(chance)
    except (torch.OutOfMemoryError, MemoryError):
        hoard.clear()
        work.check(chance)


def interrupted(work, chance):
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.01))
        work.check(chance)
        time.sleep(0.02)
    except KeyboardInterrupt:
        # Python's own context managers can be cut short too.
        torch.set_grad_enabled(True)
    work.check(chance)


def with_blocks(_, chance):
    pool, mark = (
        memstow.allocator(
            chance.choice(["naive", "pooled", "rounded", "heap"]), idle_seconds=IDLE_SECONDS
        ),
        chance.randrange(256),
    )
    with memstow.no_leaks(), memstow.workspace(chance.randrange(1, 8 * MiB)) as scratch:
        arrays = [
            np.from_dlpack(each) for each in (scratch, pool.alloc(chance.randrange(1, 8 * MiB)))
        ]
        arrays[0][:], arrays[1][:] = mark, 255 - mark
        assert (arrays[0] == mark).all()
        del arrays


EVENTS = {
    Work.check: 20,
    on_threads: 2,
    in_a_child: 1,
    out_of_memory: 1,
    interrupted: 3,
    with_blocks: 2,
}


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split()]  # noqa: SIM905


def sample():
    """Bookkeeping, memstow's among it, is what malloc holds."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    gc.collect()
    stats, info = memstow.stats(), read()
    return {
        "RSS, MiB": stats.rss_bytes / MiB,
        "live, MiB": stats.live_bytes / MiB,
        "reserved, MiB": stats.reserved_bytes / MiB,
        "malloc, MiB": (info.used + info.mapped) / MiB,
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "threads": psutil.Process().num_threads(),
    }


# How much the last quarter's median may lie above the second's.
SLACK = {
    "RSS, MiB": 48,
    "live, MiB": 9,
    "reserved, MiB": 48,
    "malloc, MiB": 8,
    "mappings": 150,
    "threads": 2,
}


def soak(seconds, shapes):
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    threading.excepthook = lambda failure: (print(failure, flush=True), os._exit(1))
    # OpenMP's threads would not survive a fork.
    torch.set_num_threads(1)
    work, chance, counts, samples = Work(shapes), random.Random(0), Counter(), []
    work.switch_on()
    start = time.monotonic()
    while (
        (elapsed := time.monotonic() - start) < seconds
        or len(counts) < len(EVENTS)
        or len(samples) < 8
    ):
        [event] = chance.choices(list(EVENTS), list(EVENTS.values()))
        event(work, chance)
        counts[event.__name__] += 1
        if elapsed > len(samples) * max(seconds / 400, 0.5):
            samples.append(sample())
    time.sleep(6 * IDLE_SECONDS)
    idle, quarter = sample(), len(samples) // 4
    print(dict(counts), f"\n{'':14}{'2nd quarter':>12}{'last':>8}{'idle':>8}")
    faults = ["reserved, when idle"] * (idle["reserved, MiB"] > idle["live, MiB"] + 8)
    for name, slack in SLACK.items():
        early, late = (
            median(each[name] for each in part)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        print(f"{name:14}{early:12.1f}{late:8.1f}{idle[name]:8.1f}")
        # A short run is still warming up.
        faults += [name] * (late > early + slack and seconds >= 60)
    assert not faults, f"these grew: {faults}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--shapes", type=int, default=SHAPES)
    soak(**vars(parser.parse_args()))
