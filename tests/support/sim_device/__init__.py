"""A simulated GPU for PyTorch. After `load()`, "sim:0" and "sim:1" are real devices of PyTorch's.

They keep their tensors in main memory and run the CPU's kernels, so they give the CPU's bits. In
all else they behave as CUDA does, and they turn each race between streams into an error.
A backend cannot be removed, so only a process that is set aside for it may load this one.
"""

import contextlib
import ctypes
import functools
import hashlib
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from memstow.torch._hooks.build import compiler_flags, find_torch
from sim_device.device_module import DeviceModule

_SOURCES = Path(__file__).parent
_FOLDER = _SOURCES.parents[2] / "build" / "sim-device"


class Counters(ctypes.Structure):
    """What both devices have done. timeline.h says what each figure means."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "kernels",
            "synchronizations",
            "bytes_to_device",
            "bytes_to_host",
            "bytes_across_bus",
            "streams_copying",
        )
    )


class Speeds(ctypes.Structure):
    """A second's operations in float32, bytes of memory, and bytes over the bus each way."""

    _fields_ = tuple((name, ctypes.c_double) for name in ("flops", "memory_bytes", "bus_bytes"))


# From NVIDIA's data sheets: the H100 SXM on PCIe 5, and the RTX 4090 on PCIe 4.
GPUS = {"H100": Speeds(67e12, 3.35e12, 64e9), "RTX 4090": Speeds(82.6e12, 1.008e12, 32e9)}


def build():
    installed = find_torch()
    files = sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h")])
    digest = hashlib.sha256(b"".join([installed.version.encode(), *map(Path.read_bytes, files)]))
    library = _FOLDER / f"{digest.hexdigest()[:16]}.so"
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(_FOLDER / "lock"):
        if not library.exists():
            # As one unit, the sources read PyTorch's headers only once.
            unit = "".join(f'#include "{file}"\n' for file in files if file.suffix == ".cpp")
            flags = "-O1 -fvisibility=default -Wall -Wextra -Werror -ltorch_cpu -ltorch_python"
            command = ["c++", "-x", "c++", "-", *compiler_flags(installed), *flags.split()]
            partial = library.with_suffix(".partial")
            subprocess.run([*command, "-o", partial], input=unit, text=True, check=True)
            partial.replace(library)
    return library


@functools.cache
def load():
    library = ctypes.PyDLL(build())
    library.sim_take_counters.restype = Counters
    library.sim_default_generator.restype = ctypes.py_object
    library.sim_register_backend()
    library.sim_register_kernels()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", DeviceModule(library.sim_default_generator))
    return library


def take_counters():
    """The counts since the last call."""
    return load().sim_take_counters()


@contextlib.contextmanager
def capacity(nbytes, device=0):
    earlier = torch.accelerator.get_memory_info(device)[1]
    load().sim_set_capacity(device, ctypes.c_int64(nbytes))
    try:
        yield
    finally:
        load().sim_set_capacity(device, ctypes.c_int64(earlier))


@contextlib.contextmanager
def clock_of(gpu):
    """Makes events tell the time that this GPU would take. Matrix products then give only zeros."""
    load().sim_set_speeds(GPUS[gpu])
    try:
        yield
    finally:
        torch.accelerator.synchronize()
        load().sim_set_speeds(Speeds())
