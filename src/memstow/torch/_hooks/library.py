"""Loads PyTorch, and the library of hooks that is compiled for it."""

import functools
from typing import Any

from memstow._errors import HookError


def import_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise HookError(f"cannot import PyTorch ({error}); run `pip install torch`") from error


@functools.cache
def load_library() -> Any:
    """Builds the hook if need be, and loads it as a `ctypes.PyDLL`. Import PyTorch first."""
    # Imported late, to keep `import memstow` quick.
    import ctypes

    from memstow.torch._hooks.build import build_hook, check_version, find_torch

    torch = find_torch()
    check_version(torch)
    path = build_hook(torch)
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise HookError(
            f"cannot load the hook ({error}). Delete that file to rebuild it, or set "
            "MEMSTOW_CACHE_DIR to a folder from which programs may run"
        ) from error
