"""Allocators last as long as the process, so each test takes a simulated device of its own."""

from itertools import count

import pytest

import memstow

KINDS = ("naive", "pooled", "rounded", "heap")
every_kind = pytest.mark.parametrize("kind", KINDS)

_extra_bytes = count(1)


def new_device(capacity=2**34):
    """A few bytes larger than asked, since its size is its identity."""
    return f"sim:{capacity + next(_extra_bytes)}"


def new_allocator(kind, capacity=2**34, **settings):
    return memstow.allocator(kind, new_device(capacity), **settings)


def usage(pool):
    stats = pool.stats()
    return stats.live_bytes, stats.reserved_bytes
