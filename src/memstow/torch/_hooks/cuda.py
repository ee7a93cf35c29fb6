"""Puts PyTorch's CUDA tensors on memstow's allocators, through its pluggable allocator."""

from collections.abc import Mapping
from typing import Any

from memstow import _core
from memstow._errors import DeviceError, HookError
from memstow._locks import ProcessLock
from memstow.runtime._devices import find_device
from memstow.runtime._manager import configure_gpus, unconfigured
from memstow.runtime._settings import resolve
from memstow.torch._hooks.library import import_torch, load_library

_SETTERS = {
    "set_record_stream_fn": "memstow_cuda_record_stream",
    "set_reset_fn": "memstow_cuda_reset",
    "set_begin_allocate_to_pool": "memstow_cuda_begin_pool",
}

_lock = ProcessLock()
_kind: str | None = None


def is_installed() -> bool:
    return _kind is not None


def install(device: str, kind: str, settings: Mapping[str, object]) -> None:
    """Routes PyTorch's CUDA allocations to the allocator of this kind.

    For the device "cuda" it does not start the driver, so that the program can still fork.
    """
    global _kind
    resolve(kind, settings)
    _core.load_cuda_driver()
    import_torch()
    import torch

    if torch.version.cuda is None:
        raise DeviceError(f"torch {torch.__version__} was built without CUDA")
    if torch.cuda.device_count() == 0:
        raise DeviceError("PyTorch sees no GPU")
    one = None if device == "cuda" else unconfigured(kind, find_device(device))
    with _lock():
        if _kind is None:
            _plug_in(torch)
        configure_gpus(kind, {} if one else settings)
        if one:
            one._configure(settings)
        _core.route_torch_cuda(_core.Kind[kind])
        _kind = kind


def connected_library() -> Any:
    """Loads the hook library, and gives its CUDA entry points the core's functions."""
    import ctypes

    library = load_library()
    library.memstow_cuda_connect.restype = None
    library.memstow_cuda_connect(ctypes.c_void_p(_core.cuda_hook_api_address()))
    return library


def _plug_in(torch: Any) -> None:
    import ctypes

    from memstow.torch._hooks.cuda_patches import patch_caching_allocator_api

    too_late = HookError(
        'PyTorch has already used CUDA; call memstow.install("cuda") before that, or start the '
        "program with `memstow run --device cuda`"
    )
    if torch.cuda.is_initialized():
        raise too_late
    library = connected_library()
    plug_in = torch.cuda.memory.CUDAPluggableAllocator(
        library._name, "memstow_cuda_alloc", "memstow_cuda_free"
    )
    for setter, name in _SETTERS.items():
        address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
        getattr(plug_in.allocator(), setter)(address)
    try:
        torch.cuda.memory.change_current_allocator(plug_in)
    except RuntimeError as error:
        raise too_late from error
    patch_caching_allocator_api(torch, lambda: _kind or "heap")
