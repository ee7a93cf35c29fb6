"""The functions of csrc/hooks/recorder/api.cpp, as ctypes calls them."""

import ctypes
import functools
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_void_p
from typing import Any

from memstow import _core
from memstow._errors import HookError
from memstow.torch._hooks.library import load_library
from memstow.torch._hooks.op_rules import op_rules

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "add_rule": (None, c_char_p, c_uint32),
    "install_recorder": (c_char_p, c_void_p),
    "adopt": (None, c_void_p, c_void_p),
    "stand_by": (None, c_void_p),
    "set_on_new_device": (None, c_void_p),
    "page_thread": (None,),
    "note_capture": (c_char_p, ctypes.c_int),
    "hold_address": (c_char_p, c_void_p),
    "make_room": (c_char_p, c_void_p, c_size_t),
    "bring_back": (c_char_p, c_void_p),
    "offloaded_bytes": (c_size_t, c_void_p, c_void_p),
    "pinned_bytes": (c_size_t, c_void_p),
    "has_write_barrier": (c_bool,),
    "open_job": (c_void_p, c_char_p, c_void_p, c_void_p, c_void_p),
    "panel": (c_void_p, c_void_p),
    "set_offload": (None, c_void_p, ctypes.py_object),
    "close_job": (None, c_void_p),
    "enter": (None, c_void_p, c_bool),
    "trim": (None, c_void_p, c_bool),
    "cut": (None, c_void_p),
    "finish_checks": (c_char_p, c_void_p),
    "droppable_bytes": (c_size_t, c_void_p),
    "note_weight": (None, c_void_p, c_void_p, c_bool),
    "watch_again": (None,),
    "mark_deferred": (None, c_void_p),
    "make_ordinary": (c_char_p, c_void_p, c_void_p),
    "before_raw_write": (c_char_p, c_void_p),
    "take_snapshot": (c_bool, c_void_p, c_void_p),
    "take_notes": (c_size_t, c_void_p, c_void_p, c_size_t),
    "start_log": (c_void_p, c_void_p, c_void_p, c_void_p),
    "resume_log": (None,),
    "mark_log": (None, ctypes.c_int),
    "stop_log": (None,),
    "read_log": (c_void_p, c_void_p, c_void_p),
}


@functools.cache
def library() -> Any:
    loaded = load_library(is_recorder=True)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"memstow_{name}")
        function.restype, function.argtypes = result, arguments
    for name, rule in op_rules():
        loaded.memstow_add_rule(name.encode(), rule)
    if refusal := loaded.memstow_install_recorder(_core.pager_api_address()):
        raise HookError(f"fit cannot record PyTorch's ops: {refusal.decode()}")
    return loaded


def check(error: bytes | None) -> None:
    """Raises the error that one of the library's functions has returned."""
    if error:
        raise RuntimeError(error.decode())
