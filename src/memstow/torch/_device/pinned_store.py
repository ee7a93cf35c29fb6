"""Keeps an accelerator's tensors in pinned main memory, with copies that run beside its work.

Device memory is taken and freed on the program's stream alone, and that stream waits for a copy
before the memory is used or freed. So no tensor needs `record_stream`.
"""

from collections.abc import Callable

import torch

from memstow._errors import OutOfMemoryError
from memstow._sizes import format_size
from memstow.runtime._devices import memory_info
from memstow.torch._device.stores import Pairs, Store, Transfer


class _StreamTransfer(Transfer):
    def __init__(self, event: torch.Event, device: torch.device) -> None:
        self._event, self._device = event, device

    def wait(self) -> None:
        torch.accelerator.current_stream(self._device).wait_event(self._event)

    def finish(self) -> None:
        self._event.synchronize()


class PinnedStore(Store):
    """`pin` returns so many bytes of new pinned memory, or None."""

    def __init__(self, device: torch.device, pin: Callable[[int], memoryview | None]) -> None:
        super().__init__()
        self._device, self._pin = device, pin
        self._inward, self._outward = torch.Stream(device), torch.Stream(device)

    def load(self, pairs: Pairs) -> Transfer:
        return self._copy(self._inward, pairs)

    def save(self, pairs: Pairs) -> Transfer:
        return self._copy(self._outward, [(home, tensor) for tensor, home in pairs])

    def _copy(self, stream: torch.Stream, pairs: Pairs) -> Transfer:
        stream.wait_stream(torch.accelerator.current_stream(self._device))
        with stream:
            for destination, source in pairs:
                destination.copy_(source, non_blocking=True)
        return _StreamTransfer(stream.record_event(), self._device)

    def _grow(self, offset: int, nbytes: int) -> memoryview:
        # Pinned pages cannot be swapped out, so asking for too many gets the process killed.
        if nbytes <= memory_info("cpu")[0] and (memory := self._pin(nbytes)) is not None:
            return memory
        raise OutOfMemoryError(
            f"cannot pin {format_size(nbytes)} of main memory for optimizer state. No state was "
            "lost. Name a folder with `offload` to keep the state on a disk"
        )
