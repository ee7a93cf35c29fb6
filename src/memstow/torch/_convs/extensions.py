"""Finds the C++ extensions whose functions are handed tensors, with no op that could be watched."""

import functools
from pathlib import Path

import torch

from memstow import _core

# Code gets a tensor from Python through one of these: pybind11's conversion, or PyTorch's check.
_SYMBOLS = "type_casterIN2at6TensorE", "THPVariableClass"


def is_any_loaded() -> bool:
    return _is_any_among(_core.libraries_ever_loaded())


@functools.lru_cache(maxsize=1)
def _is_any_among(library_count: int) -> bool:
    own = Path(torch.__file__).resolve().parent
    folders = {own, own.with_name("functorch")}
    paths = (path for symbol in _SYMBOLS for path in _core.libraries_with_symbol(symbol))
    return any(folders.isdisjoint(Path(path).resolve().parents) for path in paths)
