"""Puts CuPy's arrays on memstow's allocators."""

import functools as _functools
from typing import Any as _Any

from memstow import _core, _errors
from memstow.runtime import _manager, _settings

__all__ = ["install"]

# Each live block's claim and stream, by address. The stream is held because freeing needs it, and
# CuPy destroys a stream with its last reference.
_held: dict[int, tuple[_core.Claim, object]] = {}


def install(*, allocator: str = _settings.default("heap"), **settings: _Any) -> None:
    """Allocate CuPy's arrays from memstow, on every GPU and in every thread.

    Arrays that exist already stay where they are. PyTorch may share the allocator, so that what
    one frees the other can use.

    Args:
        allocator: "heap", "pooled", "rounded" or "naive".
        settings: As for `memstow.allocator`, for each GPU. Those left out stay as they are.
    """
    kind = _settings.parse_kind(allocator)
    _settings.resolve(kind, settings)
    try:
        import cupy
    except ImportError as error:
        raise _errors.HookError(f"cannot import CuPy ({error}); see https://cupy.dev") from error
    _core.load_cuda_driver()
    _manager.configure_gpus(kind, settings)
    # This uses CuPy's Python allocator and not its C one, which never checks for null, and in some
    # releases lets no C++ exception through.
    hook = cupy.cuda.PythonFunctionAllocator(
        _functools.partial(_allocate, cupy, _core.Kind[kind]), _functools.partial(_free, _held)
    )
    cupy.cuda.set_allocator(hook.malloc)


def _allocate(cupy: _Any, kind: _core.Kind, nbytes: int, index: int) -> int:
    stream, device_allocator = cupy.cuda.get_current_stream(), _core.cuda_allocator(index)
    try:
        claim = device_allocator.allocate(kind, nbytes, 64, stream.ptr, _core.Source.cupy)
    except _errors.OutOfMemoryError as error:
        reserved = device_allocator.stats(None)["reserved_bytes"]
        refusal = cupy.cuda.memory.OutOfMemoryError(nbytes, reserved, 0)
        refusal.args = (str(error),)
        raise refusal from None
    address = _core.View(claim, 0, (), 1, 8, "")._address()
    _held[address] = claim, stream
    return address


def _free(held: dict[int, tuple[_core.Claim, object]], address: int, _: int) -> None:
    """Frees a block. `held` is passed in, since module globals may be gone while Python exits."""
    claim, _stream = held.pop(address)
    claim.free(False)
