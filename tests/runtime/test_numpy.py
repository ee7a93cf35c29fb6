"""NumPy's handler cannot be removed either, so each test has a process."""

import asyncio
import io
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import memstow
from devices import KINDS
from processes import MEMSTOW, MiB, isolated, run, succeed


@isolated
def test_it_reaches_every_thread_and_leaves_old_arrays_alone():
    async def install_in_a_task():
        memstow.numpy.install()

    old = np.arange(10**6)
    with ThreadPoolExecutor(1) as earlier:
        assert earlier.submit(get_handler_name).result() == "default_allocator"
        asyncio.run(install_in_a_task())
        made = [np.ones(100), earlier.submit(np.ones, 100).result()]
        made.append(ThreadPoolExecutor(1).submit(np.ones, 100).result())
    assert [get_handler_name(array) for array in made] == ["memstow"] * 3
    old.resize(10**7, refcheck=False)
    assert (get_handler_name(old), old[999_999]) == ("default_allocator", 999_999)
    assert (memstow.stats().live_bytes, "torch" in sys.modules) == (2400, False)


@isolated
def test_each_kind_zeroes_grows_and_holds_little():
    chance = np.random.default_rng(0)
    text = "\n".join(map(str, range(100_000)))
    for kind in KINDS:
        memstow.numpy.install(allocator=kind)
        pool = memstow.allocator(kind)
        for width in chance.integers(1500, 2500, 500 if kind != "naive" else 50):
            np.empty((2000, width), np.float32)[::100] = 1
        assert 0 < pool.stats().peak_reserved_bytes < 4 * 2000 * 2500 * 4
        for nbytes in (1, 1000, 100_000, 3 * MiB, 20 * MiB + 8, 70 * MiB + 8):
            np.full(nbytes, 255, np.uint8)
            assert not np.zeros(nbytes, np.uint8).any()
        assert np.array_equal(np.loadtxt(io.StringIO(text)), np.arange(100_000))
        assert np.array_equal(np.fromiter(range(10**6), np.int64), np.arange(10**6))
        assert pool.stats().live_bytes == 0


@isolated
def test_tiny_arrays_take_little_and_can_grow():
    memstow.numpy.install()
    arrays = [np.full(1 + index % 4, index) for index in range(400_000)]
    stats = memstow.stats()
    assert 20 * len(arrays) <= stats.live_bytes <= stats.reserved_bytes
    assert stats.reserved_bytes <= 24 * len(arrays) + 2 * MiB
    assert all(each.ctypes.data % 16 == 0 for each in arrays[:99])
    del arrays[1::2]
    assert not np.zeros(2).any()
    arrays[3].resize(1000, refcheck=False)
    assert [int(each[0]) for each in arrays] == list(range(0, 400_000, 2))


@isolated
def test_untouched_zeros_take_no_memory():
    memstow.numpy.install()
    np.ones(100 * MiB, np.uint8)
    start = memstow.stats().rss_bytes
    arrays = [np.zeros(size * MiB, np.uint8) for size in [2000, 100] + [10] * 50]
    assert memstow.stats().rss_bytes < start + 20 * MiB
    assert memstow.stats().live_bytes == 2600 * MiB
    assert not arrays[1].any()
    arrays[0][: 200 * MiB] = 1
    assert memstow.stats().rss_bytes > start + 90 * MiB


@isolated
def test_running_out_raises_memory_error_with_the_numbers():
    memstow.numpy.install(limit="32MiB")
    array = np.arange(2**21)
    with pytest.raises(MemoryError, match=r"Unable to.*requested 20.0 MiB.*live 16.0.*limit 32.0"):
        np.zeros(20 * MiB, np.uint8)
    with pytest.raises(MemoryError):
        array.resize(2**23, refcheck=False)
    assert (array.sum(), memstow.stats().live_bytes) == (2**20 * (2**21 - 1), 16 * MiB)
    del array
    for kind in KINDS:
        memstow.numpy.install(allocator=kind, limit="32MiB")
        for smaller in (2**21, 100):
            array = np.arange(2**22 - 2**10)
            array.resize(smaller, refcheck=False)
            assert array[-1] == smaller - 1
            del array


@isolated
def test_static_covers_numpy_and_imports_no_framework_itself():
    def work(x):
        total = np.zeros_like(x) + np.zeros(len(x))
        grown = np.fromiter(range(50_000), float)
        return (np.sin(x) * np.cos(x) + total).sum() + grown.sum()

    inputs = [np.linspace(0, 9, count) for count in (400_000, 400_000, 300_000)]
    expected, step = [work(x) for x in inputs], memstow.static(work)
    assert [step(x) for x in inputs] == expected
    assert (step.stats().hit_rate, "torch" in sys.modules) == (1, False)
    assert step.stats().arena_bytes > 3 * 400_000 * 8
    import torch

    before = memstow.stats().allocations
    assert (len(torch.empty(1)), memstow.stats().allocations) == (1, before + 1)


def test_run_covers_a_program_with_no_pytorch(tmp_path):
    program = "import numpy as np; a = np.ones(5 * 2**20); np.ones(2**23)"
    words = "--allocator", "rounded", "--limit", "100MiB", "--report", tmp_path / "report.html"
    result = run(MEMSTOW, "run", *words, "-c", program)
    assert "requested 64.0 MiB" in result.stderr
    assert "memstow: peak 40.0 MiB live, 48." in result.stderr
    # The page's JSON escapes angle brackets.
    assert r"\u003cstring\u003e:1" in (tmp_path / "report.html").read_text()
    refused = run(MEMSTOW, "run", "-c", program, env={"MEMSTOW_IDLE_SECONDS": "soon"})
    assert (refused.returncode, "MEMSTOW_IDLE_SECONDS" in refused.stderr) == (2, True)


def test_numpy_s_own_tests_pass(tmp_path):
    folder = Path(np.__file__).parent / "_core" / "tests"
    classes = "Creation ArrayConstruction ArrayCreationCopyArgument Arange Resize FromBuffer IO"
    targets = [f"{folder}/test_multiarray.py::Test{name}" for name in classes.split()]
    targets += [folder / "test_array_coercion.py", folder / "test_mem_policy.py"]
    asserts_the_default = "default_policy_singleton or context_locality or thread_locality"
    result = succeed(
        *(MEMSTOW, "run", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow"),
        *("-k", f"not ({asserts_the_default})", *targets),
        cwd=tmp_path,
        env={"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
    )
    # The summary's last line is about a child process.
    [count] = re.findall(r"^memstow: peak .*; ([\d,]+) allocations", result.stderr, re.M)
    assert int(count.replace(",", "")) > 10_000
