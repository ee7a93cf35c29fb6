"""Tells an accelerator's pager of the uses of storages that are no ops of this thread."""

import functools
import gc
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage

from memstow._text import words
from memstow.torch._events import Patches
from memstow.torch._hooks.recorder_library import check, library
from memstow.torch._tensors import is_plain

# These only compare addresses, or pass them straight to a kernel.
_KEEP_NO_POINTER = words("""
    accelerate bitsandbytes copy diffusers huggingface_hub lightning memstow peft safetensors torch
    transformers triton
""")

MakeRoom = Callable[[torch.device, int], None]


def install(patches: Patches, make_room: MakeRoom) -> None:
    library().memstow_page_thread()
    patches.apply(threading.Thread, "_bootstrap_inner", _paged)
    patches.apply(torch.storage, "_to", functools.partial(_with_room, make_room))
    exports = (
        (Tensor, "__dlpack__"),
        (torch, "to_dlpack"),
        (torch.utils.dlpack, "to_dlpack"),
        (UntypedStorage, "_share_cuda_"),
    )
    for holder, name in exports:
        patches.apply(holder, name, _holding)
    for holder in (Tensor, UntypedStorage):
        patches.apply(holder, "data_ptr", _holding_for_strangers)
    patches.apply(Tensor, "__cuda_array_interface__", lambda old: property(_holding(old.fget)))
    patches.apply(torch.cuda.CUDAGraph, "capture_begin", _beginning_capture)
    patches.apply(torch.cuda.CUDAGraph, "capture_end", _ending_capture)


def patch_libraries(patches: Patches) -> None:
    """transformers takes a block of the whole model's size, only to warm the allocator."""
    if hasattr(utils := sys.modules.get("transformers.modeling_utils"), "caching_allocator_warmup"):
        patches.apply(utils, "caching_allocator_warmup", lambda _: lambda *_, **__: None)


def has_graphs() -> bool:
    """Whether a CUDA graph exists already, which may hold the address of any storage."""
    return torch.cuda.is_initialized() and any(  # type: ignore[no-untyped-call]
        issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects()
    )


def _paged(original: Callable[..., None]) -> Callable[..., None]:
    def bootstrap(thread: threading.Thread) -> None:
        library().memstow_page_thread()
        original(thread)

    return bootstrap


def _with_room(make_room: MakeRoom, original: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.load` allocates its storages directly."""

    def to(storage: Any, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        if device.type != "cpu" and storage.device != device:
            make_room(device, storage.nbytes())
        return original(storage, device, *args, **kwargs)

    return to


def _holding(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def export(target: Any, *args: Any, **kwargs: Any) -> Any:
        storage = target.untyped_storage() if is_plain(target) else target
        if isinstance(storage, UntypedStorage):
            check(library().memstow_hold_address(storage._cdata))
        return original(target, *args, **kwargs)

    return export


def _holding_for_strangers(original: Callable[..., int]) -> Callable[..., int]:
    """Code that is not known to use a pointer at once may keep it."""
    hold = _holding(original)

    @functools.wraps(original)
    def data_ptr(target: Any) -> int:
        if torch.compiler.is_compiling() or target.device.type == "cpu":
            return original(target)
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        address = (original if package in _KEEP_NO_POINTER else hold)(target)
        # An extension may ask for it too before the next op.
        library().memstow_watch_again()
        return address

    return data_ptr


def _beginning_capture(original: Callable[..., None]) -> Callable[..., None]:
    def begin(*args: Any, **kwargs: Any) -> None:
        check(library().memstow_note_capture(1))
        try:
            original(*args, **kwargs)
        except BaseException:
            library().memstow_note_capture(-1)
            raise

    return begin


def _ending_capture(original: Callable[..., None]) -> Callable[..., None]:
    def end(*args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        finally:
            library().memstow_note_capture(-1)

    return end
