"""What NVIDIA's GPUs need beyond any accelerator, under PyTorch's allocator or under memstow's."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Hashable
from typing import Any

import torch

from memstow.runtime._devices import memory_info
from memstow.torch._device.accelerator import Accelerator, CachingAccelerator
from memstow.torch._device.cpu import MeteredTorchDevice

_PORTABLE = 1


class _PinnedMapping(mmap.mmap):
    """Main memory that the driver has pinned. PyTorch would round the size to a power of two."""

    _pinned: tuple[Any, int, int] | None = None

    def pin(self, runtime: Any) -> bool:
        address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        if int(runtime.cudaHostRegister(address, len(self), _PORTABLE)) == 0:
            self._pinned = runtime, address, os.getpid()
        return self._pinned is not None

    def __del__(self, getpid: Any = os.getpid) -> None:
        if self._pinned is not None and self._pinned[2] == getpid():
            self._pinned[0].cudaHostUnregister(self._pinned[1])


class _Cuda(Accelerator):
    """What does not depend on the allocator."""

    def default_generator(self) -> torch.Generator:
        # The list of generators is empty until CUDA has started.
        torch.cuda.init()  # type: ignore[no-untyped-call]
        return super().default_generator()

    def sharing_kernel_choices(self) -> contextlib.AbstractContextManager[object]:
        # Each thread has its own results of cuDNN's benchmarks, and backward has its own thread.
        if torch.backends.cudnn.benchmark:
            return torch.autograd.set_multithreading_enabled(False)
        return contextlib.nullcontext()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def _reserved_bytes(self) -> int:
        # memstow's own allocator answers this function, and not that of `torch.accelerator`.
        return torch.cuda.memory_reserved(self.device)

    def _pin(self, nbytes: int) -> memoryview | None:
        mapping = _PinnedMapping(-1, nbytes)
        with torch.cuda.device(self.device):
            is_pinned = mapping.pin(torch.cuda.cudart())  # type: ignore[no-untyped-call]
        return memoryview(mapping) if is_pinned else None

    def kernel_config(self) -> Hashable:
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        return (
            (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
            (_float32_precision(cudnn, "conv"), _float32_precision(cuda, "matmul")),
            torch.are_deterministic_algorithms_enabled(),
            cuda.flash_sdp_enabled(),  # type: ignore[no-untyped-call]
            cuda.mem_efficient_sdp_enabled(),  # type: ignore[no-untyped-call]
            cuda.cudnn_sdp_enabled(),  # type: ignore[no-untyped-call]
        )


def _float32_precision(backend: Any, op: str) -> Hashable:
    """`allow_tf32` raises once a program has used `fp32_precision`, which came with torch 2.9."""
    settings = getattr(backend, op, backend)
    return settings.fp32_precision if torch.__version__ >= "2.9" else settings.allow_tf32  # type: ignore[no-any-return]


class HookedCudaDevice(MeteredTorchDevice, _Cuda):
    """A GPU on which `memstow.install("cuda")` has replaced PyTorch's allocator."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, str(device))


class CudaDevice(_Cuda, CachingAccelerator):
    """A GPU under PyTorch's caching allocator."""

    def memory_info(self) -> tuple[int, int]:
        # `torch.accelerator` has this only from torch 2.10.
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        if torch.cuda.get_device_properties(self.device).is_integrated:
            # The driver counts the page cache as used, though the kernel gives it up on demand.
            free_bytes = max(free_bytes, min(memory_info("cpu")[0], total_bytes))
        return free_bytes, total_bytes
