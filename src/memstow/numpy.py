"""Puts NumPy's arrays on memstow's allocators (NEP 49)."""

import contextvars as _contextvars
import sys as _sys
import warnings as _warnings
from typing import Any as _Any

from memstow import _core
from memstow._errors import HookError as _HookError
from memstow._errors import HookWarning as _HookWarning
from memstow.runtime import _devices, _manager, _settings

__all__ = ["install"]

_handler: object = None


def install(*, allocator: str = _settings.default("heap"), **settings: _Any) -> None:
    """Allocate NumPy's array data from memstow, in every thread, until the process ends.

    Arrays that exist already stay where they are. The allocator is the one that
    `memstow.allocator` gives, and PyTorch may share it, limit and all.

    Args:
        allocator: "heap", "pooled", "rounded" or "naive".
        settings: As for `memstow.allocator`, such as `limit="4GiB"`. Those left out stay as
            they are. Going past the limit raises `MemoryError`.
    """
    global _handler
    multiarray = _import_multiarray()
    with _devices.lock():
        chosen = _manager.allocator(_settings.parse_kind(allocator), "cpu", **settings)
        _core.route(_core.Source.numpy, chosen._kind)
        if _handler is None:
            _handler = _core.numpy_handler()
            _make_default(multiarray._ARRAY_API)
            _explain_refusals()
        # The handler is set in this context only if need be, since a context that holds any
        # variable slows every ufunc's lookup of `errstate`.
        if multiarray.get_handler_name() != "memstow":
            _core.set_numpy_handler(multiarray._ARRAY_API, _handler)


def _is_installed() -> bool:
    return _handler is not None


def _install_if_absent() -> None:
    if not _is_installed():
        install()


def _import_multiarray() -> _Any:
    try:
        import numpy
    except ImportError as error:
        raise _HookError(f"cannot import NumPy ({error}); run `pip install numpy`") from error
    module = _private_module("_multiarray_umath")
    # An older NumPy's C API table ends before the function that sets a handler.
    if not hasattr(module, "get_handler_name"):
        raise _HookError(f"the hook needs NumPy 1.22 or later, and this is {numpy.__version__}")
    return module


def _private_module(name: str) -> _Any:
    """Finds a loaded module in `numpy._core` or `numpy.core`.

    It imports nothing, since NumPy 1.26 has a `_core` of stubs that it does not use itself.
    """
    found = (_sys.modules.get(f"numpy.{package}.{name}") for package in ("_core", "core"))
    return next(filter(None, found), None)


def _make_default(functions: object) -> None:
    """Makes memstow's handler the default of NumPy's context variable.

    Merely setting the variable would not reach other threads or tasks.
    """
    context = _contextvars.Context()
    previous = context.run(_core.set_numpy_handler, functions, _handler)
    if not any(_core.replace_default(variable, previous, _handler) for variable in context):
        message = "on this Python, each thread must call memstow.numpy.install() itself"
        _warnings.warn(message, _HookWarning, stacklevel=3)


def _explain_refusals() -> None:
    """Patches NumPy's MemoryError to say why memstow refused, which a handler cannot do."""
    error_class = getattr(_private_module("_exceptions"), "_ArrayMemoryError", None)
    if error_class is None:
        return
    initialise, describe = error_class.__init__, error_class.__str__

    def initialise_with_cause(error: _Any, *arguments: object) -> None:
        initialise(error, *arguments)
        error._memstow_cause = _core.take_last_error()

    def describe_with_cause(error: _Any) -> str:
        return "; ".join(filter(None, [describe(error), getattr(error, "_memstow_cause", "")]))

    error_class.__init__, error_class.__str__ = initialise_with_cause, describe_with_cause
