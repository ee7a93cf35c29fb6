"""Decides whether an optimizer's step runs whole or in parts."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from memstow.torch._fit.levers import Homes, Room
from memstow.torch._fit.optimizer_state import StepCosts
from memstow.torch._fit.update.parts import Update


class Outcome(NamedTuple):
    """What a step in parts cost."""

    copy_seconds: float
    loaded_bytes: int


class Updater:
    def __init__(self, device: torch.device, costs: StepCosts, homes: Homes, room: Room) -> None:
        self._device, self._costs, self._homes, self._room = device, costs, homes, room
        self._whole_bytes: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def working_bytes(self, optimizers: Iterable[Optimizer], *, only_with_gradients: bool) -> int:
        """The least memory that an update needs for the parameter that it is working on."""
        needs = [0]
        for optimizer in optimizers:
            can_move = self._homes.store_for(optimizer) is not None
            for _, parameter, state_bytes, scratch_bytes in self._costs.of(optimizer):
                if parameter.grad is not None or not only_with_gradients:
                    needs.append(scratch_bytes + (state_bytes if can_move else 0))
        return max(needs)

    def require_room(self, optimizers: Iterable[Optimizer]) -> int:
        """Notes the least that the next update needs. Returns it, less the state that can move."""
        if self._homes.is_paged:
            return 0
        room = self._room
        floor = room.live_bytes() - room.evictable_bytes()
        floor += self.working_bytes(optimizers, only_with_gradients=True)
        room.require(floor + self._homes.promised_bytes)
        return floor

    def still_fits_whole(self, optimizer: Optimizer) -> bool:
        """A quick look, for an optimizer whose state has not changed since it last ran whole."""
        nbytes = self._whole_bytes.get(optimizer)
        return nbytes is not None and self._room.live_bytes() + nbytes <= self._room.limit()

    def update(self, optimizer: Optimizer, allowance: int) -> Outcome | None:
        """Runs the step in parts, unless it can run whole. At most `allowance` of state stays."""
        homes, room = self._homes, self._room
        if homes.movable_bytes > allowance:
            homes.evict(homes.movable_bytes - allowance)
        update = Update(optimizer, self._device, self._costs, homes, room)
        free_bytes = room.limit() - room.live_bytes()
        if update.can_run_whole(free_bytes, allowance):
            self._whole_bytes[optimizer] = update.scratch_bytes()
            return None
        self._whole_bytes.pop(optimizer, None)
        update.run(free_bytes, allowance)
        return Outcome(update.copy_seconds, update.loaded_bytes)
