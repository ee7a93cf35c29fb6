"""Counts all live tensor bytes on a device, including those that its allocator never saw."""

import gc
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from memstow.torch._device import TorchDevice
from memstow.torch._device.base import Usage
from memstow.torch._fit.tensors import is_plain, local_part


class Meter:
    """The allocator's figures, plus weights that are mapped from a file or older than the hook."""

    def __init__(self, device: TorchDevice) -> None:
        self._device = device
        self._watermark = device.watermark()
        self._foreign: dict[int, weakref.finalize] = {}  # type: ignore[type-arg]
        self._foreign_bytes = self._foreign_peak_bytes = 0

    def take(self) -> Usage:
        """The live bytes now, and their peak since the last call."""
        live_bytes, peak_bytes = self._watermark.take()
        usage = Usage(live_bytes + self._foreign_bytes, peak_bytes + self._foreign_peak_bytes)
        self._foreign_peak_bytes = self._foreign_bytes
        return usage

    def live_bytes(self) -> int:
        return self._watermark.live_bytes() + self._foreign_bytes

    def include(self, tensors: Iterable[Tensor | None]) -> None:
        """Counts those of these tensors that the allocator does not, until they are freed."""
        for tensor in tensors:
            part = None if tensor is None else local_part(tensor)
            if not is_plain(part) or part.device != self._device.device:
                continue
            storage = part.untyped_storage()
            address, nbytes = storage.data_ptr(), storage.nbytes()
            if nbytes and address not in self._foreign and not self._device.has_allocated(address):
                self._foreign[address] = weakref.finalize(storage, self._forget, address, nbytes)
                self._foreign_bytes += nbytes
                self._foreign_peak_bytes += nbytes

    def include_older_tensors(self) -> None:
        """Finds the tensors that were made before the hook was installed.

        Storages that cannot be resized are left out. They belong to NumPy or to mapped files.
        """
        tensors = (each for each in gc.get_objects() if type(each) in (Tensor, torch.nn.Parameter))
        self.include(each for each in tensors if _owns_memory(each))

    def _forget(self, address: int, nbytes: int) -> None:
        del self._foreign[address]
        self._foreign_bytes -= nbytes


def _owns_memory(tensor: Tensor) -> bool:
    return (
        is_plain(tensor) and torch._C._has_storage(tensor) and tensor.untyped_storage().resizable()
    )  # type: ignore[no-untyped-call]
