"""A function whose temporaries are planned. The planning itself is in the core."""

import functools
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from memstow import _core
from memstow._pickles import recipe
from memstow.runtime._history import trace_of
from memstow.runtime._step_stats import StepStats, stats_of

if TYPE_CHECKING:
    from memstow.planning._trace import Trace

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Step(Generic[Parameters, Result]):
    """Wraps a function so that its temporaries get planned places. `memstow.static` makes it."""

    # These are slots because `update_wrapper` copies `__dict__`. Wrapping one step in another would
    # otherwise overwrite the outer one's attributes.
    __slots__ = ("__dict__", "__weakref__", "_function", "_native")

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        self._function = function
        self._native = _core.Step()
        is_function = isinstance(function, types.FunctionType)
        functools.update_wrapper(self, function, updated=("__dict__",) if is_function else ())

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with self._native:
            return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        bind = getattr(type(self._function), "__get__", None)
        is_method = bind and isinstance(bind(self._function, instance, owner), types.MethodType)
        return types.MethodType(self, instance) if is_method and instance is not None else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy or a pickle starts with no plans."""
        # As a decorator, this has taken the name under which pickle would look for the function.
        name = self.__dict__.get("__qualname__", "")
        found: object = sys.modules.get(self.__dict__.get("__module__", ""))
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else recipe("static step", self._function)

    def stats(self) -> StepStats:
        """How well the step's plans are working. Print the result."""
        return stats_of(self._native)

    def trace(self) -> "Trace":
        """The temporaries of the plan that sets the arena's size. Empty until there is one."""
        name = self.__dict__.get("__name__", type(self._function).__name__)
        return trace_of(self._native.temporaries(), name)
