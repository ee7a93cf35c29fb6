"""Scratch memory for each thread and device."""

import threading

from memstow import _core
from memstow._errors import BlockError
from memstow._sizes import parse_size
from memstow.runtime._blocks import Block
from memstow.runtime._devices import Device, find_device
from memstow.runtime._layouts import Size
from memstow.runtime._manager import allocator


class _Scratches(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[str, _core.Scratch] = {}

    def on(self, device: Device) -> _core.Scratch:
        if device.name not in self.by_device:
            allocator("heap", device.name)
            self.by_device[device.name] = _core.Scratch(device.depot)
        return self.by_device[device.name]


_scratches = _Scratches()


class _Workspace:
    __slots__ = ("_block", "_device", "_nbytes")

    def __init__(self, nbytes: int, device: Device) -> None:
        self._nbytes, self._device = nbytes, device
        self._block: Block | None = None

    def __enter__(self) -> Block:
        if self._block is not None:
            raise BlockError("this workspace is in use; call memstow.workspace again for another")
        claim = _scratches.on(self._device).lend(self._nbytes)
        self._block = Block(claim, self._nbytes, self._device.name)
        return self._block

    def __exit__(self, *error: object) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(*error)


def workspace(nbytes: Size, device: object = "cpu") -> _Workspace:
    """Borrow scratch for the length of a `with` statement, as a Block aligned to 64.

    The thread keeps the memory for its next request, so that a warm call allocates nothing. It
    goes back when the thread ends, on `release`, and when memory runs short. Workspaces nest.
    """
    return _Workspace(parse_size(nbytes, "nbytes"), find_device(device))
