"""Scratch memory for each thread, device and stream."""

import threading

from cachetools import FIFOCache

from memstow import _core
from memstow._errors import BlockError
from memstow._sizes import parse_size
from memstow.runtime._blocks import Block
from memstow.runtime._devices import Device, find_device
from memstow.runtime._layouts import Size
from memstow.runtime._manager import allocator
from memstow.runtime._streams import parse_stream

# A thread keeps at most this many scratch areas, since it cannot tell when a stream is gone.
_MOST_SCRATCHES = 64


class _Scratches(threading.local):
    """This thread's scratch areas, by device and stream."""

    def __init__(self) -> None:
        self.kept: FIFOCache[tuple[str, int], _core.Scratch] = FIFOCache(_MOST_SCRATCHES)

    def on(self, device: Device, stream: object) -> _core.Scratch:
        key = device.name, parse_stream(stream, device)
        if key not in self.kept:
            allocator("heap", device.name)
            self.kept[key] = _core.Scratch(device.device_allocator, key[1])
        return self.kept[key]


_scratches = _Scratches()


class _Workspace:
    __slots__ = ("_block", "_device", "_nbytes", "_stream")

    def __init__(self, nbytes: int, device: Device, stream: object) -> None:
        self._nbytes, self._device, self._stream = nbytes, device, stream
        self._block: Block | None = None

    def __enter__(self) -> Block:
        if self._block is not None:
            raise BlockError("this workspace is in use; call memstow.workspace again for another")
        claim = _scratches.on(self._device, self._stream).lend(self._nbytes)
        self._block = Block(claim, self._nbytes, self._device.name)
        return self._block

    def __exit__(self, *error: object) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(*error)


def workspace(nbytes: Size, device: object = "cpu", *, stream: object = None) -> _Workspace:
    """Borrow scratch for the length of a `with` statement, as a Block aligned to 64.

    The thread keeps the memory for its next request, so that a warm call allocates nothing. It
    goes back when the thread ends, on `release`, and when memory runs short. Workspaces nest.
    On a GPU, each `stream` has its own.
    """
    return _Workspace(parse_size(nbytes, "nbytes"), find_device(device), stream)
