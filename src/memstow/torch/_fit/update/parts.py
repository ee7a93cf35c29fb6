"""Runs an optimizer's own step on a few parameters at a time, with their state brought in.

    load   | part 2 | part 3 |
    step   | part 1 | part 2 | part 3 |
    save            | part 1 | part 2 | part 3 |

The copies overlap the work as far as the budget has room. Parameters are never sliced, because a
CPU kernel can round the elements at the end of a slice differently.
"""

import time
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from memstow.torch._device.stores import Transfer
from memstow.torch._fit.levers import Homes, Room
from memstow.torch._fit.optimizer_state import Entry, StepCosts, entries_of
from memstow.torch._optimizers import Group, narrowed, plain_step
from memstow.torch._tensors import local_part, span

# A part should be large enough to make its calls cheap, and small enough to overlap with copies.
_PART_BYTES_ON_CPU, _PART_BYTES = 32 * 2**20, 256 * 2**20
_PARTS_IN_FLIGHT = 3


@dataclass
class _Part:
    group: Group
    parameters: list[Tensor] = field(default_factory=list)
    incoming_bytes: int = 0
    """Its state that is not on the device: either away, or not made yet."""
    scratch_bytes: int = 0
    paged_bytes: int = 0
    """Its other tensors that the pager may have to fetch."""

    @property
    def bytes(self) -> int:
        return self.incoming_bytes + self.scratch_bytes + self.paged_bytes


@dataclass
class _Move:
    """Entries whose copies are under way, each with its tensor on the device and its home."""

    transfer: Transfer
    items: list[tuple[Entry, Tensor, Tensor]]


class Update:
    """One step of an optimizer that treats each parameter alone."""

    def __init__(
        self, optimizer: Optimizer, device: torch.device, costs: StepCosts, homes: Homes, room: Room
    ) -> None:
        self._optimizer, self._device, self._homes, self._room = optimizer, device, homes, room
        self._store = homes.store_for(optimizer)
        self._leaving: _Move | None = None
        self._last_save = Transfer()
        self._viewed_homes: set[int] = set()
        """The addresses of homes that the program has views of. Their state must go back there."""
        self.loaded_bytes = 0
        self.copy_seconds = 0.0
        self._singles = []
        for group, parameter, state_bytes, scratch_bytes in costs.of(optimizer):
            if parameter.grad is not None:
                entries = entries_of(optimizer, parameter)
                away_bytes = sum(each.tensor.nbytes for each in entries if homes.is_away(each))
                incoming_bytes = away_bytes if optimizer.state.get(parameter) else state_bytes
                whole_bytes = 2 * local_part(parameter).nbytes + state_bytes
                paged_bytes = (whole_bytes - incoming_bytes) * homes.is_paged
                self._singles.append(
                    _Part(group, [parameter], incoming_bytes, scratch_bytes, paged_bytes)
                )

    def scratch_bytes(self) -> int:
        """What the step takes besides its state, if it runs whole."""
        return sum(part.scratch_bytes for part in self._singles)

    def can_run_whole(self, room: int, allowance: int) -> bool:
        incoming_bytes = sum(part.incoming_bytes for part in self._singles)
        fits = incoming_bytes + self.scratch_bytes() <= room
        stays = self._store is None or self._homes.movable_bytes + incoming_bytes <= allowance
        is_here = not any(
            part.incoming_bytes and self._optimizer.state.get(part.parameters[0])
            for part in self._singles
        )
        return (
            fits
            and stays
            and is_here
            and not (self._homes.is_paged and self._room.offloaded_bytes())
        )

    def run(self, room: int, allowance: int) -> None:
        """Steps all parameters, and leaves at most `allowance` bytes of state on the device."""
        self._reserve(allowance)
        incoming_bytes = sum(part.incoming_bytes for part in self._singles)
        staying_bytes = incoming_bytes
        if self._store is not None:
            staying_bytes = min(incoming_bytes, allowance - self._homes.movable_bytes)
        is_paged = self._homes.is_paged
        parts = self._parts(self._room.limit() // 4 if is_paged else room - max(0, staying_bytes))
        arriving: _Move | None = None
        start, step_seconds = time.perf_counter(), 0.0
        try:
            for part, following in zip(parts, [*parts[1:], None], strict=True):
                self._make_room(part.scratch_bytes + (0 if arriving else part.incoming_bytes))
                arrived, arriving = arriving or self._load(part), None
                if following and self._has_room_to_prefetch(part, following):
                    arriving = self._load(following)
                homes = self._install(arrived)
                del arrived
                step_start = time.perf_counter()
                self._step(part)
                step_seconds += time.perf_counter() - step_start
                self._retire()
                self._send_away(part, homes, allowance)
        finally:
            if arriving:
                arriving.transfer.wait()
            self._retire()
            self._last_save.finish()
        self.copy_seconds = time.perf_counter() - start - step_seconds

    def _parts(self, room: int) -> list[_Part]:
        usual_bytes = _PART_BYTES_ON_CPU if self._device.type == "cpu" else _PART_BYTES
        most_bytes = min(usual_bytes, room // _PARTS_IN_FLIGHT)
        parts: list[_Part] = []
        indivisible = [
            each for each in self._optimizer.param_groups if not self._is_divisible(each)
        ]
        for single in self._singles:
            last = parts[-1] if parts and parts[-1].group is single.group else None
            together = (last or single).bytes + single.bytes
            if last and (together <= most_bytes or any(each is last.group for each in indivisible)):
                last.parameters += single.parameters
                last.incoming_bytes += single.incoming_bytes
                last.scratch_bytes += single.scratch_bytes
                last.paged_bytes += single.paged_bytes
            else:
                parts.append(replace(single, parameters=[*single.parameters]))
        counted = {id(each.parameters[0]) for each in self._singles}
        for group in self._optimizer.param_groups:
            # Those on other devices, where another job holds the budget.
            others = [p for p in group["params"] if id(p) not in counted and p.grad is not None]
            is_whole = any(each is group for each in indivisible)
            batches = [others] * bool(others) if is_whole else [[each] for each in others]
            parts += (_Part(group, batch) for batch in batches)
        return parts

    def _is_divisible(self, group: Group) -> bool:
        """A GPU's foreach kernels take one path for a whole list, and one odd tensor changes it."""
        may_use_foreach = group.get("foreach", False) is not False and not group.get("fused")
        if self._device.type == "cpu" or not may_use_foreach:
            return True
        stepped = [each for each in group["params"] if each.grad is not None]
        for parameter in map(local_part, stepped):
            if span(parameter) != parameter.numel():
                return False
        return len({type(each) for each in stepped}) <= 1 and all(map(self._is_uniform, stepped))

    def _is_uniform(self, parameter: Tensor) -> bool:
        assert parameter.grad is not None
        state = [each.tensor for each in entries_of(self._optimizer, parameter)]
        local = local_part(parameter)
        return not parameter.grad.is_sparse and all(
            tensor.shape != local.shape
            or (tensor.stride(), tensor.dtype) == (local.stride(), local.dtype)
            for tensor in (local_part(parameter.grad), *state)
        )

    def _reserve(self, allowance: int) -> None:
        """Takes the store's space first, so that a full disk stops the step before it begins."""
        if self._store is None:
            return
        state = self._optimizer.state
        new = [part.incoming_bytes for part in self._singles if not state.get(part.parameters[0])]
        excess = self._homes.movable_bytes + sum(new) - allowance
        if new and excess > 0:
            # State leaves by whole tensors, each of which is padded a little.
            self._store.reserve([min(sum(new), excess + max(new)) + 1024 * len(new)])

    def _make_room(self, nbytes: int) -> None:
        if self._room.live_bytes() + nbytes > self._room.limit():
            self._retire()

    def _has_room_to_prefetch(self, part: _Part, following: _Part) -> bool:
        is_new = not all(self._optimizer.state.get(each) for each in part.parameters)
        upcoming = part.scratch_bytes + (part.incoming_bytes if is_new else 0)
        needed = following.incoming_bytes + max(upcoming, following.scratch_bytes)
        is_made = all(self._optimizer.state.get(each) for each in following.parameters)
        return is_made and self._room.live_bytes() + needed <= self._room.limit()

    def _load(self, part: _Part) -> _Move:
        entries = [
            each for parameter in part.parameters for each in entries_of(self._optimizer, parameter)
        ]
        items = []
        for entry in (each for each in entries if self._store and self._store.holds(each.tensor)):
            if entry.has_views:
                self._viewed_homes.add(entry.tensor.data_ptr())
            home = entry.tensor.detach()
            layout = home.shape, home.stride()
            tensor = torch.empty_strided(*layout, dtype=home.dtype, device=self._device)
            items.append((entry, tensor, home))
        transfer = (
            self._store.load([item[1:] for item in items]) if items and self._store else Transfer()
        )
        return _Move(transfer, items)

    def _install(self, move: _Move) -> dict[int, Tensor]:
        """Puts loaded tensors into the state. Returns their homes, by each tensor's address."""
        move.transfer.wait()
        for entry, tensor, _ in move.items:
            entry.replace(tensor)
            self.loaded_bytes += tensor.nbytes
            self._homes.note_moved(self._optimizer, tensor.nbytes)
        return {tensor.data_ptr(): home for _, tensor, home in move.items}

    def _step(self, part: _Part) -> None:
        state = self._optimizer.state
        new = [each for each in part.parameters if not state.get(each)]
        twin = narrowed(self._optimizer, [{**part.group, "params": part.parameters}])
        plain_step(type(twin))(twin)
        if self._store:
            made = (entry for each in new for entry in entries_of(self._optimizer, each))
            nbytes = sum(entry.tensor.nbytes for entry in made)
            self._homes.note_moved(self._optimizer, nbytes, is_new=True)

    def _send_away(self, part: _Part, homes: dict[int, Tensor], allowance: int) -> None:
        if (store := self._store) is None:
            return
        excess, items = self._homes.movable_bytes - allowance, []
        entries = [
            each for parameter in part.parameters for each in entries_of(self._optimizer, parameter)
        ]
        # Those with a home go first, so that the store need not grow.
        for entry in sorted(entries, key=lambda each: each.tensor.data_ptr() not in homes):
            tensor = entry.tensor
            home = homes.get(tensor.data_ptr())
            must_go = home is not None and home.data_ptr() in self._viewed_homes
            may_go = tensor.device == self._device and not entry.has_views
            if must_go or (excess > 0 and may_go):
                items.append((entry, tensor, store.home_for(tensor) if home is None else home))
                excess -= tensor.nbytes
        if items:
            self._last_save = store.save([item[1:] for item in items])
            self._leaving = _Move(self._last_save, items)

    def _retire(self) -> None:
        """Frees the tensors that have been saved. If saving failed, they stay in the state."""
        move, self._leaving = self._leaving, None
        if move:
            move.transfer.wait()
            for entry, tensor, home in move.items:
                entry.replace(home)
                self._homes.note_moved(self._optimizer, -tensor.nbytes)
