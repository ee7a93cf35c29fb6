"""The entry point of `torch.compile(backend="memstow")`."""

import contextlib
import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch import Tensor
from torch.fx import GraphModule

from memstow._errors import ArgumentError, HookError
from memstow.torch._compile import coverage, dynamo, internals
from memstow.torch._compile.capture.tracing import compile_graph
from memstow.torch._compile.options import parse_options
from memstow.torch._convs.layouts import spread_channels_last
from memstow.torch._hooks.library import require_torch

# Tracing leaves cycles of garbage that hold its inputs, such as the last step's key-value cache.
# Collecting them takes a good part of a second.
_WORTH_COLLECTING_BYTES = 4 * 2**20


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
        parsed = parse_options(options or {}, mode)
    except (ArgumentError, HookError) as error:
        return _raising(type(error), str(error))
    has_graph_break = parsed.budget is not None and dynamo.has_graph_break(module)
    spread_channels_last(module)
    compiled = compile_graph(module, inputs, dynamo.traced_function(), parsed)
    chores: list[Callable[[], object]] = []
    if has_graph_break:
        chores.append(functools.partial(coverage.warn_of_breaks, options))
    if _bytes_of_data(inputs) >= _WORTH_COLLECTING_BYTES:
        chores.append(gc.collect)
    return _before_first_call(chores, compiled) if chores else compiled


def _bytes_of_data(inputs: list[Any]) -> int:
    """The size of the inputs that are not parameters, and so may be gone after this call."""
    return sum(map(internals.nbytes_hint, (each for each in inputs if type(each) is Tensor)))


def _before_first_call(
    chores: list[Callable[[], object]], compiled: Callable[..., Any]
) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        # Another thread may take the last one first.
        with contextlib.suppress(IndexError):
            while chores:
                chores.pop()()
        return compiled(*arguments)

    return internals.untraced(call)


def _raising(kind: type[Exception], message: str) -> Callable[..., Any]:
    """A callable that takes the compiled graph's place and raises this error."""

    def refuse(*_: object) -> NoReturn:
        raise kind(message)

    return internals.untraced(refuse)


def _context_of_calls(options: object) -> Callable[[], contextlib.AbstractContextManager[None]]:
    has_budget = isinstance(options, Mapping) and options.get("budget") is not None
    return coverage.BudgetedCalls() if has_budget else contextlib.nullcontext


# PyTorch imports this file when a program first names the backend, which is before it wraps the
# function. Dynamo never calls a backend for a function that has no graph.
dynamo.surround_calls(backend, _context_of_calls)
