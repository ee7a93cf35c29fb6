"""Any accelerator that PyTorch runs with a caching allocator, streams and pinned memory."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from memstow.runtime._device_interface import LimitExceededError, Measurement
from memstow.torch._device.base import TorchDevice, Usage, Watermark
from memstow.torch._device.shared_peaks import shared_peaks

# A caching allocator reserves more than is live, and libraries load kernels as they first run.
_FRAGMENTATION, _MARGIN_BYTES = 0.08, 256 * 2**20
# The caching allocator rounds every size up, and has a pool of its own for large sizes.
_ROUNDING, _LARGE_BYTES = 512, 2**20


class Accelerator(TorchDevice):
    """What does not depend on the allocator."""

    def default_generator(self) -> torch.Generator:
        generators = torch.get_device_module(self.device).default_generators
        return generators[self.device.index]  # type: ignore[no-any-return]

    def kernel_config(self) -> Hashable:
        # Accelerators other than CUDA commonly take their kernels from oneDNN.
        return torch.are_deterministic_algorithms_enabled(), torch._C._get_mkldnn_enabled()

    def room_for_tensors(self) -> int:
        free_bytes, total_bytes = self.memory_info()
        room = min(free_bytes + self._reserved_bytes(), int(total_bytes * self._allowed_share()))
        return max(0, int(room * (1 - _FRAGMENTATION)) - min(_MARGIN_BYTES, total_bytes // 8))

    def _allowed_share(self) -> float:
        """The share of the device that the user has allowed PyTorch's allocator."""
        read = getattr(
            torch.get_device_module(self.device), "get_per_process_memory_fraction", None
        )
        return float(read(self.device)) if read else 1.0

    def _reserved_bytes(self) -> int:
        return torch.accelerator.memory_reserved(self.device)


class CachingAccelerator(Accelerator):
    """An accelerator under PyTorch's own allocator, which can check a limit only after the call."""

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
        return torch.accelerator.get_memory_info(self.device)

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize(self.device)

    def empty_cache(self) -> None:
        torch.get_device_module(self.device).empty_cache()

    def _take_usage(self) -> Usage:
        return Usage(*shared_peaks(self.device.type).take(self.device.index))
