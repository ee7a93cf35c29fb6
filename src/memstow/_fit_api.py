"""The public functions that hold a training step to a budget. They import PyTorch when called."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from memstow._errors import ArgumentError
from memstow._text import quoted
from memstow.torch._fit.settings import parse_settings
from memstow.torch._hooks.library import require_torch
from memstow.torch._static import is_module

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

__all__ = ["fit", "unfit"]

Model = TypeVar("Model", bound="nn.Module")


def fit(
    model: Model,
    optimizer: "Optimizer | Sequence[Optimizer] | None" = None,
    *,
    budget: int | float | str = "auto",
    exact: bool = True,
    offload: str | os.PathLike[str] | None = "auto",
    compile: bool = False,
) -> Model:
    """Hold a model's program to a memory budget, with the same bits. Returns `model`.

    The program stays as it is. As far as the budget needs, the optimizer steps a few parameters at
    a time, cross-entropy is computed by rows, saved tensors are dropped and recomputed, and any
    tensor is offloaded. A budget that cannot be met raises `BudgetError` before the first update.

    Args:
        model: Any `nn.Module`, on the CPU or a CUDA device.
        optimizer: Its optimizer, or a list of them. One that is made later is found by itself.
        budget: The most bytes that all resident tensors on the model's device may take, weights
            included. It is a number, text such as "2GiB", "auto" for what the GPU or the container
            has room for, or "min" for the least that dropping and offloading what is idle reach.
        exact: False permits one saving that changes the rounding of results, where the budget needs
            it: the last projection is sliced together with its loss.
        offload: Where tensors go when they must leave the device. "auto" is pinned memory for a
            GPU, and a temporary file on a disk for the CPU. A folder puts the file there; from a
            GPU, only optimizer state can go to a file. None keeps everything on the device.
        compile: Also run each repeated block through memstow's compile backend, which traces one
            block for all of its kind. Rounding can then differ, as under any `torch.compile`.
    """
    _require_module("fit", model)
    settings = parse_settings(budget, exact, offload, compile)
    require_torch("fit")
    from memstow.torch._fit import api

    api.fit(model, optimizer, settings)
    return model


def unfit(model: Model) -> Model:
    """Undo `fit`, and bring what is offloaded back as far as there is room. Returns `model`."""
    _require_module("unfit", model)
    from memstow.torch._fit import api

    api.unfit(model)
    return model


def _require_module(function: str, model: object) -> None:
    if not is_module(model):
        raise ArgumentError(f"{function} needs a torch.nn.Module; got {quoted(model)}")
