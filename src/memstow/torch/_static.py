"""`memstow.static` for modules."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memstow._errors import ArgumentError
from memstow._pickles import answer_to_old_names
from memstow.runtime._step import Parameters, Result, Step
from memstow.runtime._step_stats import StepStats

if TYPE_CHECKING:
    from memstow.planning._trace import Trace


def is_module(function: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(function, torch.nn.Module)


def static_module(function: Callable[Parameters, Result]) -> Step[Parameters, Result]:
    """A module that shares all its state with this one, and runs its calls in a static step."""
    if not isinstance(function, _StaticModule):
        for name in ("stats", "trace"):
            if hasattr(function, name):
                raise ArgumentError(
                    f"the module has its own {name!r}, which a static one would hide; "
                    "use static(model.__call__)"
                )
    base: type = type(function)
    module: Any = object.__new__(_static_class(base))
    object.__setattr__(module, "__dict__", function.__dict__)
    object.__setattr__(module, "_static_step", Step(function))
    return module  # type: ignore[no-any-return]


class _StaticModule:
    """A mixin that runs a module's calls inside a static step."""

    __slots__ = ()
    _static_step: Any

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Makes a plain module when a static one builds another, as Sequential does for a slice."""
        plain = next(base for base in cls.__mro__ if not issubclass(base, _StaticModule))
        return plain(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        step = _step_of(self)
        # A lazy module changes its class when called, which only the original can do.
        if type(self).__bases__[0] is _StaticModule:
            return step(*args, **kwargs)
        # This module's class has been changed, as by a parametrization, and the original's has not.
        # So the call must go through this module.
        with step._native:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def __copy__(self) -> Any:
        return static_module(copy.copy(self._static_step._function))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return static_module(copy.deepcopy(self._static_step._function, memo))

    def __reduce_ex__(self, _: object) -> Any:
        return self._static_step.__reduce__()

    def stats(self) -> StepStats:
        stats: StepStats = self._static_step.stats()
        return stats

    def trace(self) -> "Trace":
        trace: Trace = self._static_step.trace()
        return trace


def _step_of(module: _StaticModule) -> Any:
    import torch

    if torch.compiler.is_compiling():
        # Older Dynamo fails on a module's slot. The step itself breaks the graph anyway.
        return torch.compiler.disable(lambda: module._static_step)()  # type: ignore[no-untyped-call]
    return module._static_step


@functools.lru_cache(maxsize=256)
def _static_class(base: type) -> type:
    """The subclass of a module's class that adds `_StaticModule`."""
    if issubclass(base, _StaticModule):
        return base
    # The step is in a slot, because the instance's dictionary is the original module's.
    namespace = {"__slots__": ("_static_step",), "__module__": base.__module__}
    return type(base.__name__, (_StaticModule, base), namespace)


answer_to_old_names(__name__)
