"""What the backend, tuned convolutions and `fit` may ask of one of PyTorch's devices."""

import weakref
from abc import abstractmethod
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from memstow._errors import DeviceError
from memstow.runtime._device_interface import DeviceInterface


class Usage(NamedTuple):
    """The bytes that a device's allocator has handed out."""

    live_bytes: int
    peak_bytes: int


class TorchDevice(DeviceInterface):
    """A device interface that also knows PyTorch's generator and kernel settings."""

    is_asynchronous = True
    """Whether the device works behind the program, so that timing it means waiting for it."""
    survives_bad_operands = False
    """Whether a bad index only raises an error. On a GPU it ends all use of the device."""
    takes_private_generators = False
    """Whether the usual random kernels accept `generator=`. A GPU's dropout does not."""
    widens_cheaply = False
    """Whether a matrix product takes about as long in float32 as in half precision."""
    has_tested_kernels = False
    """Whether memstow's tests cover what PyTorch does not promise, such as softmax in place."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._watermarks: weakref.WeakSet[Watermark] = weakref.WeakSet()

    @abstractmethod
    def default_generator(self) -> torch.Generator:
        """The generator that a random op on this device draws from when it is given none."""

    @abstractmethod
    def kernel_config(self) -> Hashable:
        """The settings that choose among kernels. A measurement holds only while they are equal."""

    @abstractmethod
    def _take_usage(self) -> Usage:
        """The peak is that since the last call. The peaks that users read are not disturbed."""

    def start_measuring(self) -> None:
        """Does what is needed for the figures to include new tensors. May raise `HookError`."""

    def bytes_taken(self, size: int) -> int:
        """The most that the live bytes can grow by when a tensor of this size is allocated."""
        return size

    def has_allocated(self, address: int) -> bool:
        """Whether the figures for memory include the storage that starts at this address."""
        return True

    def sharing_kernel_choices(self) -> AbstractContextManager[object]:
        """Makes a backward pass that is run inside use the kernels that the forward pass chose."""
        return nullcontext()

    def live_bytes_reader(self) -> tuple[int, int]:
        """A C function that gives the live bytes, and its argument. Zeros mean: ask PyTorch."""
        return 0, 0

    def is_capturing(self) -> bool:
        """Whether work is being recorded into a graph, which must not be measured or changed."""
        return False

    def room_for_tensors(self) -> int:
        """How many bytes live tensors could take in all, with a margin for everything else."""
        raise DeviceError(f"memstow cannot measure the memory of {self.device}")

    def hardware_name(self) -> str:
        """The name of the product, such as "NVIDIA H100", or else the device's type."""
        read_name = getattr(torch.get_device_module(self.device), "get_device_name", None)
        return str(read_name(self.device) if read_name else self.device.type)

    def watermark(self) -> "Watermark":
        """Starts to follow the peak of live bytes, for as long as the result is kept."""
        watermark = Watermark(self, self._update_watermarks())
        self._watermarks.add(watermark)
        return watermark

    def _update_watermarks(self) -> int:
        """Tells every watermark of the latest peak, and returns the live bytes."""
        usage = self._take_usage()
        for watermark in list(self._watermarks):
            watermark.peak_bytes = max(watermark.peak_bytes, usage.peak_bytes)
        return usage.live_bytes


class Watermark:
    """The peak of a device's live bytes, on all threads. Any number can run side by side."""

    def __init__(self, device: TorchDevice, live_bytes: int) -> None:
        self._device = device
        self.peak_bytes = live_bytes

    def live_bytes(self) -> int:
        return self._device._update_watermarks()

    def take(self) -> Usage:
        """The live bytes now, and their peak since the last call."""
        live_bytes = self._device._update_watermarks()
        usage, self.peak_bytes = Usage(live_bytes, self.peak_bytes), live_bytes
        return usage
