"""Puts PyTorch's CPU tensors on the heap."""

import os

from memstow import _core
from memstow._errors import ArgumentError, HookError
from memstow._locks import ProcessLock
from memstow.runtime._heap import HeapSettings, require_host
from memstow.torch._kernel_cache import cap_kernel_caches, parse_capacities

RUN_LIMIT_VARIABLE = "MEMSTOW_RUN_LIMIT"

_lock = ProcessLock()
_installed = False


def install(
    device: object = "cpu",
    *,
    allocator: str = "heap",
    limit: int | float | str | None = None,
    idle_seconds: float | None = 10,
    huge_pages: bool = True,
    kernel_cache: str | int | None = "auto",
) -> None:
    """Allocate PyTorch's tensors from memstow's heap, from now until the process ends.

    Call it early: tensors that exist already stay where they are. Each call replaces all settings.

    Args:
        device: "cpu".
        allocator: "heap".
        limit: The most bytes to reserve, as a number or as text such as "4GiB". Going past it
            raises `torch.OutOfMemoryError`. "auto" raises that when the container or machine has
            no more to give. None means no limit, or that of `memstow run --limit`.
        idle_seconds: Pages idle for this long go back to the system. None keeps them.
        huge_pages: Ask the kernel for transparent huge pages.
        kernel_cache: How many convolution kernels oneDNN may keep; None leaves its default.
            It has no effect after the first convolution.
    """
    require_host(device)
    if allocator != "heap":
        raise ArgumentError(f'allocator must be "heap"; got {allocator!r}')
    if limit is None:
        limit = os.environ.get(RUN_LIMIT_VARIABLE)
    settings = HeapSettings.parse(limit, idle_seconds, huge_pages)
    capacities = parse_capacities(kernel_cache)
    # Before the lock: under `memstow run`, importing torch calls this function.
    _import_torch()
    with _lock():
        _install_hook()
        settings.apply()
        cap_kernel_caches(capacities)


def is_installed() -> bool:
    return _installed


def install_if_absent() -> None:
    """Leaves the settings of an earlier `install` alone."""
    if not _installed:
        install()


def _import_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise HookError(f"cannot import PyTorch ({error}); run `pip install torch`") from error


def _install_hook() -> None:
    global _installed
    if _installed:
        return
    # Imported late, to keep `import memstow` quick.
    import ctypes

    from memstow.torch._build import build_hook, check_version, find_torch

    torch = find_torch()
    check_version(torch)
    path = build_hook(torch)
    try:
        # PyDLL keeps the GIL, so no other Python thread allocates while the allocator changes.
        entry = ctypes.PyDLL(str(path)).memstow_install
    except OSError as error:
        raise HookError(
            f"cannot load the hook ({error}). Delete that file to rebuild it, or set "
            "MEMSTOW_CACHE_DIR to a folder from which programs may run"
        ) from error
    entry.argtypes = [ctypes.c_void_p]
    entry.restype = ctypes.c_char_p
    if refusal := entry(_core.hook_api_address()):
        raise HookError(f"{refusal.decode()}; remove the other library that replaces it")
    _installed = True
