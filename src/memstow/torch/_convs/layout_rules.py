"""Which of PyTorch's functions give the same result for a channels-last tensor.

A function that is not listed is assumed to notice the layout. For example, `view` fails, dropout
draws another mask, `reshape` turns from a view into a copy, and group norm loses precision or
crashes.
"""

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from memstow._text import words


class Effect(enum.Enum):
    """What a function does with its operand's layout."""

    NOTICES = enum.auto()
    """It may behave differently for each layout."""
    PASSES_ON = enum.auto()
    """It gives the same values, in a new tensor with its operand's layout."""
    VIEWS = enum.auto()
    """It gives a view of its operand."""
    FORGETS = enum.auto()
    """Its result is the same whatever the layout."""


_PASSING = words("""
    adaptive_avg_pool2d adaptive_max_pool2d amax amin avg_pool2d batch_norm bfloat16 cat clone
    concat conv2d conv_transpose2d double dropout2d empty_like float full_like gelu half hardswish
    iadd imul interpolate isub itruediv l1_loss leaky_relu max_pool2d max_pool2d_with_indices mean
    mse_loss ones_like pad prelu radd relu6 rmul rsub std sum to truediv type_as var zeros_like
""")
_VIEWING = words("chunk detach getitem movedim permute split squeeze transpose unbind unsqueeze")
_FORGETTING = words("""
    addmm baddbmm bmm device dim dtype format grad_fn is_cuda is_floating_point is_meta is_nested
    layer_norm layout len linear matmul mm ndim numel repr requires_grad shape size
""")
_ATTRIBUTE_EFFECTS = dict.fromkeys(("T", "mT", "data"), Effect.VIEWS)
_POOLS = words("adaptive_avg_pool2d adaptive_max_pool2d amax amin mean sum")


def name_of(function: object) -> str:
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    return name.partition(".")[0].strip("_")


def effect_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Effect:
    name = args[1] if function is getattr else name_of(function)
    module = getattr(function, "__module__", None) or "torch"
    is_foreign = module.startswith("torch._ops") and not module.startswith("torch._ops.aten")
    if is_foreign or "memory_format" in kwargs or "out" in kwargs:
        return Effect.NOTICES
    if name == "dropout":
        rate, is_training = (*args[1:], None, None)[:2]
        is_idle = kwargs.get("p", rate) == 0 or kwargs.get("training", is_training) is False
        return Effect.PASSES_ON if is_idle else Effect.NOTICES
    if name in _PASSING or _is_pointwise(name):
        return Effect.PASSES_ON
    if name in _VIEWING:
        return Effect.VIEWS
    return Effect.FORGETS if name in _FORGETTING else _ATTRIBUTE_EFFECTS.get(name, Effect.NOTICES)


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def has_layout(function: object, result: object) -> bool:
    """Whether a function's result can differ between the layouts, at any input size."""
    if not isinstance(result, Tensor) or result.dim() < 2:
        return False
    is_flat = all(type(size) is int and size == 1 for size in result.shape[2:])
    return not (is_flat and name_of(function) in _POOLS)
