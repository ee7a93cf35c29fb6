"""Compiles a model's repeated blocks for `fit(compile=True)`, so that each kind is traced once."""

import functools
import inspect
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from memstow.torch._layers import find_layers, is_compiled, is_simple


class _CompiledCall:
    """Takes the place of a block's call, as the function from `Module.compile` does."""

    def __init__(self, block: nn.Module) -> None:
        kind: type = type(block)
        self._block, self._compiled = weakref.ref(block), _compiled_call_of(kind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block: Any = self._block()
        # A cache is indexed by the layer's number, so each layer would be traced by itself.
        if _has_cache((*args, *kwargs.values())):
            return block._call_impl(*args, **kwargs)
        return self._compiled(block, *args, **kwargs)


def compile_blocks(model: nn.Module) -> None:
    blocks = [each for each in find_layers(model) if not is_simple(each)]
    counts = Counter(map(type, blocks))
    for block in blocks:
        if counts[type(block)] > 1 and not is_compiled(block):
            block._compiled_call_impl = _CompiledCall(block)


def restore_blocks(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module._compiled_call_impl, _CompiledCall):
            del module._compiled_call_impl


def without_unasked_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Turns off the cache that transformers fills even in training, as its checkpointing does."""
    fills_cache = getattr(getattr(model, "config", None), "use_cache", False)
    if not (fills_cache and model.training and torch.is_grad_enabled()):
        return kwargs
    # PEFT's wrappers pass their keywords on to the model inside.
    inner: Any = getattr(model, "get_base_model", lambda: model)()
    can_be_named = "use_cache" in list(inspect.signature(inner.forward).parameters)[len(args) :]
    is_asked = kwargs.get("use_cache") is not None or _has_cache((*args, *kwargs.values()))
    return {**kwargs, "use_cache": False} if can_be_named and not is_asked else kwargs


def _has_cache(arguments: Iterable[object]) -> bool:
    cache_type = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    return any(isinstance(each, cache_type) for each in arguments)


@functools.cache
def _compiled_call_of(kind: type) -> Callable[..., Any]:
    # Dynamo counts recompilations for each code object, so each class gets its own.
    code = _call.__code__.replace(co_name="forward", co_qualname=f"{kind.__name__}.forward")
    return torch.compile(types.FunctionType(code, globals()), backend="memstow", dynamic=True)


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)
