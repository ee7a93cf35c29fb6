"""Places off the device where tensors can be kept, and the copies to and from them."""

import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from memstow._sizes import round_up

Pairs = Sequence[tuple[Tensor, Tensor]]
"""Each pair is a tensor on the device and its home in the store. Both have the same strides."""

_ALIGNMENT = 256
# A mapping may need a file descriptor, so each new one adds at least this share to the store.
_LEAST_GROWTH = 1 / 8


class Transfer:
    """Copies that may still be running. This class is for those that have finished already."""

    def wait(self) -> None:
        """Makes the device wait for the copies. Its tensors may then be used or freed."""

    def finish(self) -> None:
        """Makes the program wait for the copies. Then it may read the homes."""


class Store(ABC):
    """Hands out homes: ordinary CPU tensors whose memory does not count against the device."""

    def __init__(self) -> None:
        self._unused = memoryview(b"")
        self._capacity = 0
        self._spare: defaultdict[int, list[tuple[memoryview, int]]] = defaultdict(list)
        self._offsets: dict[int, int] = {}
        self._pid = os.getpid()

    @abstractmethod
    def load(self, pairs: Pairs) -> Transfer:
        """Starts to copy homes to the device, after the work that the device has been given."""

    @abstractmethod
    def save(self, pairs: Pairs) -> Transfer:
        """Starts to copy tensors to their homes, after the work that the device has been given."""

    @abstractmethod
    def _grow(self, offset: int, nbytes: int) -> memoryview:
        """Adds memory to the store, or raises an error and changes nothing."""

    @property
    def is_frozen(self) -> bool:
        """Whether another process may be reading the homes, so that nothing may be saved here."""
        return self._pid != os.getpid()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device.type == "cpu" and tensor.data_ptr() in self._offsets

    def reserve(self, sizes: Sequence[int]) -> None:
        """Makes sure that homes of these sizes can be had."""
        spare = {size: len(places) for size, places in self._spare.items()}
        missing = 0
        for size in (round_up(size, _ALIGNMENT) for size in sizes):
            spare[size] = spare.get(size, 0) - 1
            missing += size if spare[size] < 0 else 0
        if missing > len(self._unused):
            nbytes = round_up(max(missing, int(self._capacity * _LEAST_GROWTH)), mmap.PAGESIZE)
            self._unused = self._grow(self._capacity, nbytes)
            self._capacity += nbytes

    def home_for(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """An uninitialized home with the shape and strides of a dense tensor."""
        dtype = dtype or tensor.dtype
        nbytes = tensor.numel() * dtype.itemsize
        self.reserve([nbytes])
        size = round_up(nbytes, _ALIGNMENT)
        if self._spare[size]:
            place, offset = self._spare[size].pop()
        else:
            offset = self._capacity - len(self._unused)
            place, self._unused = self._unused[:size], self._unused[size:]
        # The storage keeps this view alive, so the place is reused only once no tensor can read it.
        view = place[:nbytes]
        with torch.inference_mode(False):
            home = (
                torch.frombuffer(view, dtype=dtype)
                .as_strided(tensor.shape, tensor.stride())
                .detach()
            )
        self._offsets[home.data_ptr()] = offset
        weakref.finalize(view, self._take_back, home.data_ptr(), place)
        return home

    def home_with(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """A home that holds these values, converted to a type."""
        home = self.home_for(values, dtype)
        self.save([(values.to(dtype), home)]).finish()
        return home

    def _take_back(self, address: int, place: memoryview) -> None:
        self._spare[len(place)].append((place, self._offsets.pop(address)))
