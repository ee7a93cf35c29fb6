"""Programs that try to lose a byte while the pager works. Each ends with an error if it does.

    paged.py PROGRAM roomy|short FOLDER

With `short`, the pager finds the page cache short of room, and so writes behind to the disk.
"""

import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time
import warnings

import numpy
import torch

import memstow
import memstow.numpy

KiB, MiB = 2**10, 2**20
BUDGET = 12 * MiB


class Pair:
    """A tensor, and the same bytes in a bytearray, which never moves."""

    def __init__(self, rng, folder):
        nbytes = rng.choice([64 * KiB, 100_003, 700 * KiB, 3 * MiB + 17, 9 * MiB, 14 * MiB])
        self.expected = bytearray(rng.randbytes(251) * (nbytes // 251 + 1))[:nbytes]
        self.kind = rng.choice(["tensor", "tensor", "array", "zeros", "mapped"])
        if self.kind == "mapped":
            with open(path := f"{folder}/{rng.random()}", "w+b") as file:
                file.write(self.expected)
                self.tensor = torch.from_file(path, shared=False, size=nbytes, dtype=torch.uint8)
                self.file, self.original = os.dup(file.fileno()), bytes(self.expected)
            os.unlink(path)
        elif self.kind == "zeros":
            self.expected = bytearray(nbytes)
            self.tensor = torch.from_numpy(numpy.zeros(nbytes, numpy.uint8))
        elif self.kind == "array":
            self.tensor = torch.from_numpy(self.model().copy())
        else:
            self.tensor = torch.from_numpy(self.model()).clone()
        self.array, self.address = self.tensor.numpy(), self.tensor.data_ptr()

    def model(self):
        return numpy.frombuffer(self.expected, numpy.uint8)

    def write(self, rng):
        size, value = len(self.expected), rng.randrange(256)
        first = rng.choice([0, rng.randrange(size)])
        end = rng.choice([size, first + 1, rng.randrange(first, size)])
        way = rng.randrange(5)
        if way == 0:
            self.tensor[first:end].add_(value)
            self.model()[first:end] += numpy.uint8(value)
            return
        self.model()[first:end] = value
        if way == 1:
            self.tensor[first:end].fill_(value)
        elif way == 2:
            self.array[first:end] = value
        elif way == 3:
            ctypes.memset(self.address + first, value, end - first)
        else:
            with open(os.memfd_create("source"), "w+b", buffering=0) as file:
                file.write(memoryview(self.expected)[first:end])
                assert os.preadv(file.fileno(), [self.array[first:end]], 0) == end - first

    def check(self):
        assert self.tensor.data_ptr() == self.address
        assert self.array.tobytes() == self.expected, f"a {self.kind} has lost bytes"
        if self.kind == "mapped":
            assert os.pread(self.file, len(self.original), 0) == self.original


class Counter(threading.Thread):
    """Counts up in each page of a tensor for as long as it runs, so a lost write shows for good."""

    def __init__(self, *, through_kernel):
        super().__init__(daemon=True)
        self.tensor, self.rounds = torch.zeros(MiB // 8, dtype=torch.int64), 0
        self.through_kernel, self.must_stop = through_kernel, False
        self.start()

    def run(self):
        # memstow's pause has to work even so.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        array, file = self.tensor.numpy(), os.memfd_create("counts")
        while not self.must_stop:
            if self.through_kernel:
                os.pwrite(file, numpy.frombuffer(array.tobytes(), numpy.int64)[::512] + 1, 0)
                os.preadv(file, [array[at : at + 1] for at in range(0, len(array), 512)], 0)
            else:
                numpy.add(array, 1, out=array)
            self.rounds += 1

    def finish(self):
        self.must_stop = True
        self.join()
        assert self.rounds > 10
        assert (self.tensor.numpy()[::512] == self.rounds).all(), "a thread's write was lost"


def churn(rng, pairs, folder, count):
    for _ in range(count):
        action = rng.random()
        if action < 0.25 or len(pairs) < 4:
            pairs.append(Pair(rng, folder))
            if len(pairs) > 12:
                pairs.pop(rng.randrange(len(pairs))).check()
        elif action < 0.45:
            pair = rng.choice(pairs)
            assert int(pair.tensor.max()) == pair.model().max()
        else:
            rng.choice(pairs).write(rng)


def fork(rng, pairs, folder, fit, depth=0):
    """Returns a function that lets a child check its snapshot, change it, and check again."""
    seed, (wait, go) = rng.random(), os.pipe()
    if child := os.fork():
        os.close(wait)

        def finish():
            os.write(go, b".")
            os.close(go)
            assert os.waitpid(child, 0)[1] == 0, "a child's bytes changed under it"

        return finish
    try:
        os.read(wait, 1)
        rng = random.Random(seed)
        keep = fit() if rng.random() < 0.7 else None  # noqa: F841
        grandchild = fork(rng, pairs, folder, fit, 1) if not depth and rng.random() < 0.4 else None
        churn(rng, pairs, folder, 8)
        for pair in pairs:
            pair.check()
        if grandchild:
            grandchild()
        os._exit(0)
    except BaseException as error:
        print(repr(error), file=sys.stderr, flush=True)
        os._exit(1)


def mixed(fit, folder):
    for seed in range(3):
        rng, pairs, offloaded, model = random.Random(seed), [], [], fit()
        counters = [Counter(through_kernel=False), Counter(through_kernel=True)]
        for _ in range(3):
            churn(rng, pairs, folder, 20)
            model(torch.ones(1))
            finish = fork(rng, pairs, folder, fit)
            churn(rng, pairs, folder, 20)
            finish()
            offloaded.append(memstow.stats().offloaded_bytes)
        assert max(offloaded) > BUDGET
        for counter in counters:
            counter.finish()
        memstow.unfit(model)
        for pair in pairs:
            pair.check()


def faults(fit, folder):
    """Fails the first call of each operation, then the second, and so on."""
    disk = ctypes.CDLL(None)
    disk.has_failed.restype = ctypes.c_bool
    harmless = "open", "short pwrite", "no fallocate"
    for name in (*harmless, "fallocate", "pwrite", "mmap", "sync_file_range", "read"):
        failures = errors = 0
        for calls in range(12):
            rng, pairs, model = random.Random(calls % 3), [], fit()
            disk.fail_after(name.encode(), ctypes.c_long(calls))
            tensors = [torch.full((3 * MiB,), at, dtype=torch.uint8) for at in range(6)]
            try:
                model(torch.ones(1))
                for tensor in tensors * 2:
                    tensor.max()
                churn(rng, pairs, folder, 6)
                if name == "sync_file_range":
                    time.sleep(0.05)
                model(torch.ones(1))
            except (memstow.FileError, RuntimeError) as error:
                assert name not in harmless
                if not isinstance(error, memstow.FileError) and "could not read" not in str(error):
                    raise
                errors += 1
            failures += (has_failed := disk.has_failed())
            disk.fail_after(b"", ctypes.c_long(-1))
            memstow.runtime._paging.take_disk_error()
            assert all(bool((each.numpy() == at).all()) for at, each in enumerate(tensors))
            # A write that an error has cut short is in neither copy.
            for pair in pairs:
                pair.check()
            memstow.unfit(model)
            del tensors, pairs
            gc.collect()
            if not has_failed:
                break
        print(name, failures, errors)
        assert failures, name
        assert errors or name in harmless, name


def main(program, room, folder):
    warnings.simplefilter("ignore", memstow.BudgetWarning)
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    memstow.numpy.install()

    def fit():
        model = memstow.fit(torch.nn.Linear(1, 1), budget=BUDGET, offload=folder)
        model(torch.ones(1))
        return model

    if room == "short":
        # As one rank of very many, it may count on next to none of the free memory.
        os.environ["LOCAL_WORLD_SIZE"] = str(memstow.memory_info()[0] // (16 * MiB))
    {"mixed": mixed, "faults": faults}[program](fit, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
