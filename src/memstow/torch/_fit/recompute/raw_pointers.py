"""Announces the writes that a storage's write barrier does not see.

Before torch 2.13 there is no barrier. Then this also sees the pointers that Python hands out, as to
Triton, NumPy and ctypes. A C++ extension's own writes are found only by the checksum.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from memstow.torch._events import Patches
from memstow.torch._hooks.recorder_library import check, library
from memstow.torch._tensors import is_plain


def install(patches: Patches) -> None:
    patches.apply(UntypedStorage, "resize_", _announcing)
    if not library().memstow_has_write_barrier():
        for name in ("data_ptr", "numpy", "__dlpack__"):
            patches.apply(Tensor, name, _announcing, tag="announce")


def _announcing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def announce(target: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            storage = target.untyped_storage() if is_plain(target) else target
            if isinstance(storage, UntypedStorage):
                check(library().memstow_before_raw_write(storage._cdata))
        return original(target, *args, **kwargs)

    return announce
