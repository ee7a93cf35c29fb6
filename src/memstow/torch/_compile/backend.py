"""The entry point of `torch.compile(backend="memstow")`."""

import warnings
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch.fx import GraphModule

from memstow._errors import ArgumentError, BudgetWarning, HookError
from memstow._sizes import parse_size
from memstow._text import listed, quoted
from memstow.torch._compile import internals
from memstow.torch._compile.capture.tracing import compile_graph
from memstow.torch._compile.schedule.planner import MIN_BUDGET
from memstow.torch._convs.layouts import spread_channels_last
from memstow.torch._hooks.library import require_torch

# The options objects of the torch.compile calls that have been warned of a graph break. All graphs
# of one call are given the same object, so it identifies the call.
_warned: deque[object] = deque(maxlen=64)


def backend(
    module: GraphModule,
    inputs: list[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one graph from Dynamo. `options` may hold a memory budget."""
    # Dynamo would wrap an error raised here in one of its own, so the returned callable raises it
    # instead. Warnings come from there too.
    try:
        require_torch("memstow's backend")
        budget = _parse_budget(options or {}, mode)
    except (ArgumentError, HookError) as error:
        return _raising(type(error), str(error))
    has_graph_break = budget is not None and internals.has_graph_break(module)
    spread_channels_last(module)
    compiled = compile_graph(module, inputs, budget)
    return _warn_on_first_call(compiled, options) if has_graph_break else compiled


def _parse_budget(options: Mapping[str, Any], mode: str | None) -> int | str | None:
    if mode is not None:
        raise ArgumentError(f"memstow's backend has no modes; got mode={quoted(mode)}")
    if unknown := [name for name in options if name != "budget"]:
        raise ArgumentError(
            f'the only option of memstow\'s backend is "budget"; got {listed(unknown)}'
        )
    budget = options.get("budget")
    if budget is None or (isinstance(budget, str) and budget.strip().lower() == MIN_BUDGET):
        return budget and MIN_BUDGET
    return parse_size(budget, f'a budget other than "{MIN_BUDGET}"')


def _raising(kind: type[Exception], message: str) -> Callable[..., Any]:
    """A callable that takes the compiled graph's place and raises this error."""

    def refuse(*_: object) -> NoReturn:
        raise kind(message)

    return internals.untraced(refuse)


def _warn_on_first_call(compiled: Callable[..., Any], options: object) -> Callable[..., Any]:
    """Wraps a graph so that it warns of graph breaks, once for each torch.compile call."""
    is_first_call = True

    def call(*arguments: Any) -> Any:
        nonlocal is_first_call
        if is_first_call and not any(options is other for other in list(_warned)):
            _warned.append(options)
            warnings.warn(
                "the compiled function has graph breaks, so the budget holds for each graph and "
                "not for their sum. Compile with fullgraph=True to see where it breaks",
                BudgetWarning,
                stacklevel=1,
            )
        is_first_call = False
        return compiled(*arguments)

    return internals.untraced(call)
