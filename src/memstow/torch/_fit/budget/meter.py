"""Counts all live tensor bytes on a device, including those that its allocator never saw."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from memstow.torch._device import TorchDevice
from memstow.torch._device.base import Usage
from memstow.torch._internals import address_of
from memstow.torch._tensors import is_plain, parts_of


class Meter:
    """The allocator's figures, plus weights that are mapped from a file or older than the hook."""

    def __init__(self, device: TorchDevice, adopt: Callable[[Tensor], None]) -> None:
        """`adopt` may make the allocator count such a tensor after all."""
        self._device, self._adopt = device, adopt
        self._watermark = device.watermark()
        self._foreign: dict[int, int] = {}
        """The size of each such storage, by its address."""
        self._resident: dict[int, int] = {}
        self.foreign_bytes = self._foreign_peak_bytes = 0

    def take(self) -> Usage:
        """The live bytes now, and their peak since the last call."""
        live_bytes, peak_bytes = self._watermark.take()
        usage = Usage(live_bytes + self.foreign_bytes, peak_bytes + self._foreign_peak_bytes)
        self._foreign_peak_bytes = self.foreign_bytes
        return usage

    def live_bytes(self) -> int:
        return self._watermark.live_bytes() + self.foreign_bytes

    def include(self, tensors: Iterable[Tensor | None]) -> None:
        """Counts those of these tensors that the allocator does not, until they are freed."""
        for tensor in self._parts(tensors):
            address = address_of(tensor)
            if not address or address in self._foreign or self._device.has_allocated(address):
                continue
            self._adopt(tensor)
            if not self._device.has_allocated(address):
                storage = tensor.untyped_storage()
                nbytes = storage.nbytes()
                weakref.finalize(storage, self._forget, address)
                self._foreign[address] = nbytes
                self.foreign_bytes += nbytes
                self._foreign_peak_bytes += nbytes
                if storage.resizable():
                    self._resident[address] = nbytes

    def note_written(self, tensors: Iterable[Tensor]) -> None:
        """A mapped weight that has been written to takes memory of its own."""
        for address in map(address_of, self._parts(tensors)):
            if address in self._foreign:
                self._resident[address] = self._foreign[address]

    def resident_foreign_bytes(self) -> int:
        """The part of the foreign tensors that the system counts as used and not as page cache."""
        return sum(list(self._resident.values()))

    def _parts(self, tensors: Iterable[Tensor | None]) -> Iterator[Tensor]:
        parts = (part for each in tensors for part in parts_of(each))
        return (part for part in parts if part.device == self._device.device)

    def include_older_tensors(self) -> None:
        """Finds the tensors that were made before the hook was installed.

        Storages that cannot be resized are left out. They belong to NumPy or to mapped files.
        """
        tensors = (each for each in gc.get_objects() if type(each) in (Tensor, torch.nn.Parameter))
        self.include(each for each in tensors if _owns_memory(each))

    def _forget(self, address: int) -> None:
        self.foreign_bytes -= self._foreign.pop(address, 0)
        self._resident.pop(address, None)


def _owns_memory(tensor: Tensor) -> bool:
    return (
        is_plain(tensor) and torch._C._has_storage(tensor) and tensor.untyped_storage().resizable()
    )
