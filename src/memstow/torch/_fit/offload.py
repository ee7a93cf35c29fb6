"""Moves optimizer state between the device and a store, and counts what is where."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from memstow.torch._device import TorchDevice
from memstow.torch._device.file_store import FileStore
from memstow.torch._device.stores import Store
from memstow.torch._fit.meter import Meter
from memstow.torch._fit.step_cost import Group, StepCost, base_class_of, measure_step
from memstow.torch._fit.tensors import is_distributed, is_plain, local_part, span

# Step counts and other small tensors stay where the optimizer put them.
_LEAST_MOVED_BYTES = 1024


class Entry(NamedTuple):
    """One tensor of an optimizer's state, such as a parameter's `exp_avg`."""

    state: dict[str, Any]
    key: str

    @property
    def tensor(self) -> Tensor:
        return local_part(self.state[self.key])

    def replace(self, tensor: Tensor) -> None:
        self.state[self.key] = in_place_of(self.state[self.key], tensor)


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


class Offloader:
    """The state of the optimizers that train on one device."""

    def __init__(self, device: TorchDevice, meter: Meter, setting: Path | str | None) -> None:
        self.device, self._meter = device, meter
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._open_store: Callable[[], Store | None] | None = None
        if setting is not None:
            self._open_store = (
                partial(FileStore, [setting]) if isinstance(setting, Path) else device.open_store
            )
        self._store: Store | None = None
        self._costs: dict[object, StepCost] = {}
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._movable_bytes = 0
        self.resident_bytes = self.offloaded_bytes = 0
        self.needs_recount = False
        self.promised_bytes = 0
        """The state that first updates will make, and that will have to stay on the device."""
        self.seconds_per_byte = 0.0
        """What keeping a byte off the device adds to each backward pass. It is 0 until measured."""

    @property
    def store(self) -> Store | None:
        """None if state must stay on the device."""
        earlier = self._store
        if self._open_store and (earlier is None or earlier.is_inherited):
            store = self._store = self._open_store()
            self._open_store = self._open_store if store else None
            # A forked child takes copies, since writing to its parent's homes would change both.
            for entry in self._entries() if earlier and store else ():
                if earlier and store and earlier.holds(entry.tensor):
                    entry.replace(store.home_with(entry.tensor, entry.tensor.dtype))
        return self._store

    def _entries(self) -> Iterator[Entry]:
        for optimizer in self.optimizers:
            for _, parameter in parameters_of(optimizer):
                yield from entries_of(optimizer, parameter)

    def movable_bytes(self) -> int:
        """The state on the device that could leave it."""
        return self._movable_bytes

    def is_away(self, entry: Entry) -> bool:
        tensor = entry.tensor
        return tensor.device != self.device.device or bool(
            self._store and self._store.holds(tensor)
        )

    def can_move(self, optimizer: Optimizer) -> bool:
        """An unknown optimizer may keep references of its own to its state."""
        return base_class_of(optimizer) is not None and self.store is not None

    def cost(self, optimizer: Optimizer, group: Group, parameter: Tensor) -> StepCost:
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
            self._costs[key] = measure_step(kind, group, parameter, self.device)
        return self._costs[key]

    def costs(self, optimizer: Optimizer) -> Iterator[tuple[Group, Tensor, int, int]]:
        """Each trainable parameter on the device, with its bytes of state and of scratch."""
        for group in optimizer.param_groups:
            by_type: dict[torch.dtype, StepCost] = {}
            for parameter in group["params"]:
                if parameter.device != self.device.device or torch.nn.parameter.is_lazy(parameter):
                    continue
                if parameter.requires_grad or parameter.grad is not None:
                    if parameter.dtype not in by_type:
                        by_type[parameter.dtype] = self.cost(optimizer, group, parameter)
                    cost, nbytes = by_type[parameter.dtype], local_part(parameter).nbytes
                    gradient = parameter.grad
                    is_sparse = gradient is not None and gradient.is_sparse
                    touched = (
                        min(nbytes, gradient._values().nbytes)
                        if gradient is not None and is_sparse
                        else nbytes
                    )
                    yield group, parameter, int(cost.state * nbytes), int(cost.scratch * touched)

    def update_bytes(self, *, only_with_gradients: bool) -> int:
        """The least memory that an update needs for the parameter that it is working on."""
        needs = [0]
        for optimizer in self.optimizers:
            can_move = self.can_move(optimizer)
            for _, parameter, state_bytes, scratch_bytes in self.costs(optimizer):
                if parameter.grad is not None or not only_with_gradients:
                    needs.append(scratch_bytes + (state_bytes if can_move else 0))
        return max(needs)

    def has_new_state(self, optimizer: Optimizer) -> bool:
        """Whether the next step will make state, for a parameter with its first gradient."""
        state = optimizer.state
        return any(
            each.grad is not None and each not in state for _, each in parameters_of(optimizer)
        )

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return optimizer in self._stepped

    def note_stepped(self, optimizer: Optimizer) -> None:
        """From its first step on, an optimizer's state is counted as it is, not as promised."""
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            self.recount()
            self.needs_recount = True

    def recount(self) -> None:
        """Reads the optimizers' state afresh. Call it after anything that may have changed that."""
        self._movable_bytes = self.resident_bytes = self.offloaded_bytes = self.promised_bytes = 0
        self.needs_recount = False
        for optimizer in self.optimizers:
            can_move = self.can_move(optimizer)
            here = []
            for _, parameter in parameters_of(optimizer):
                for entry in (
                    entries_of(optimizer, parameter)
                    if parameter.device == self.device.device
                    else ()
                ):
                    if self.is_away(entry):
                        if can_move and (store := self.store) and not store.holds(entry.tensor):
                            # A copy of an optimizer has its offloaded state as plain CPU tensors.
                            entry.replace(store.home_with(entry.tensor, entry.tensor.dtype))
                        self.offloaded_bytes += entry.tensor.nbytes
                    else:
                        here.append(entry.tensor)
            self._meter.include(here)
            nbytes = sum(tensor.nbytes for tensor in here)
            self.resident_bytes += nbytes
            self._movable_bytes += nbytes if can_move else 0
            if not can_move and optimizer not in self._stepped:
                missing = (
                    size
                    for _, each, size, _ in self.costs(optimizer)
                    if not optimizer.state.get(each)
                )
                self.promised_bytes += sum(missing)

    def note_moved(self, inward_bytes: int, outward_bytes: int) -> None:
        change = inward_bytes - outward_bytes
        self._movable_bytes += change
        self.resident_bytes += change
        self.offloaded_bytes = max(0, self.offloaded_bytes - change)

    def note_made(self, nbytes: int) -> None:
        self._movable_bytes += nbytes
        self.resident_bytes += nbytes

    def evict(self, nbytes: int) -> None:
        """Moves at least this much state off the device, if there is so much."""
        if (store := self.store) is None:
            return
        chosen, total = [], 0
        for optimizer in filter(self.can_move, self.optimizers):
            for _, parameter in reversed(list(parameters_of(optimizer))):
                if total < nbytes and parameter.device == self.device.device:
                    here = [
                        each for each in entries_of(optimizer, parameter) if not self.is_away(each)
                    ]
                    chosen += here
                    total += sum(entry.tensor.nbytes for entry in here)
        store.reserve([entry.tensor.nbytes for entry in chosen])
        homes = [store.home_for(entry.tensor) for entry in chosen]
        store.save(
            [(entry.tensor, home) for entry, home in zip(chosen, homes, strict=True)]
        ).finish()
        for entry, home in zip(chosen, homes, strict=True):
            entry.replace(home)
        self.note_moved(0, total)

    def bring_back(self, optimizer: Optimizer) -> None:
        """Puts all of an optimizer's state where it would be without `fit`."""
        for _, parameter in parameters_of(optimizer):
            for entry in entries_of(optimizer, parameter):
                if self._store and self._store.holds(entry.tensor):
                    entry.replace(entry.tensor.to(parameter.device, copy=True))
