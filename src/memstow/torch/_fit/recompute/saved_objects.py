"""Gives a custom `Function` back the very objects that it saved, where that can matter.

Under any saved-tensor hook autograd makes new tensors, which lack the originals' class and Python
attributes. Libraries keep state there, such as a weight's `main_grad`.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, FunctionCtx

from memstow.torch._events import Patches
from memstow.torch._internals import has_saved_tensor_hooks


def install(patches: Patches) -> None:
    patches.apply(FunctionCtx, "save_for_backward", _wrap_save)
    patches.apply(BackwardCFunction, "saved_tensors", _wrap_saved)


def _is_more_than_values(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and (
        type(tensor) is not Tensor
        or bool(vars(tensor))
        or (tensor.is_leaf and tensor.requires_grad)
    )


def _reference_to(tensor: Tensor) -> Callable[[], Tensor | None]:
    """One that needs no gradient yet may be a result, which must not be held by its own node."""
    return (lambda: tensor) if tensor.requires_grad else weakref.ref(tensor)


def _wrap_save(original: Callable[..., None]) -> Callable[..., None]:
    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        original(ctx, *tensors)
        # Under the program's own hooks, it gets new tensors without `fit` too.
        if not torch.compiler.is_compiling() and not has_saved_tensor_hooks():
            ctx._saved_objects = {
                index: _reference_to(each)
                for index, each in enumerate(tensors)
                if _is_more_than_values(each)
            }

    return save_for_backward


def _wrap_saved(original: Any) -> property:
    def saved_tensors(ctx: Any) -> tuple[Any, ...]:
        tensors = list(original.__get__(ctx))
        for index, reference in getattr(ctx, "_saved_objects", {}).items():
            if (saved := reference()) is not None:
                tensors[index] = saved
        return tuple(tensors)

    return property(saved_tensors)
