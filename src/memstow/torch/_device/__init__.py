"""The device interface for PyTorch's devices. Code that differs between devices belongs here."""

import functools

import torch

from memstow.torch._device.base import TorchDevice
from memstow.torch._device.cpu import CpuDevice, OtherDevice
from memstow.torch._device.cuda import CudaDevice, HookedCudaDevice
from memstow.torch._hooks import cuda as cuda_hook

__all__ = ["TorchDevice", "interface_for"]


def interface_for(device: torch.device) -> TorchDevice:
    """The one interface of this device. "cuda" with no index is the current GPU."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        kind = HookedCudaDevice if cuda_hook.is_installed() else CudaDevice
        return _open(kind, torch.device("cuda", index))
    if device.type == "cpu":
        return _open(CpuDevice, torch.device("cpu"))
    return _open(OtherDevice, device)


@functools.cache
def _open(kind: type[TorchDevice], device: torch.device) -> TorchDevice:
    return kind(device)
