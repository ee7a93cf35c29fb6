"""The device interface's contract, on the CPU and on an imitation of PyTorch's CUDA counters.

`make test-gpu` runs the same contract on a real GPU, under both allocators.
"""

from types import SimpleNamespace

import pytest
import torch

import memstow
from device_contract import *  # noqa: F403
from memstow.torch._device import cuda_peaks, interface_for
from memstow.torch._device.cuda import CudaDevice

pytestmark = pytest.mark.hooked


class CudaOverHostMemory(CudaDevice):
    """Its tensors are the CPU's, and all else is as for PyTorch's own CUDA allocator."""

    def __init__(self):
        super().__init__(torch.device("cpu", 0))


def host_counters_in_cuda_s_form(_):
    stats = memstow.stats()
    figures = {"current": stats.live_bytes, "peak": stats.peak_live_bytes}
    return {"allocated_bytes": {"all": figures}, "num_ooms": 0}


@pytest.fixture(params=["heap", "pooled", "cuda"])
def kind(request):
    return request.param


@pytest.fixture
def bindings():
    return SimpleNamespace(
        _cuda_memoryStats=host_counters_in_cuda_s_form,
        _cuda_resetPeakMemoryStats=lambda _: memstow.reset_peak(),
    )


@pytest.fixture
def device(kind, bindings, monkeypatch):
    if kind != "cuda":
        memstow.install(allocator=kind, **({"max_cached": None} if kind == "pooled" else {}))
        return interface_for(torch.device("cpu"))
    peaks = cuda_peaks.SharedPeaks(bindings)
    monkeypatch.setattr(cuda_peaks, "shared_peaks", lambda: peaks)
    imitations = {
        "init": lambda: None,
        "synchronize": lambda _: None,
        "empty_cache": memstow.release,
        "mem_get_info": lambda _: memstow.memory_info(),
        "get_device_properties": lambda _: SimpleNamespace(is_integrated=False),
        "default_generators": (torch.default_generator,),
    }
    for name, imitation in imitations.items():
        monkeypatch.setattr(torch.cuda, name, imitation)
    return CudaOverHostMemory()


@pytest.fixture
def user_peak(device, bindings):
    return SimpleNamespace(
        read=lambda: bindings._cuda_memoryStats(0)["allocated_bytes"]["all"]["peak"],
        reset=lambda: bindings._cuda_resetPeakMemoryStats(0),
        reserved=lambda: memstow.stats().reserved_bytes,
    )
