"""The tensors of an optimizer's state, and the memory that its steps take."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from memstow.torch._device import TorchDevice
from memstow.torch._internals import shares_storage
from memstow.torch._optimizers import Group, StepCost, base_class_of, measure_step
from memstow.torch._tensors import is_distributed, is_plain, local_part, span

# Step counts and other small tensors stay where the optimizer put them.
_LEAST_MOVED_BYTES = 1024


class Entry(NamedTuple):
    """One tensor of an optimizer's state, such as a parameter's `exp_avg`."""

    state: dict[str, Any]
    key: str

    @property
    def tensor(self) -> Tensor:
        return local_part(self.state[self.key])

    @property
    def has_views(self) -> bool:
        """If it has, it must stay at its address, or they would go stale."""
        return shares_storage(self.tensor)

    def replace(self, tensor: Tensor) -> None:
        """The object stays the same, so that the program's references to it stay right."""
        self.tensor.data = tensor


def in_place_of(value: Tensor, local: Tensor) -> Tensor:
    """`local`, wrapped as a DTensor if `value` is one."""
    if not is_distributed(value):
        return local
    return type(value)(local, value._spec, requires_grad=False)  # type: ignore[attr-defined,call-overload,no-any-return]


def is_movable(value: object) -> bool:
    tensor = local_part(value) if isinstance(value, Tensor) else None
    return (
        is_plain(tensor)
        and not tensor.requires_grad
        and tensor.nbytes >= _LEAST_MOVED_BYTES
        and span(tensor) == tensor.numel()
    )


def entries_of(optimizer: Optimizer, parameter: Tensor) -> list[Entry]:
    state = optimizer.state.get(parameter, {})
    return [Entry(state, key) for key, value in state.items() if is_movable(value)]


def parameters_of(optimizer: Optimizer) -> Iterator[tuple[Group, Tensor]]:
    return ((group, parameter) for group in optimizer.param_groups for parameter in group["params"])


class StepCosts:
    """Measures each kind of step once."""

    def __init__(self, device: TorchDevice) -> None:
        self._device = device
        self._costs: dict[object, StepCost] = {}

    def _of_parameter(self, optimizer: Optimizer, group: Group, parameter: Tensor) -> StepCost:
        kind = base_class_of(optimizer)
        if kind is None:
            return StepCost(0, 0)
        # Rates change at every step, but only whether a setting is on decides the memory.
        switches = tuple(
            value if value is None else value != 0
            for value in group.values()
            if isinstance(value, int | float | None)
        )
        key = kind, switches, parameter.dtype
        if key not in self._costs:
            self._costs[key] = measure_step(kind, group, parameter, self._device)
        return self._costs[key]

    def of(self, optimizer: Optimizer) -> Iterator[tuple[Group, Tensor, int, int]]:
        """Each trainable parameter on the device, with its bytes of state and of scratch."""
        for group in optimizer.param_groups:
            by_type: dict[torch.dtype, StepCost] = {}
            for parameter in group["params"]:
                if parameter.device != self._device.device or torch.nn.parameter.is_lazy(parameter):
                    continue
                if parameter.requires_grad or parameter.grad is not None:
                    if parameter.dtype not in by_type:
                        by_type[parameter.dtype] = self._of_parameter(optimizer, group, parameter)
                    cost, nbytes = by_type[parameter.dtype], local_part(parameter).nbytes
                    gradient = parameter.grad
                    is_sparse = gradient is not None and gradient.is_sparse
                    touched = (
                        min(nbytes, gradient._values().nbytes)
                        if gradient is not None and is_sparse
                        else nbytes
                    )
                    yield group, parameter, int(cost.state * nbytes), int(cost.scratch * touched)
