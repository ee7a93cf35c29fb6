"""NVIDIA GPUs, under PyTorch's own allocator or under memstow's."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from memstow.runtime._device_interface import LimitExceededError, Measurement
from memstow.runtime._devices import memory_info
from memstow.torch._device import cuda_peaks
from memstow.torch._device.base import TorchDevice, Usage, Watermark
from memstow.torch._device.cpu import MeteredTorchDevice
from memstow.torch._device.pinned_store import PinnedStore
from memstow.torch._device.stores import Store

# A caching allocator reserves more than is live, and libraries load kernels as they first run.
_FRAGMENTATION, _MARGIN_BYTES = 0.08, 256 * 2**20
# The caching allocator rounds every size up, and has a pool of its own for large sizes.
_ROUNDING, _LARGE_BYTES = 512, 2**20


class _Gpu(TorchDevice):
    """What does not depend on the allocator."""

    def default_generator(self) -> torch.Generator:
        # The list of generators is empty until CUDA has started.
        torch.cuda.init()  # type: ignore[no-untyped-call]
        return torch.cuda.default_generators[self.device.index]

    def sharing_kernel_choices(self) -> contextlib.AbstractContextManager[object]:
        # Each thread has its own results of cuDNN's benchmarks, and backward has its own thread.
        if torch.backends.cudnn.benchmark:
            return torch.autograd.set_multithreading_enabled(False)
        return contextlib.nullcontext()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def room_for_tensors(self) -> int:
        room = self.memory_info()[0] + torch.cuda.memory_reserved(self.device)
        return max(0, int(room * (1 - _FRAGMENTATION)) - _MARGIN_BYTES)

    def open_store(self) -> Store | None:
        return PinnedStore(self.device)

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


class HookedCudaDevice(MeteredTorchDevice, _Gpu):
    """A GPU on which `memstow.install("cuda")` has replaced PyTorch's allocator."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, str(device))


class CudaDevice(_Gpu):
    """A GPU under PyTorch's caching allocator, which can check a limit only after the call."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._open_measurements: list[Watermark] = []

    def measure(self, function: Callable[[], Any], *, limit: int | None = None) -> Measurement:
        watermark = self.watermark()
        start_bytes = watermark.peak_bytes
        self._open_measurements.append(watermark)
        try:
            result, seconds = self._timed(function)
        finally:
            self._open_measurements.remove(watermark)
        peak_bytes = watermark.take().peak_bytes - start_bytes
        if limit is not None and peak_bytes > limit:
            del result
            raise LimitExceededError(peak_bytes)
        return Measurement(result, peak_bytes, seconds)

    @contextlib.contextmanager
    def unmeasured(self) -> Iterator[None]:
        self._update_watermarks()
        earlier = {watermark: watermark.peak_bytes for watermark in self._open_measurements}
        try:
            yield
        finally:
            self._update_watermarks()
            for watermark, peak_bytes in earlier.items():
                watermark.peak_bytes = peak_bytes

    def bytes_taken(self, size: int) -> int:
        # A large block is not split if no more than `_LARGE_BYTES` would be left of it.
        return -(-size // _ROUNDING) * _ROUNDING + (_LARGE_BYTES if size > _LARGE_BYTES else 0)

    def memory_info(self) -> tuple[int, int]:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        if torch.cuda.get_device_properties(self.device).is_integrated:
            # The driver counts the page cache as used, though the kernel gives it up on demand.
            free_bytes = max(free_bytes, min(memory_info("cpu")[0], total_bytes))
        return free_bytes, total_bytes

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def _take_usage(self) -> Usage:
        return Usage(*cuda_peaks.shared_peaks().take(self.device.index))
