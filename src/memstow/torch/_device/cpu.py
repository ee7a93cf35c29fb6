"""The devices that memstow measures with its own allocators: the CPU, first of all."""

from collections.abc import Hashable
from functools import partial

import torch

from memstow import _core
from memstow._errors import DeviceError
from memstow.runtime._device_interface import MeteredDevice
from memstow.runtime._devices import find_device, stats
from memstow.runtime._paging import sharers
from memstow.torch._device.base import TorchDevice, Usage
from memstow.torch._hooks.install import install_if_absent

# Free memory includes the page cache, of which the running libraries' code must stay. The margin
# also covers idle pages in the heap, and what the program takes between two looks at free memory.
_MARGIN_BYTES = 160 * 2**20


class MeteredTorchDevice(MeteredDevice, TorchDevice):
    """A device whose figures come from memstow's allocators for the device named `metered`."""

    def __init__(self, device: torch.device, metered: str) -> None:
        wait = partial(torch.get_device_module(device).synchronize, device)
        MeteredDevice.__init__(self, find_device(metered), None if device.type == "cpu" else wait)
        TorchDevice.__init__(self, device)

    def live_bytes_reader(self) -> tuple[int, int]:
        return self._metered.device_allocator.live_bytes_reader()

    def _take_usage(self) -> Usage:
        return Usage(*self._metered.device_allocator.take_usage())


class CpuDevice(MeteredTorchDevice):
    """Main memory. It sees PyTorch's tensors once the hook is installed."""

    is_asynchronous = False
    survives_bad_operands = True
    takes_private_generators = True
    widens_cheaply = True
    has_tested_kernels = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, "cpu")

    def start_measuring(self) -> None:
        install_if_absent()

    def has_allocated(self, address: int) -> bool:
        return self._metered.device_allocator.size_of(address) > 0 or _core.pager_knows(address)

    def room_for_tensors(self) -> int:
        free_bytes, total_bytes = self.memory_info()
        margin = min(_MARGIN_BYTES, total_bytes // 4) + total_bytes // 50
        return max(0, stats("cpu").reserved_bytes + (free_bytes - margin) // sharers())

    def default_generator(self) -> torch.Generator:
        return torch.default_generator

    def kernel_config(self) -> Hashable:
        return torch.get_num_threads(), torch._C._get_mkldnn_enabled()


class OtherDevice(MeteredTorchDevice):
    """An accelerator whose memory memstow cannot see. Calls on it can still be timed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, "cpu")

    def default_generator(self) -> torch.Generator:
        raise DeviceError(f"memstow does not know the generator of {self.device}")

    def kernel_config(self) -> Hashable:
        return ()
