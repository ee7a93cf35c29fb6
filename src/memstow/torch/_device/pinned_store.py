"""Keeps a GPU's tensors in pinned main memory, with copies that run beside the GPU's work.

Device memory is taken and freed on the program's stream alone, and that stream waits for a copy
before the memory is used or freed. So no tensor needs `record_stream`.
"""

import ctypes
import mmap
import os
from typing import Any

import torch
from torch import Tensor

from memstow._errors import OutOfMemoryError
from memstow._sizes import format_size
from memstow.runtime._devices import memory_info
from memstow.torch._device.stores import Pairs, Store, Transfer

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


class _StreamTransfer(Transfer):
    def __init__(self, event: Any, streams: Any, device: torch.device) -> None:
        self._event, self._streams, self._device = event, streams, device

    def wait(self) -> None:
        self._streams.current_stream(self._device).wait_event(self._event)

    def finish(self) -> None:
        self._event.synchronize()


class PinnedStore(Store):
    """`cuda` is `torch.cuda`, or for tests an object with the same streams and events."""

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        super().__init__()
        self._device, self._cuda = device, cuda
        self._inward, self._outward = cuda.Stream(device), cuda.Stream(device)

    def load(self, pairs: Pairs) -> Transfer:
        return self._copy(self._inward, pairs)

    def save(self, pairs: Pairs) -> Transfer:
        return self._copy(self._outward, [(home, tensor) for tensor, home in pairs])

    def _copy(self, stream: Any, pairs: Pairs) -> Transfer:
        stream.wait_stream(self._cuda.current_stream(self._device))
        with self._cuda.stream(stream):
            for destination, source in pairs:
                self._enqueue_copy(destination, source)
        return _StreamTransfer(stream.record_event(), self._cuda, self._device)

    def _enqueue_copy(self, destination: Tensor, source: Tensor) -> None:
        destination.copy_(source, non_blocking=True)

    def _map(self, offset: int, nbytes: int) -> mmap.mmap:
        # Pinned pages cannot be swapped out, so asking for too many gets the process killed.
        if nbytes <= memory_info("cpu")[0]:
            mapping = _PinnedMapping(-1, nbytes)
            with self._cuda.device(self._device):
                if mapping.pin(self._cuda.cudart()):
                    return mapping
        raise OutOfMemoryError(
            f"cannot pin {format_size(nbytes)} of main memory for optimizer state. No state was "
            "lost. Name a folder with `offload` to keep the state on a disk"
        )
