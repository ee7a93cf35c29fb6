"""Finds the variables outside a module that its code reads or writes: globals and closures."""

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from memstow._text import words

_LIBRARIES = sys.stdlib_module_names | words("lightning memstow numpy pytorch_lightning torch tqdm")
_SEEDING_NAMES = words("fork_rng manual_seed seed set_rng_state set_state setstate")
_CODE_TYPES = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)

Variable = tuple[Any, str]
"""An object and the name of one of its attributes. For a global, the object is a dictionary."""


RESEEDING = object()
"""Stands among a function's variables if its code may set a generator's state."""


@functools.cache
def is_library(module_name: str | None) -> bool:
    """Whether a Python module is trusted to keep no state that a forward pass depends on."""
    return (module_name or "").partition(".")[0] in _LIBRARIES


class Variables(dict[tuple[Any, type | None], list[Variable]]):
    """The variables of each function and its class, searched for once in a forward pass."""

    def __missing__(self, key: tuple[Any, type | None]) -> list[Variable]:
        found = self[key] = list(variables_of(*key, set()))
        return found


def variables_of(function: Any, owner: type | None, seen: set[Any]) -> Iterator[Variable]:
    """The globals, closure cells and class attributes that a function's code names.

    It follows calls to functions of the same file, and to methods of `owner`, the class whose
    method this is. `seen` collects the functions that have been searched.
    """
    if not isinstance(function, types.FunctionType) or (function, owner) in seen:
        return
    seen.add((function, owner))
    yield from variables_of(getattr(function, "__wrapped__", None), owner, seen)
    namespace = function.__globals__
    if is_library(namespace.get("__name__")):
        return
    names = _names_in(function.__code__)
    if names & _SEEDING_NAMES:
        yield RESEEDING, ""
    for cell in function.__closure__ or ():
        yield cell, "cell_contents"
    for name in names & namespace.keys():
        value = namespace[name]
        if not isinstance(value, _CODE_TYPES):
            yield namespace, name
        elif isinstance(value, types.FunctionType):
            if value.__globals__ is namespace:
                yield from variables_of(value, None, seen)
        elif isinstance(value, type | types.ModuleType):
            yield from _attributes(value, names, None, seen)
    for base in owner.__mro__ if owner else ():
        yield from _attributes(base, names, owner, seen)


def _attributes(
    holder: type | types.ModuleType, names: frozenset[str], owner: type | None, seen: set[Any]
) -> Iterator[Variable]:
    """The variables of a class or Python module that have one of these names."""
    if is_library(holder.__module__ if isinstance(holder, type) else holder.__name__):
        return
    attributes = vars(holder)
    for name in names:
        if name not in attributes or name.startswith("__"):
            continue
        value = attributes[name]
        if owner and isinstance(value, types.FunctionType):
            yield from variables_of(value, owner, seen)
        elif not isinstance(value, _CODE_TYPES) and not hasattr(type(value), "__get__"):
            yield holder, name


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*map(_names_in, nested))
