"""Where `fit` enters optimizers: their construction, their step, and `load_state_dict`.

All of it goes through PyTorch's hooks, so schedulers, `GradScaler` and the wrappers of accelerate
and Lightning reach it whichever `step` they hold.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from memstow.torch._device import is_measurable
from memstow.torch._fit import interception
from memstow.torch._fit.fitting import Fitting, device_of_optimizer, live_fittings
from memstow.torch._fit.job import Job
from memstow.torch._fit.offload import in_place_of, is_movable, parameters_of
from memstow.torch._fit.patches import patch
from memstow.torch._fit.step_cost import base_class_of, is_probe, narrowed
from memstow.torch._fit.tensors import local_part

_global_handles: list[Any] = []


def install() -> None:
    patch(Optimizer, "__init__", _wrap_constructor)
    if not _global_handles:
        _global_handles.append(register_optimizer_step_pre_hook(_before_all_hooks))
        _global_handles.append(register_optimizer_step_post_hook(_after_step))


def remove() -> None:
    while _global_handles:
        _global_handles.pop().remove()


def unwrapped(optimizer: Any) -> Any:
    """The real optimizer inside one of accelerate's or Lightning's wrappers."""
    while isinstance(
        inner := vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer"), Optimizer
    ):
        optimizer = inner
    return optimizer


def adopt(fitting: Fitting, optimizer: Optimizer) -> None:
    if (owner := _owner(optimizer)) is not fitting:
        if owner is not None:
            owner.release(optimizer)
        # The hooks find the fitting afresh, so that an optimizer does not keep it alive.
        fitting.optimizers[optimizer] = [
            optimizer.register_step_pre_hook(_before_step),
            optimizer.register_load_state_dict_pre_hook(_before_load),
            optimizer.register_load_state_dict_post_hook(_after_load, prepend=True),
        ]
        fitting.assign_optimizers()


def _owner(optimizer: Optimizer) -> Fitting | None:
    return next((each for each in live_fittings if optimizer in each.optimizers), None)


def _find_owner(optimizer: Optimizer) -> Fitting | None:
    """The fitting of the model that an optimizer trains, which adopts the optimizer."""
    fitting = _owner(optimizer) or next(
        (each for each in live_fittings if each.trains(optimizer)), interception.adopting
    )
    if fitting:
        adopt(fitting, optimizer)
    return fitting


def _job_of(optimizer: Optimizer) -> Job | None:
    fitting, device = _owner(optimizer), device_of_optimizer(optimizer)
    if fitting is None or device is None or not is_measurable(device):
        return None
    return fitting.job_on(device)


def _wrap_constructor(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def construct(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not is_probe(self):
            _find_owner(self)

    return construct


def _before_all_hooks(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Moves `_before_step` behind the user's hooks, since they may still change the gradients."""
    if not torch.compiler.is_compiling() and (fitting := _find_owner(optimizer)):
        optimizer._optimizer_step_pre_hooks.move_to_end(fitting.optimizers[optimizer][0].id)  # type: ignore[attr-defined]


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """Runs the update in parts if it must. The optimizer's own step is then given nothing to do."""
    if torch.compiler.is_compiling() or (job := _job_of(optimizer)) is None:
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if closure is not None and base_class_of(optimizer):
        # Lightning runs the forward and backward passes in the closure.
        with torch.enable_grad():
            loss = closure()
        args, kwargs = args[:1], {**kwargs, "closure": lambda: loss}
    if job.updater.update(optimizer):
        args = narrowed(optimizer, []), *args[1:]
    return args, kwargs


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and (job := _job_of(optimizer)):
        job.updater.finish(optimizer)


class _NotYetCast:
    """Hides a tensor from `load_state_dict`, which would copy all the state to the device."""

    def __init__(self, value: Tensor) -> None:
        self.value = value


def _before_load(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    job = _job_of(optimizer)
    if job is None or not job.offloader.can_move(optimizer):
        return None
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    parameters = dict(zip(numbers, (each for _, each in parameters_of(optimizer)), strict=False))

    def hide(parameter: Tensor | None, value: Any) -> Any:
        if parameter is None or not is_movable(value) or parameter.device != job.device.device:
            return value
        is_copied = (local_part(value).device, value.dtype) != (parameter.device, parameter.dtype)
        return _NotYetCast(value) if is_copied and parameter.is_floating_point() else value

    state = {
        number: {key: hide(parameters.get(number), value) for key, value in entries.items()}
        if isinstance(entries, dict)
        else entries
        for number, entries in saved["state"].items()
    }
    return {**saved, "state": state}


def _after_load(optimizer: Optimizer) -> None:
    if (job := _job_of(optimizer)) is None:
        return
    hidden = [
        (state, key, value.value, parameter.dtype)
        for _, parameter in parameters_of(optimizer)
        for state in [optimizer.state.get(parameter, {})]
        for key, value in state.items()
        if isinstance(value, _NotYetCast)
    ]
    # Until each has its home, the state holds the loaded tensors, so an error loses nothing.
    for state, key, value, _ in hidden:
        state[key] = value
    if hidden and (store := job.offloader.store):
        store.reserve([local_part(value).numel() * dtype.itemsize for _, _, value, dtype in hidden])
        for state, key, value, dtype in hidden:
            state[key] = in_place_of(value, store.home_with(local_part(value), dtype))
    job.updater.note_loaded(optimizer)
