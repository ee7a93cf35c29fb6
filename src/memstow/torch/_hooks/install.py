"""Puts PyTorch's tensors on memstow's allocators."""

from typing import Any

from memstow import _core
from memstow._errors import DeviceError, HookError
from memstow._locks import ProcessLock
from memstow.runtime._devices import find_device
from memstow.runtime._manager import Allocator, unconfigured
from memstow.runtime._settings import default, parse_kind
from memstow.torch._hooks import cuda
from memstow.torch._hooks.kernel_cache import cap_kernel_caches, parse_capacities
from memstow.torch._hooks.library import import_torch, load_library

_lock = ProcessLock()
_installed: Allocator | None = None


def install(
    device: object = "cpu",
    *,
    allocator: str = default("heap"),
    limit: int | float | str | None = None,
    idle_seconds: float | None = default(10),
    huge_pages: bool = default(True),
    kernel_cache: str | int | None = "auto",
    **pool_settings: Any,
) -> None:
    """Allocate PyTorch's tensors from memstow, from now until the process ends.

    Call it early: tensors that exist already stay where they are. Each call replaces the settings
    below. One that is left out comes from its MEMSTOW_* variable, if that is set.

    Args:
        device: "cpu" or "cuda". The latter takes over every GPU, and must come before CUDA is
            first used. With "cuda:1", the settings are for that one alone.
        allocator: "heap", "pooled", "rounded" or "naive".
        limit: The most bytes to reserve, as a number or as text such as "4GiB". Going past it
            raises `torch.OutOfMemoryError`. "auto" raises that when the container or machine has
            no more to give. None means no limit, or that of `memstow run --limit`.
        idle_seconds: Pages idle for this long go back to the system. None keeps them, as
            is the default on a GPU.
        huge_pages: Ask the kernel for transparent huge pages.
        kernel_cache: How many convolution kernels oneDNN may keep; None leaves its default.
            It has no effect after the first convolution.
        pool_settings: As for `memstow.allocator`, such as `max_cached="1GiB"`.
    """
    kind = parse_kind(allocator)
    settings = {
        "limit": default(None) if limit is None else limit,
        "idle_seconds": idle_seconds,
        "huge_pages": huge_pages,
        **pool_settings,
    }
    if str(device).partition(":")[0] == "cuda":
        cuda.install(str(device), kind, settings)
        return
    if (found := find_device(device)).is_simulated:
        raise DeviceError("a simulated device stores no data, so PyTorch cannot use it")
    chosen = unconfigured(kind, found)
    chosen._resolve(settings)
    _install(chosen, settings, kernel_cache)


def is_installed() -> bool:
    return _installed is not None


def install_if_absent() -> None:
    """Installs the CPU hook unless it is installed already. Changes no earlier setting."""
    if _installed is None:
        _install(unconfigured(parse_kind(default("heap")), find_device("cpu")), {}, "auto")


def refuse_when_memory_runs_out() -> None:
    """Turns on `limit="auto"`, unless the user has set a limit."""
    if _installed is not None and _installed._settings and _installed._settings["limit"] is None:
        _installed._configure({"limit": "auto"})


def _install(chosen: Allocator, settings: dict[str, Any], kernel_cache: str | int | None) -> None:
    global _installed
    capacities = parse_capacities(kernel_cache)
    # This comes before the lock, since under `memstow run` importing torch calls this function.
    import_torch()
    with _lock():
        chosen._configure(settings)
        if _installed is None:
            _install_hook()
        _core.route(_core.Source.torch, chosen._kind)
        if _installed is not None and _installed is not chosen:
            _installed.release()
        _installed = chosen
        cap_kernel_caches(capacities)


def _install_hook() -> None:
    import ctypes

    # PyDLL keeps the GIL, so no other Python thread allocates while the allocator changes.
    entry = load_library().memstow_install
    entry.argtypes = [ctypes.c_void_p]
    entry.restype = ctypes.c_char_p
    if refusal := entry(_core.hook_api_address()):
        raise HookError(f"{refusal.decode()}; remove the other library that replaces it")
