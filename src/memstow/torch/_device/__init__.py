"""The device interface for PyTorch's devices. Code that differs between devices belongs here."""

import functools
import os

import torch

from memstow.torch._device.accelerator import CachingAccelerator
from memstow.torch._device.base import TorchDevice
from memstow.torch._device.cpu import CpuDevice, OtherDevice
from memstow.torch._device.cuda import CudaDevice, HookedCudaDevice
from memstow.torch._hooks import cuda as cuda_hook

__all__ = ["TorchDevice", "has_accelerator", "interface_for", "is_measurable"]

# NVIDIA's, AMD's, that of Windows under WSL, and a Jetson's.
_GPU_DRIVER_FILES = "/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap"


def interface_for(device: torch.device) -> TorchDevice:
    """The one interface of this device. One with no index is the current one."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        kind = HookedCudaDevice if cuda_hook.is_installed() else CudaDevice
        return _open(kind, torch.device("cuda", index))
    if device.type == "cpu":
        return _open(CpuDevice, torch.device("cpu"))
    if _has_accelerator_interface(device.type):
        index = torch.accelerator.current_device_index() if device.index is None else device.index
        return _open(CachingAccelerator, torch.device(device.type, index))
    return _open(OtherDevice, device)


def is_measurable(device: torch.device) -> bool:
    """Whether memstow can tell how much memory the tensors on this device take."""
    return device.type in ("cpu", "cuda") or _has_accelerator_interface(device.type)


def has_accelerator() -> bool:
    """Whether the program could use one. Asking its driver would start that, and break forks."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return False
    if accelerator.type != "cuda":
        return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(map(os.path.exists, _GPU_DRIVER_FILES))


@functools.cache
def _has_accelerator_interface(kind: str) -> bool:
    """Whether `torch.accelerator` covers this type of device, its memory and its generators."""
    if not hasattr(getattr(torch, "accelerator", None), "get_memory_info"):
        return False
    accelerator = torch.accelerator.current_accelerator()
    is_current = accelerator is not None and accelerator.type == kind
    return is_current and hasattr(torch.get_device_module(kind), "default_generators")


@functools.cache
def _open(kind: type[TorchDevice], device: torch.device) -> TorchDevice:
    return kind(device)
