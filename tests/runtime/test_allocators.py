"""What every kind of allocator promises, on the host and on the simulated device."""

import os
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

import memstow
from devices import KINDS, every_kind, new_allocator, new_device, usage
from processes import GiB, MiB


@pytest.fixture(params=[(kind, device) for kind in KINDS for device in ("cpu", "sim")], ids=str)
def pool(request):
    kind, device = request.param
    pool = memstow.allocator(kind) if device == "cpu" else new_allocator(kind)
    pool.release()
    assert usage(pool) == (0, 0)
    yield pool
    memstow.allocator(kind, pool.device, limit=None, idle_seconds=10).release()
    assert usage(pool) == (0, 0)


def test_there_is_one_for_each_device_and_kind():
    with ThreadPoolExecutor(8) as threads:
        found = set(threads.map(lambda _: memstow.allocator("pooled", "sim:3GiB"), range(64)))
    [pool] = found
    assert pool is memstow.allocator("pooled", "sim:3072MiB") is pickle.loads(pickle.dumps(pool))
    assert pool is not memstow.allocator("rounded", "sim:3GiB")
    assert memstow.allocator() is memstow.allocator("heap", "cpu:0")


def test_blocks_are_aligned_counted_and_apart(pool):
    chance, live = random.Random(0), []
    pool.reset_peak()
    peak = 0
    for _ in range(600):
        if live and chance.random() < 0.45:
            block, mark = live.pop(chance.randrange(len(live)))
            if pool.device == "cpu":
                assert bytes(block) == mark * block.nbytes
            block.free(direct=chance.random() < 0.2)
        else:
            alignment = 2 ** chance.choice([0, 4, 4, 6, 6, 6, 12, 21])
            block = pool.alloc(int(2 ** chance.uniform(0, 22)), alignment)
            assert block.ptr % max(alignment, 64) == 0
            live.append((block, bytes([chance.randrange(256)])))
            if pool.device == "cpu":
                memoryview(block)[:] = live[-1][1] * block.nbytes
        spans = sorted((block.ptr, block.ptr + block.nbytes) for block, _ in live)
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
        stats = pool.stats()
        assert stats.reserved_bytes >= stats.live_bytes == sum(end - start for start, end in spans)
        peak = max(peak, stats.live_bytes)
    assert pool.stats().peak_live_bytes == peak
    for block, _ in live:
        block.free()


def test_no_bytes_is_a_null_block(pool):
    before = pool.stats().allocations
    block = pool.alloc(0)
    assert (block.ptr, block.nbytes, pool.stats().allocations) == (0, 0, before)
    block.free()


def test_releasing_keeps_live_blocks_counted(pool):
    with pool.alloc(4 * MiB):
        pool.alloc(8 * MiB).free()
        assert pool.release() == (0 if pool.kind == "naive" else 8 * MiB)
        assert usage(pool) == (4 * MiB, 4 * MiB)


def test_a_direct_free_skips_the_cache(pool):
    pool.alloc(8 * MiB).free(direct=True)
    assert usage(pool) == (0, 0)


def test_a_limit_drops_the_cache_before_it_refuses(pool):
    memstow.allocator(pool.kind, pool.device, limit="128MiB")
    pool.alloc(64 * MiB).free()
    with pool.alloc(96 * MiB):
        numbers = r"requested 64.0 MiB.*live 96.0 MiB.*reserved 96.0 MiB.*limit 128.0 MiB"
        with pytest.raises(MemoryError, match=numbers) as caught:
            pool.alloc(64 * MiB)
        assert isinstance(caught.value, memstow.Error)
        assert usage(pool) == (96 * MiB, 96 * MiB)
    pool.alloc(128 * MiB).free()


@every_kind
def test_an_automatic_limit_counts_blocks_that_are_not_yet_written(kind):
    pool, blocks = memstow.allocator(kind, limit="auto"), []
    try:
        with pytest.raises(memstow.OutOfMemoryError, match="no more to give"):
            blocks.extend(pool.alloc(memstow.memory_info()[0] // 3) for _ in range(6))
        assert len(blocks) >= 1
    finally:
        blocks.clear()
        memstow.allocator(kind, limit=None).release()


def test_small_survivors_never_block_a_large_request(pool):
    memstow.allocator(pool.kind, pool.device, limit="512MiB")
    for _ in range(50):
        pool.alloc(300 * MiB).free()
        survivors = [pool.alloc(MiB) for _ in range(20)]
    assert pool.stats().live_bytes == len(survivors) * MiB


def test_rounding_wastes_little(pool):
    with pool.alloc(257 * MiB):
        assert 257 * MiB <= pool.stats().reserved_bytes < 1.13 * 257 * MiB


@pytest.mark.parametrize("nbytes", [2**48, 2**62 + 1, 2**63 - 1])
def test_an_impossible_size_does_not_wrap(pool, nbytes):
    with pytest.raises(memstow.OutOfMemoryError, match=str(nbytes)):
        pool.alloc(nbytes)


def test_idle_memory_goes_back_by_itself(pool):
    memstow.allocator(pool.kind, pool.device, idle_seconds=None)
    pool.alloc(4 * MiB).free()
    assert usage(pool) == (0, 0 if pool.kind == "naive" else 4 * MiB)
    pool.release()
    memstow.allocator(pool.kind, pool.device, idle_seconds=0.01)
    pool.alloc(4 * MiB).free()
    deadline = time.monotonic() + 30
    while pool.stats().reserved_bytes and time.monotonic() < deadline:
        time.sleep(0.01)
    assert usage(pool) == (0, 0)


def test_threads_free_each_other_s_blocks(pool):
    with ThreadPoolExecutor(4) as threads:
        blocks = list(threads.map(pool.alloc, range(1, 200_000, 500)))
        assert len({block.ptr for block in blocks}) == len(blocks)
        list(threads.map(memstow.Block.free, blocks))
    assert pool.stats().live_bytes == 0


@every_kind
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_copy(kind):
    pool = memstow.allocator(kind)
    with pool.alloc(3 * MiB) as block:
        memoryview(block)[:3] = b"abc"
        pool.alloc(5 * MiB).free()
        if (child := os.fork()) == 0:
            is_intact = memoryview(block)[:3] == b"abc"
            memoryview(block)[:3] = memoryview(pool.alloc(5 * MiB))[:3] = b"xyz"
            os._exit(0 if is_intact else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert memoryview(block)[:3] == b"abc"


@every_kind
def test_sizes_past_32_bits_stay_exact(kind):
    pool = new_allocator(kind)
    blocks = [pool.alloc(2**31 + 1), pool.alloc(2**32 + 64)]
    assert pool.stats().live_bytes == 2**31 + 2**32 + 65
    assert blocks[1].view(2**32, (8,), "int64").ptr == blocks[1].ptr + 2**32
    free, total = memstow.memory_info(pool.device)
    assert total - free == pool.stats().reserved_bytes > 6 * GiB


@every_kind
@pytest.mark.parametrize("hoarder", ["pooled", "heap"])
def test_a_full_device_takes_back_what_any_kind_has_cached(kind, hoarder):
    device = new_device(64 * MiB)
    memstow.allocator(hoarder, device).alloc(30 * MiB).free()
    with memstow.workspace(20 * MiB, device):
        pass
    with memstow.allocator(kind, device).alloc(64 * MiB):
        assert memstow.stats(device).reserved_bytes == 64 * MiB
        with pytest.raises(memstow.OutOfMemoryError, match="simulated device has 671"):
            memstow.allocator(kind, device).alloc(2 * MiB)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: memstow.allocator("slab"), "slab"),
        (lambda: memstow.allocator("heap", "tpu"), "tpu"),
        (lambda: memstow.allocator("heap", "sim"), "capacity"),
        (lambda: memstow.allocator("heap", "sim:0"), "capacity"),
        (lambda: memstow.allocator("heap", page_size=4096), "page_size"),
        (lambda: memstow.allocator().alloc(-1), "-1"),
        (lambda: memstow.allocator().alloc(2**64), "2..63"),
        (lambda: memstow.allocator().alloc(8, 48), "48"),
        (lambda: memstow.allocator().alloc(8, "4MiB"), "4MiB"),
        (lambda: memstow.install("sim:1GiB"), "no data"),
    ],
)
def test_bad_arguments_are_named(call, named):
    with pytest.raises(ValueError, match=named) as caught:
        call()
    assert isinstance(caught.value, memstow.Error)
