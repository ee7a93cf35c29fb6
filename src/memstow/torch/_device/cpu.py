"""The devices that memstow measures with its own allocators: the CPU, first of all."""

from collections.abc import Hashable
from functools import partial

import torch

from memstow._errors import DeviceError
from memstow.runtime._device_interface import MeteredDevice
from memstow.runtime._devices import find_device
from memstow.torch._device.base import TorchDevice, Usage


class MeteredTorchDevice(MeteredDevice, TorchDevice):
    """A device whose figures come from memstow's allocators for the device named `metered`."""

    def __init__(self, device: torch.device, metered: str) -> None:
        wait = partial(torch.get_device_module(device).synchronize, device)
        MeteredDevice.__init__(self, find_device(metered), None if device.type == "cpu" else wait)
        TorchDevice.__init__(self, device)

    def _take_usage(self) -> Usage:
        return Usage(*self._metered.device_allocator.take_usage())


class CpuDevice(MeteredTorchDevice):
    """Main memory. It sees PyTorch's tensors once the hook is installed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, "cpu")

    def default_generator(self) -> torch.Generator:
        return torch.default_generator

    def kernel_config(self) -> Hashable:
        return torch.get_num_threads(), torch._C._get_mkldnn_enabled()


class OtherDevice(MeteredTorchDevice):
    """An accelerator whose memory memstow cannot see. Calls on it can still be timed."""

    is_measurable = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, "cpu")

    def default_generator(self) -> torch.Generator:
        raise DeviceError(f"memstow does not know the generator of {self.device}")

    def kernel_config(self) -> Hashable:
        return ()
