"""Caps the caches in which oneDNN and ideep keep a kernel for each shape that they have seen."""

import os

from memstow._errors import ArgumentError

_AUTO_CAPACITY = 128
_ONEDNN = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
_ONEDNN_OLD_NAME = "DNNL_PRIMITIVE_CACHE_CAPACITY"
_IDEEP = "LRU_CACHE_CAPACITY"

_set_by_memstow: dict[str, str] = {}


def parse_capacity(kernel_cache: object) -> int | None:
    if kernel_cache is None:
        return None
    if kernel_cache == "auto":
        return _AUTO_CAPACITY
    if type(kernel_cache) is int and 1 <= kernel_cache < 2**31:
        return kernel_cache
    raise ArgumentError(
        f'kernel_cache must be "auto", a number of kernels from 1, or None; got {kernel_cache!r}'
    )


def cap_kernel_caches(capacity: int | None) -> None:
    """Both libraries read their variable once, at the first convolution. The user's value wins."""
    for name, value in _set_by_memstow.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _set_by_memstow.clear()
    if capacity is None:
        return
    for name, *aliases in ((_ONEDNN, _ONEDNN_OLD_NAME), (_IDEEP,)):
        if not any(variable in os.environ for variable in (name, *aliases)):
            os.environ[name] = _set_by_memstow[name] = str(capacity)
