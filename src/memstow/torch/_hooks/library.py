"""Loads PyTorch, and the library of hooks that is compiled for it."""

import functools
from typing import Any

from memstow._errors import HookError

OLDEST_TORCH_FOR_FIT = (2, 9)


def import_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise HookError(f"cannot import PyTorch ({error}); run `pip install torch`") from error


def require_torch(feature: str) -> None:
    """Raises `HookError` if PyTorch is too old for `fit` and the compile backend."""
    import torch

    oldest = "{}.{}".format(*OLDEST_TORCH_FOR_FIT)
    if torch.__version__ < oldest:
        raise HookError(
            f"{feature} needs torch {oldest} or later, and this is {torch.__version__}. "
            "Upgrade torch, or use memstow's heap alone, which works with older ones"
        )


@functools.cache
def load_library(*, is_recorder: bool = False) -> Any:
    """Builds the hook or the recorder if need be, and loads it. Import PyTorch first."""
    # Imported late, to keep `import memstow` quick.
    import ctypes

    from memstow.torch._hooks.build import HOOK, RECORDER, build_hook, check_version, find_torch

    torch = find_torch()
    check_version(torch)
    library = RECORDER if is_recorder else HOOK
    path = build_hook(torch, library)
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise HookError(
            f"cannot load the {library.title} ({error}). Delete that file to rebuild it, or set "
            "MEMSTOW_CACHE_DIR to a folder from which programs may run"
        ) from error
