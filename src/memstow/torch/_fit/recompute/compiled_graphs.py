"""Makes each call of a graph that Inductor has compiled one op, which the recorder can run again.

Inside, such a graph mixes ATen's ops with raw kernels and reuses its buffers. None of the user's
Python runs there.
"""

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memstow.torch._events import Patches
from memstow.torch._hooks.op_rules import GRAPH_OP
from memstow.torch._tensors import is_plain


class _GraphOp:
    def __init__(self) -> None:
        space, name = GRAPH_OP.split("::")
        self._library = torch.library.Library(space, "DEF")  # type: ignore[no-untyped-call]
        self._library.define(f"{name}(int graph, Tensor?[] tensors, int[] sizes) -> Tensor[]")  # type: ignore[no-untyped-call]
        self._library.impl(name, self._run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        self._op = getattr(getattr(torch.ops, space), name).default
        self._numbers: dict[int, int] = {}
        self._graphs: dict[int, Callable[[list[Any]], Any]] = {}
        self._next_number = itertools.count()
        self._latest = threading.local()

    def call(self, run: Callable[..., Any], graph: Any, inputs: list[Any]) -> list[Any]:
        if id(graph) not in self._numbers:
            number = self._numbers[id(graph)] = next(self._next_number)
            self._graphs[number] = functools.partial(run, weakref.proxy(graph))
            weakref.finalize(graph, self._forget, id(graph)).atexit = False
        tensors = [None if type(each) is int else each for each in inputs]
        sizes = [each for each in inputs if type(each) is int]
        # The graph would have emptied the list, so that its inputs can be freed.
        inputs.clear()
        layout: list[Any] = []
        self._latest.layout = layout
        try:
            results = iter(self._op(self._numbers[id(graph)], tensors, sizes))
        finally:
            del self._latest.layout
        return [next(results) if each is Tensor else each for each in layout]

    def _run(self, number: int, tensors: list[Tensor | None], sizes: list[int]) -> list[Tensor]:
        """An op may return only new tensors. All else goes to `call` in the layout."""
        layout = getattr(self._latest, "layout", [])
        layout.clear()
        remaining, new = iter(sizes), []
        known = {each.untyped_storage()._cdata for each in tensors if each is not None}
        for each in self._graphs[number]([next(remaining) if t is None else t for t in tensors]):
            is_new = is_plain(each) and each.untyped_storage()._cdata not in known
            layout.append(Tensor if is_new else each)
            if is_new:
                known.add(each.untyped_storage()._cdata)
                new.append(each)
        return new

    def _forget(self, key: int) -> None:
        del self._graphs[self._numbers.pop(key)]


_graph_op = functools.cache(_GraphOp)


def install(patches: Patches, is_recording: Callable[[], bool], *, has_compiled: bool) -> None:
    """Importing Inductor is slow, so it is left alone unless the program uses the compiler."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(graph: Any, inputs: Any) -> Any:
            if is_recording() and _is_pure(graph, inputs):
                return _graph_op().call(original, graph, inputs)
            return original(graph, inputs)

        return call

    if has_compiled or "torch._inductor.output_code" in sys.modules:
        from torch._inductor.output_code import CompiledFxGraph

        patches.apply(CompiledFxGraph, "__call__", wrap)


def _is_pure(graph: Any, inputs: Any) -> bool:
    """A CUDA graph's results have fixed addresses, which its next run writes over."""
    return (
        not (graph.mutated_input_idxs or graph.cudagraph_info or torch.is_grad_enabled())
        and type(inputs) is list
        and all(type(each) is int or is_plain(each) for each in inputs)
    )
