"""What NVIDIA's GPUs need beyond any accelerator, under PyTorch's allocator or under memstow's."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch

from memstow.runtime._devices import memory_info
from memstow.torch._device.accelerator import Accelerator, CachingAccelerator
from memstow.torch._device.cpu import MeteredTorchDevice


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

    def _allowed_share(self) -> float:
        # Here the fraction is the heap's own limit, and PyTorch's function cannot read it.
        return 1.0


class CudaDevice(_Cuda, CachingAccelerator):
    """A GPU under PyTorch's caching allocator."""

    def memory_info(self) -> tuple[int, int]:
        # `torch.accelerator` has this only from torch 2.10.
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        if torch.cuda.get_device_properties(self.device).is_integrated:
            # The driver counts the page cache as used, though the kernel gives it up on demand.
            free_bytes = max(free_bytes, min(memory_info("cpu")[0], total_bytes))
        return free_bytes, total_bytes
