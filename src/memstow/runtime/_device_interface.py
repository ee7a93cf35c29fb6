"""What the rest of memstow may ask of a device, whichever allocator and framework it has."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from memstow import _core
from memstow.runtime._devices import Device, memory_info, release

_MOST_LIMIT_BYTES = 2**64 - 1


class Measurement(NamedTuple):
    """What one call returned, and what it cost."""

    result: Any
    peak_bytes: int
    """The most memory that the call had allocated at one time, its result included."""
    seconds: float


class LimitExceededError(Exception):
    """A measured call asked for more memory than its limit."""

    def __init__(self, wanted_bytes: int) -> None:
        super().__init__(wanted_bytes)
        self.wanted_bytes = wanted_bytes


class DeviceInterface(ABC):
    """Measures calls on one device, and reads and releases its memory."""

    @abstractmethod
    def measure(self, function: Callable[[], Any], *, limit: int | None = None) -> Measurement:
        """Calls `function` once. Raises `LimitExceededError` if it takes more than `limit`."""

    @abstractmethod
    def unmeasured(self) -> AbstractContextManager[object]:
        """Hides the body of a `with` statement from the calls of `measure` that enclose it."""

    @abstractmethod
    def memory_info(self) -> tuple[int, int]:
        """The device's free and total bytes."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits until the device has finished all the work that it was given."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Gives the memory that the allocator has cached back to the device."""

    def _timed(self, function: Callable[[], Any]) -> tuple[Any, float]:
        self.synchronize()
        start = time.perf_counter()
        result = function()
        self.synchronize()
        return result, time.perf_counter() - start


class MeteredDevice(DeviceInterface):
    """A device whose memory comes from memstow, which refuses the allocation that passes a limit.

    `synchronize` waits for the device's work. A device that works in step with its caller has none.
    """

    def __init__(self, device: Device, synchronize: Callable[[], object] | None = None) -> None:
        self._metered = device
        self._synchronize = synchronize

    def measure(self, function: Callable[[], Any], *, limit: int | None = None) -> Measurement:
        cap = None if limit is None else min(limit, _MOST_LIMIT_BYTES)
        meter = _core.Measurement(self._metered.device_allocator, cap, is_private=False)
        try:
            with meter:
                result, seconds = self._timed(function)
        except Exception as error:
            # Each framework reports the refused allocation with an error of its own.
            if meter.wanted_bytes:
                raise LimitExceededError(meter.wanted_bytes) from error
            raise
        return Measurement(result, meter.peak_bytes, seconds)

    def unmeasured(self) -> AbstractContextManager[object]:
        return _core.Measurement(self._metered.device_allocator, None, is_private=True)

    def memory_info(self) -> tuple[int, int]:
        return memory_info(self._metered.name)

    def synchronize(self) -> None:
        if self._synchronize:
            self._synchronize()

    def empty_cache(self) -> None:
        release(self._metered.name)
