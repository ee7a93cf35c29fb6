"""Describes a model's arguments by their sizes, so that calls can be compared."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from memstow.planning._growth import Shapes

_MOST_DEPTH, _MOST_ITEMS = 3, 256


def shapes_of(module: nn.Module, args: Any, kwargs: Any, device: torch.device) -> Shapes:
    """The sizes and flags that decide how much memory a call of a module takes.

    A call with no gradients has fewer flags, so that a training call's profile can serve for it.
    """
    named = [*((str(index), value) for index, value in enumerate(args)), *kwargs.items()]
    shapes = [entry for name, value in named for entry in _sizes(name, value, _MOST_DEPTH)]
    if torch.is_grad_enabled():
        autocast = torch.is_autocast_enabled(device.type)
        shapes.append((f"gradients, training={module.training}, autocast={autocast}", ()))
    return tuple(shapes)


def _sizes(name: str, value: Any, depth: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(value, Tensor):
        shape = (value.numel(),) if value.is_nested else tuple(value.shape)
        yield f"{name} {value.dtype}", shape
    elif value is True:
        yield name, ()
    elif type(value) is int:
        # An integer may be a count of steps or layers.
        yield name, (min(abs(value), 2**62),)
    elif depth and isinstance(value, tuple | list):
        yield name, (len(value),)
        for index, item in enumerate(value[:_MOST_ITEMS]):
            if not isinstance(item, int):
                yield from _sizes(f"{name}.{index}", item, depth - 1)
    elif depth and not callable(value):
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, item in islice(items.items(), _MOST_ITEMS):
            yield from _sizes(f"{name}.{key}", item, depth - 1)
