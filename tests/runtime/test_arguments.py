"""What can be checked without installing the hook."""

import sys
from importlib import metadata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memstow
from memstow._sizes import parse_size
from processes import GiB, MiB, isolated, succeed


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("512MiB", 512 * MiB),
        ("1.5 GB", 1_500_000_000),
        (" 2g ", 2 * GiB),
        ("4Gi", 4 * GiB),
        ("0.1kb", 100),
        ("4096", 4096),
        ("12 bytes", 12),
        ("1e9", 10**9),
        (4e9, 4 * 10**9),
        (np.int64(2**40), 2**40),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize(
    "size",
    ["", "MiB", "-1", "1,5GB", "1.5", "5 XB", "8192PiB", -1, 2**63, 0.5, True, None, float("nan")],
)
def test_bad_sizes_are_named(size):
    with pytest.raises(memstow.ArgumentError) as caught:
        parse_size(size)
    assert repr(size) in str(caught.value)


@given(st.text("0123456789.eE+- kKmMgGiIbB"))
def test_any_text_is_a_size_or_an_argument_error(text):
    try:
        size = parse_size(text)
    except memstow.ArgumentError:
        return
    assert 0 <= size < 2**63


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"device": "tpu"}, "tpu"),
        ({"allocator": "slab"}, "slab"),
        ({"limit": "lots"}, "lots"),
        ({"limit": 512}, "512MiB"),
        ({"idle_seconds": -1}, "idle_seconds"),
        ({"idle_seconds": "10"}, "idle_seconds"),
        ({"idle_seconds": float("nan")}, "idle_seconds"),
        ({"huge_pages": "no"}, "huge_pages"),
        ({"kernel_cache": 0}, "kernel_cache"),
    ],
)
def test_install_rejects_bad_arguments(arguments, named):
    with pytest.raises(ValueError, match=named) as caught:
        memstow.install(**arguments)
    assert isinstance(caught.value, memstow.Error)


@isolated
def test_before_install_there_is_nothing_to_report():
    assert memstow.stats().reserved_bytes == memstow.release() == 0
    free, total = memstow.memory_info("cpu")
    assert 0 < free <= total


def test_importing_changes_nothing():
    program = """
import os, sys
before = dict(os.environ), list(sys.meta_path), os.listdir("/proc/self/task")
import memstow
assert before == (dict(os.environ), sys.meta_path, os.listdir("/proc/self/task"))
print(*{"torch", "numpy", "onnx", "cachetools", "memstow.planning"} & set(sys.modules))
assert all(hasattr(memstow, name) and name in dir(memstow) for name in memstow.__all__)
"""
    assert succeed(sys.executable, "-c", program).stdout == "\n"


def test_the_version_is_the_package_s():
    assert memstow.__version__ == metadata.version("memstow")
