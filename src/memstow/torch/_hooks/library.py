"""Loads PyTorch, and the library of hooks that is compiled for it."""

import functools
from typing import Any

from memstow._errors import HookError

_OLDEST_TORCH = "2.9"


def import_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise HookError(f"cannot import PyTorch ({error}); run `pip install torch`") from error


def require_torch(feature: str) -> None:
    """Raises `HookError` if PyTorch is too old for `fit` and the compile backend."""
    import torch

    if torch.__version__ < _OLDEST_TORCH:
        raise HookError(
            f"{feature} needs torch {_OLDEST_TORCH} or later, and this is {torch.__version__}. "
            "Upgrade torch, or use memstow's heap alone, which works with older ones"
        )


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
