"""The rules that set the pools apart, and their settings."""

import pytest

import memstow
from devices import new_allocator, usage
from processes import GiB, KiB, MiB


@pytest.mark.parametrize(("kind", "held", "kept"), [("naive", 64, 0), ("pooled", 4096, 4096)])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_usage_before_and_after_a_free(kind, held, kept, as_tensor):
    pool = new_allocator(kind)
    memory = pool.empty((4, 4), "float32") if as_tensor else pool.alloc(64)
    assert usage(pool) == (64, held)
    del memory
    assert usage(pool) == (0, kept)


@pytest.mark.parametrize(
    ("kind", "settings", "sizes"),
    [
        ("pooled", {}, {1: 4096, 4097: 8192, 2 * MiB: 2 * MiB, 2 * MiB + 1: 4 * MiB}),
        ("pooled", {"page_size": 48, "large_size": 1000}, {49: 96, 960: 960, 961: 2000}),
        ("rounded", {}, {1: 4096, 5000: 8192, 9 * MiB: 16 * MiB, 33 * MiB: 48 * MiB}),
        ("rounded", {"linear_cutoff": "1GiB"}, {257 * MiB: 512 * MiB, 2 * GiB + 1: 3 * GiB}),
    ],
)
def test_rounding(kind, settings, sizes):
    pool = new_allocator(kind, **settings)
    for nbytes, rounded in sizes.items():
        block = pool.alloc(nbytes)
        assert usage(pool) == (nbytes, rounded)
        block.free(direct=True)


@pytest.mark.parametrize(("first", "second"), [(32, 4095), (2 * MiB + 1, 3 * MiB)])
def test_an_equal_rounded_size_is_reused(first, second):
    pool = new_allocator("rounded", linear_cutoff="1MiB")
    address = pool.alloc(first).ptr
    assert (pool.alloc(second).ptr, pool.stats().device_calls) == (address, 1)


def test_the_last_freed_is_reused_first_if_it_is_aligned():
    pool = new_allocator("pooled", page_size=64)
    blocks = [pool.alloc(64) for _ in range(3)]
    addresses = [block.ptr for block in blocks]
    for index in (2, 0, 1):
        blocks[index].free()
    assert pool.alloc(64, 4096).ptr not in addresses
    again = [pool.alloc(64) for _ in range(3)]
    assert [block.ptr for block in again] == [addresses[index] for index in (1, 0, 2)]


@pytest.mark.parametrize(("percent", "nbytes", "kept"), [(5, 70, 20), (5, 76, 0), (0, 76, 20)])
def test_a_miss_that_would_touch_the_reserve_empties_the_cache(percent, nbytes, kept):
    pool = new_allocator("pooled", 100 * MiB, reserve_percent=percent)
    pool.alloc(20 * MiB).free()
    with pool.alloc(nbytes * MiB):
        assert pool.stats().reserved_bytes == (nbytes + kept) * MiB
    # The reserve is no cap.
    pool.alloc(100 * MiB).free()


@pytest.mark.parametrize("kind", ["pooled", "rounded"])
@pytest.mark.parametrize(("cap", "most"), [("auto", 400), ("450MiB", 450), (0, 0), (None, None)])
def test_the_cache_is_capped(kind, cap, most):
    pool = new_allocator(kind, **({} if cap == "auto" else {"max_cached": cap}))
    for nbytes in range(16 * MiB, 401 * MiB, 16 * MiB):
        pool.alloc(nbytes).free()
    assert pool.stats().reserved_bytes == (5200 if cap is None else min(most, 400)) * MiB


def test_settings_come_from_the_environment_unless_given(monkeypatch):
    monkeypatch.setenv("MEMSTOW_POOL_PAGE_SIZE", "64KiB")
    monkeypatch.setenv("MEMSTOW_POOL_RESERVE_PERCENT", " 12.5 ")
    monkeypatch.setenv("MEMSTOW_POOL_MAX_CACHED", "")
    monkeypatch.setenv("MEMSTOW_HUGE_PAGES", "off")
    monkeypatch.setenv("MEMSTOW_ALLOCATOR", "rounded")
    pool = new_allocator("pooled", reserve_percent=1)
    with pool.alloc(1):
        assert usage(pool) == (1, 64 * KiB)
    assert (pool.settings["reserve_percent"], pool.settings["huge_pages"]) == (1, False)
    assert memstow.allocator(device=pool.device).settings["reserve_percent"] == 12.5
    memstow.allocator("pooled", pool.device, page_size=128)
    assert (pool.settings["reserve_percent"], usage(pool)) == (1, (0, 0))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("pooled", "page_size", 16),
        ("rounded", "page_size", 3000),
        ("rounded", "page_size", "32MiB"),
        ("pooled", "large_size", 0),
        ("rounded", "linear_cutoff", 24),
        ("rounded", "linear_cutoff", "3MiB"),
        ("pooled", "reserve_percent", 101),
        ("pooled", "reserve_percent", "some"),
        ("pooled", "max_cached", "lots"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(kind, name, value, monkeypatch):
    pool = new_allocator(kind)
    before = dict(pool.settings)
    with pytest.raises(memstow.ArgumentError, match=name):
        memstow.allocator(kind, pool.device, limit="1GiB", **{name: value})
    assert pool.settings == before
    monkeypatch.setenv(f"MEMSTOW_POOL_{name.upper()}", str(value))
    with pytest.raises(memstow.ArgumentError, match=f"MEMSTOW_POOL_{name.upper()}"):
        new_allocator(kind)


def test_a_misspelt_variable_is_pointed_out(monkeypatch):
    monkeypatch.setenv("MEMSTOW_POOL_PAGESIZE", "64")
    with pytest.warns(memstow.InputWarning, match="MEMSTOW_POOL_PAGE_SIZE"):
        new_allocator("pooled")
