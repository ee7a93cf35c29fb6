"""Devices by name, and the counters of all their allocators together."""

import re
from typing import NamedTuple

from memstow import _core
from memstow._errors import ArgumentError, DeviceError
from memstow._locks import ProcessLock
from memstow._sizes import parse_size
from memstow._text import quoted
from memstow.runtime._stats import Stats, with_rss

MOST_SIMULATED_BYTES = 2**60 - 1
# Each device permanently takes one of the C library's 1,024 thread keys.
_MOST_DEVICES = 512

lock = ProcessLock()
"""Guards the making of devices and allocators, and changes of their settings."""


class Device(NamedTuple):
    name: str
    device_allocator: _core.DeviceAllocator

    @property
    def is_simulated(self) -> bool:
        return self.name.startswith("sim:")

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda:")


_by_name: dict[str, Device] = {}
_by_capacity: dict[int, Device] = {}


def find_device(device: object) -> Device:
    """The device with this name. Takes any object that prints as one, such as a torch.device.

    "cuda" is the GPU that is current on this thread.
    """
    name = str(device)
    if name == "cuda":
        name = f"cuda:{_core.current_cuda_index()}"
    if name not in _by_name:
        with lock():
            _by_name[name] = _open(name)
    return _by_name[name]


def _open(name: str) -> Device:
    if name in ("cpu", "cpu:0"):
        return _by_name.setdefault("cpu", Device("cpu", _core.host_allocator()))
    kind, _, size = name.partition(":")
    if kind == "cuda" and re.fullmatch(r"0|[1-9][0-9]{0,5}", size):
        return Device(name, _core.cuda_allocator(int(size)))
    if kind != "sim":
        known = '"cpu", "cuda", and such as "cuda:1" and "sim:16GiB"'
        raise DeviceError(f"memstow has no device {quoted(name)}; it has {known}")
    try:
        capacity = parse_size(size, "its capacity")
    except ArgumentError as error:
        raise DeviceError(f"device {quoted(name)}: {error}") from None
    if not 0 < capacity <= MOST_SIMULATED_BYTES:
        raise DeviceError(f"device {quoted(name)}: its capacity must be above 0 and below 2**60")
    if capacity not in _by_capacity:
        if len(_by_capacity) >= _MOST_DEVICES:
            raise DeviceError(f"a process can have {_MOST_DEVICES} simulated devices at most")
        _by_capacity[capacity] = Device(name, _core.simulated_allocator(capacity))
    return _by_capacity[capacity]


def stats(device: object = "cpu") -> Stats:
    """The counters of a device's allocators, summed. Printing the result gives a table."""
    found = find_device(device)
    offloaded_bytes = _core.paging_figures().offloaded_bytes if found is find_device("cpu") else 0
    return with_rss({**found.device_allocator.stats(None), "offloaded_bytes": offloaded_bytes})


def reset_peak(device: object = "cpu") -> None:
    """Start the peaks of live and reserved bytes again from their present values."""
    find_device(device).device_allocator.reset_peak(None)


def release(device: object = "cpu") -> int:
    """Return idle memory to the device now, and say by how much reserved bytes fell.

    This covers every allocator and every idle workspace. On the host it also trims the C library's
    own heap, which the result does not count.
    """
    return find_device(device).device_allocator.release(None)


def memory_info(device: object = "cpu") -> tuple[int, int]:
    """A device's (free, total) bytes.

    On the host they respect the cgroup's limit, and the page cache counts as free.
    """
    found = find_device(device)
    free, total = found.device_allocator.memory_info()
    if found.is_cuda and total == 0:
        raise DeviceError(
            f"{found.name} does not answer: a kernel has failed, or this is a forked child"
        )
    return free, total
