"""Builds and loads the fake driver. Once it is loaded, memstow takes it for libcuda.so.1."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sysconfig
from ctypes import c_bool, c_char_p, c_int, c_long, c_size_t, c_void_p
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "build" / "fake-driver"
_SIGNATURES = {
    "stream": (c_void_p, c_int),
    "set_stream": (None, c_int, c_void_p, c_bool, c_bool),
    "launch": (None, c_int, c_void_p, c_size_t, c_size_t, c_int, c_bool),
    "order": (None, c_int, c_void_p, c_void_p),
    "finish": (None, c_int, c_void_p),
    "pending": (c_size_t, c_int, c_void_p),
    "fail": (c_long, c_long, c_int),
    "calls": (c_long, c_char_p),
    "used": (c_size_t, c_int),
    "events": (c_size_t,),
    "set_capacity": (None, c_int, c_size_t),
    "context": (c_int,),
    "set_context": (None, c_int),
    "take_violations": (c_char_p,),
}


def header_folder():
    """The toolkit's, or that of NVIDIA's package from PyPI."""
    packages = Path(sysconfig.get_path("purelib"), "nvidia")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return next(iter([*toolkit.glob("include/cuda.h"), *packages.glob("*/include/cuda.h")])).parent


def build():
    source, library = Path(__file__).with_name("fake_driver.cpp"), FOLDER / "libcuda.so.1"
    changed = max(path.stat().st_mtime for path in (source, ROOT / "csrc/device/cuda_driver.h"))
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / "lock"):
        if not library.exists() or library.stat().st_mtime < changed:
            flags = "-std=c++20 -O1 -shared -fPIC -Wall -Wextra -Werror -Wl,-soname,libcuda.so.1"
            places = "-I", ROOT / "csrc", "-isystem", header_folder(), source, "-o", library
            subprocess.run(["c++", *flags.split(), *places], check=True)
    return library


class Driver:
    """Has the fake driver's own functions, less their prefix."""

    def __init__(self):
        library = ctypes.CDLL(str(build()))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, f"fake_driver_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)

    def write(self, stream, address, nbytes, mark, gpu=0):
        self.launch(gpu, stream, address, nbytes, mark, True)

    def read(self, stream, address, nbytes, mark, gpu=0):
        self.launch(gpu, stream, address, nbytes, mark, False)

    def costly_calls(self):
        """Those that map, unmap, allocate, free or wait."""
        names = "MemMap MemUnmap MemCreate MemRelease MemAlloc_v2 MemFree_v2 CtxSynchronize"
        return sum(self.calls(f"cu{name}".encode()) for name in names.split())

    def require_no_violation(self):
        violations = self.take_violations().decode()
        assert not violations, violations

    @contextlib.contextmanager
    def capturing(self, stream):
        self.set_stream(0, stream, True, False)
        try:
            yield
        finally:
            self.set_stream(0, stream, False, False)


load = functools.cache(Driver)
