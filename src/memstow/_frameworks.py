"""The features that cover whichever frameworks a program uses."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from memstow._errors import ArgumentError
from memstow._text import quoted
from memstow.numpy import _install_if_absent as install_numpy
from memstow.runtime._devices import find_device
from memstow.runtime._leaks import watching_for_leaks
from memstow.runtime._step import Parameters, Result, Step
from memstow.torch import _static
from memstow.torch._hooks.install import install_if_absent as install_torch


def static(function: Callable[Parameters, Result]) -> Step[Parameters, Result]:
    """Record a step's temporaries, and from its next call give each a planned place in one arena.

    It works as a decorator too, and installs the heap for PyTorch and NumPy if that has not been
    done. Results never change: a call that differs from the recording takes its memory from the
    heap.

    The result has `stats()` and `trace()`. For an `nn.Module` it is a module of a subclass,
    which shares all its state with the one given.
    """
    if not callable(function):
        raise ArgumentError(f"static needs a function or a module; got {quoted(function)}")
    hook_frameworks()
    return _static.static_module(function) if _static.is_module(function) else Step(function)


@contextlib.contextmanager
def no_leaks(device: object = "cpu") -> Iterator[None]:
    """Raise `LeakError` if a block that is made inside the `with` statement outlives it.

    It sees PyTorch's tensors, NumPy's arrays and direct blocks, of any size and on any thread, and
    installs the hooks if that has not been done. An exception passes through unchecked.
    """
    found = find_device(device)
    if found.name == "cpu":
        hook_frameworks()
    with watching_for_leaks(found):
        yield


def hook_frameworks() -> None:
    """Puts PyTorch and NumPy on the heap. One that is not imported yet is hooked when it is."""
    from _memstow_startup import after_import

    for name, install in (("torch", install_torch), ("numpy", install_numpy)):
        if sys.modules.get(name) is not None:
            install()
        else:
            after_import(name, install)
