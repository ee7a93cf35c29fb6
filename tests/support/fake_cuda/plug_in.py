"""PyTorch's side of the pluggable allocator, for a PyTorch that has no CUDA."""

import ctypes
import functools
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from memstow import _core
from memstow.torch._hooks.build import compiler_flags, find_torch

ROOT = Path(__file__).parents[3]
_SET_THREAD_NAME = 15


class PlugIn:
    def __init__(self):
        with tempfile.TemporaryDirectory() as folder:
            source, path = Path(__file__).with_name("caller.cpp"), f"{folder}/caller.so"
            command = [
                "c++",
                "-I",
                ROOT / "csrc",
                source,
                *compiler_flags(find_torch()),
                "-o",
                path,
            ]
            subprocess.run(command, check=True)
            self._library = library = ctypes.CDLL(path)
        library.memstow_cuda_connect(c_void_p(_core.cuda_hook_api_address()))
        library.call_alloc.restype = library.call_begin_pool.restype = c_char_p
        library.call_alloc.argtypes = ctypes.POINTER(c_void_p), c_size_t, c_int, c_void_p
        self.free, self.record_stream = (
            library.memstow_cuda_free,
            library.memstow_cuda_record_stream,
        )
        self.free.argtypes = c_void_p, c_size_t, c_int, c_void_p
        self.record_stream.argtypes = c_void_p, c_void_p
        self.empty_cache = library.memstow_cuda_reset
        name_it = functools.partial(ctypes.CDLL(None).prctl, _SET_THREAD_NAME, b"pt_autograd_0")
        self.autograd_thread = ThreadPoolExecutor(1, initializer=name_it)

    def alloc(self, nbytes, device=0, stream=None):
        block = c_void_p()
        _raise_if(self._library.call_alloc(block, nbytes, device, stream))
        return block.value

    def begin_pool(self):
        _raise_if(self._library.call_begin_pool())


def _raise_if(thrown):
    if thrown:
        raise (torch.OutOfMemoryError if thrown[:1] == b"1" else RuntimeError)(thrown[1:].decode())


load = functools.cache(PlugIn)
