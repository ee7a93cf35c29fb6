"""Knows which optimizers treat each parameter alone, and measures the memory that they take."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memstow._text import words
from memstow.torch._device import TorchDevice

_PER_PARAMETER = words(
    "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD "
    "SparseAdam"
)
_PROBE_SIDE, _PROBE_MARK = 48, "is_probe"

Group = dict[str, Any]


class StepCost(NamedTuple):
    """The bytes that an optimizer takes for each byte of a parameter."""

    state: float
    scratch: float


def base_class_of(optimizer: Optimizer) -> type[Optimizer] | None:
    """The class of `torch.optim` whose step this optimizer runs, if that treats parameters alone.

    A subclass counts only if it adds nothing but a constructor.
    """
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return None
    subclass: type = type(optimizer)
    return _base_class(subclass)


@functools.cache
def _base_class(subclass: type) -> type[Optimizer] | None:
    for kind in subclass.__mro__:
        if kind.__name__ in _PER_PARAMETER and getattr(torch.optim, kind.__name__, None) is kind:
            return kind  # type: ignore[no-any-return]
        methods = {name for name, value in vars(kind).items() if callable(value)} - {"__init__"}
        # PyTorch gives each class its own `step`, which wraps the inherited one in hooks.
        if plain_step(kind).__module__.startswith("torch.optim"):
            methods.discard("step")
        if methods:
            return None
    return None


def plain_step(kind: type[Optimizer]) -> Callable[..., Any]:
    """A class's step without the hooks around it."""
    step: Any = getattr(kind, "step", Optimizer.step)
    while getattr(step, "hooked", False) and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return step  # type: ignore[no-any-return]


def narrowed(optimizer: Optimizer, groups: list[Group]) -> Optimizer:
    """An optimizer that shares this one's state and settings, but has only these groups."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups)
    return twin


def is_probe(optimizer: Optimizer) -> bool:
    """Whether `measure_step` made this optimizer."""
    return any(_PROBE_MARK in vars(each) for each in optimizer.param_groups[0]["params"][:1])


def measure_step(
    kind: type[Optimizer], group: Group, like: Tensor, device: TorchDevice
) -> StepCost:
    """Steps an optimizer with a group's settings on one small parameter of the type of `like`."""
    # The constructor refuses some settings that a group may have, so most are put in afterwards.
    accepted = inspect.signature(kind).parameters.keys() & {"capturable", "fused"}
    with torch.inference_mode(False):
        ones = torch.ones(_PROBE_SIDE, _PROBE_SIDE, dtype=like.dtype, device=device.device)
        parameter = nn.Parameter(ones)
        parameter.__dict__[_PROBE_MARK] = True
        parameter.grad = ones.to_sparse(1) if kind is torch.optim.SparseAdam else ones.clone()
        probe = kind([parameter], **{name: group[name] for name in accepted & group.keys()})
        probe.param_groups[0].update(group, params=[parameter])
        step = plain_step(kind)
        step(probe)
        scratch_bytes = device.measure(lambda: step(probe)).peak_bytes
    tensors = [value for value in probe.state[parameter].values() if torch.is_tensor(value)]
    state_bytes = sum(tensor.nbytes for tensor in tensors if tensor.dim())
    # The rounding drops the scalars, which do not grow with the parameter.
    return StepCost(state_bytes / ones.nbytes, int(4 * scratch_bytes / ones.nbytes) / 4)
