"""Caps the caches in which oneDNN and ideep keep a kernel for each shape that they have seen."""

import os

from memstow._errors import ArgumentError

_ONEDNN = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
_ONEDNN_OLD_NAME = "DNNL_PRIMITIVE_CACHE_CAPACITY"
_IDEEP = "LRU_CACHE_CAPACITY"

# A fixed-shape model must fit, or each of its steps would rebuild every kernel. Training
# EfficientNet-B7 takes 392 of oneDNN's entries; ideep keeps about one for each distinct layer.
_AUTO_CAPACITIES = {_ONEDNN: 768, _IDEEP: 128}
# Lists the values that memstow set, so that a child process can tell them from the user's.
_OWN_VALUES = "MEMSTOW_KERNEL_CAPS"


def parse_capacities(kernel_cache: object) -> dict[str, int]:
    if kernel_cache is None:
        return {}
    if kernel_cache == "auto":
        return _AUTO_CAPACITIES
    if type(kernel_cache) is int and 1 <= kernel_cache < 2**31:
        return dict.fromkeys(_AUTO_CAPACITIES, kernel_cache)
    raise ArgumentError(
        f'kernel_cache must be "auto", a number of kernels from 1, or None; got {kernel_cache!r}'
    )


def cap_kernel_caches(capacities: dict[str, int]) -> None:
    """Sets the variables that cap the caches, except those that the user has set.

    Both libraries read their variable once, at the first convolution.
    """
    earlier = os.environ.pop(_OWN_VALUES, "").split()
    for name in _AUTO_CAPACITIES:
        if f"{name}={os.environ.get(name)}" in earlier:
            del os.environ[name]
    chosen = {
        name: str(capacity)
        for name, capacity in capacities.items()
        if name not in os.environ and not (name == _ONEDNN and _ONEDNN_OLD_NAME in os.environ)
    }
    if chosen:
        os.environ.update(chosen)
        os.environ[_OWN_VALUES] = " ".join(f"{name}={value}" for name, value in chosen.items())
