"""Lets `load_state_dict` put an optimizer's state straight into its homes."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from memstow.torch._fit.offload.offloader import Offloader
from memstow.torch._fit.optimizer_state import in_place_of, is_movable, parameters_of
from memstow.torch._tensors import is_plain, local_part


class _NotYetCast:
    """Hides a tensor from `load_state_dict`, which would copy all the state to the device."""

    def __init__(self, value: Tensor) -> None:
        self.value = value


def before_load(offloader: Offloader, optimizer: Optimizer, saved: dict[str, Any]) -> Any:
    if offloader.store_for(optimizer) is None:
        return None
    device = offloader.device.device
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    parameters = dict(zip(numbers, (each for _, each in parameters_of(optimizer)), strict=False))

    def hide(parameter: Tensor | None, value: Any) -> Any:
        if parameter is None or not is_movable(value) or parameter.device != device:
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


def after_load(offloader: Offloader, optimizer: Optimizer) -> None:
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
    if hidden and (store := offloader.store):
        store.reserve([local_part(value).numel() * dtype.itemsize for _, _, value, dtype in hidden])
        for state, key, value, dtype in hidden:
            state[key] = in_place_of(value, store.home_with(local_part(value), dtype))
    _copy_mapped(offloader, optimizer)
    offloader.recount(optimizer)


def _copy_mapped(offloader: Offloader, optimizer: Optimizer) -> None:
    """State from `torch.load(mmap=True)` would be destroyed by the next save to that file."""
    store = offloader.store_for(optimizer)
    for state in optimizer.state.values():
        for key, value in state.items() if isinstance(state, dict) else ():
            is_mapped = is_plain(value) and not value.untyped_storage().resizable()
            if is_mapped and not (store and store.holds(value)):
                can_move = store is not None and is_movable(value)
                state[key] = (
                    store.home_with(value, value.dtype) if store and can_move else value.clone()
                )
