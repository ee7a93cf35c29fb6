"""Counts optimizer state, and keeps an accelerator's in the folder that the user has named."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from torch import Tensor
from torch.optim import Optimizer

from memstow.torch._device import TorchDevice
from memstow.torch._device.file_store import FileStore
from memstow.torch._device.stores import Store
from memstow.torch._fit.optimizer_state import Entry, StepCosts, entries_of, parameters_of
from memstow.torch._optimizers import base_class_of

# What a byte costs each way over a bus, until that has been measured.
_SECONDS_PER_BYTE = 1e-10
# State leaves in at least this share of the whole. A probe lets four times as much back in.
_SHARE_AT_ONCE = 1 / 32
_UPDATES_BETWEEN_PROBES = 16


@dataclass
class _Counts:
    movable: int = 0
    fixed: int = 0
    offloaded: int = 0
    promised: int = 0


class Offloader:
    """The state of the optimizers that train on one device. It implements `Homes`.

    No kernel can reach a file, so only the state of known optimizers can go there. Where a pager
    moves whatever has to move, this only counts.
    """

    def __init__(
        self,
        device: TorchDevice,
        setting: Path | str | None,
        costs: StepCosts,
        count_in: Callable[[Iterable[Tensor]], None],
        *,
        is_paged: bool,
    ) -> None:
        self.is_paged = is_paged
        self.device, self._costs, self._count_in = device, costs, count_in
        self._counts: weakref.WeakKeyDictionary[Optimizer, _Counts] = weakref.WeakKeyDictionary()
        is_accelerator = device.device.type != "cpu"
        self._folder = setting if isinstance(setting, Path) and is_accelerator else None
        self._store: Store | None = None
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.movable_bytes = self.fixed_bytes = self.offloaded_bytes = self.promised_bytes = 0
        self.seconds_per_byte = _SECONDS_PER_BYTE
        """What keeping a byte off the device adds to each backward pass."""
        self.evict_seconds = 0.0
        """The time in `evict`, until someone resets it."""
        self._updates_until_probe = 0

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._counts)

    def add(self, optimizer: Optimizer) -> None:
        if optimizer not in self._counts:
            self.recount(optimizer)

    def remove(self, optimizer: Optimizer) -> None:
        """Puts all of an optimizer's state where it would be without `fit`."""
        for _, parameter in parameters_of(optimizer):
            for entry in entries_of(optimizer, parameter):
                if self._store and self._store.holds(entry.tensor):
                    entry.replace(entry.tensor.to(parameter.device, copy=True))
        self._add_up(self._counts.pop(optimizer, _Counts()), -1)

    @property
    def store(self) -> Store | None:
        """None if state must stay on the device."""
        earlier = self._store
        if self._folder and (earlier is None or earlier.is_frozen):
            store = self._store = FileStore([self._folder])
            if earlier:
                self._move_homes(earlier, store)
        return self._store

    def _move_homes(self, frozen: Store, store: Store) -> None:
        """What has views stays in the frozen store, where it is ordinary memory now."""
        for entry in self._entries():
            if frozen.holds(entry.tensor) and not entry.has_views:
                entry.replace(store.home_with(entry.tensor, entry.tensor.dtype))
        self.recount_all()

    def tensors(self) -> Iterator[Tensor]:
        return (entry.tensor for entry in self._entries())

    def _entries(self) -> Iterator[Entry]:
        for optimizer in self.optimizers:
            for _, parameter in parameters_of(optimizer):
                yield from entries_of(optimizer, parameter)

    def store_for(self, optimizer: Optimizer) -> Store | None:
        """An unknown optimizer may keep references of its own to its state."""
        return self.store if base_class_of(optimizer) else None

    def is_away(self, entry: Entry) -> bool:
        tensor = entry.tensor
        return tensor.device != self.device.device or bool(
            self._store and self._store.holds(tensor)
        )

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return optimizer in self._stepped

    def note_stepped(self, optimizer: Optimizer) -> None:
        """From its first step on, an optimizer's state is counted as it is, not as promised."""
        self._stepped.add(optimizer)
        self.recount(optimizer)

    def recount_all(self) -> None:
        """Also forgets the state of optimizers that have died."""
        self.movable_bytes = self.fixed_bytes = self.offloaded_bytes = self.promised_bytes = 0
        for optimizer in self.optimizers:
            self._counts[optimizer] = _Counts()
            self.recount(optimizer)

    def recount(self, optimizer: Optimizer) -> None:
        """Reads an optimizer's state afresh. Call it after anything that may have changed that."""
        store, counts, here = self.store_for(optimizer), _Counts(), []
        for _, parameter in parameters_of(optimizer):
            is_here = parameter.device == self.device.device
            for entry in entries_of(optimizer, parameter) if is_here else ():
                if not self.is_away(entry):
                    here.append(entry.tensor)
                    is_fixed = not store or entry.has_views
                    counts.fixed += entry.tensor.nbytes * is_fixed
                    counts.movable += entry.tensor.nbytes * (not is_fixed)
                    continue
                if store and not store.holds(entry.tensor):
                    # A copy of an optimizer has its offloaded state as plain CPU tensors.
                    entry.replace(store.home_with(entry.tensor, entry.tensor.dtype))
                counts.offloaded += entry.tensor.nbytes
        self._count_in(here)
        if not (store or self.is_paged) and optimizer not in self._stepped:
            needs = self._costs.of(optimizer)
            counts.promised = sum(n for _, each, n, _ in needs if not optimizer.state.get(each))
        self._add_up(self._counts.get(optimizer, _Counts()), -1)
        self._add_up(counts, 1)
        self._counts[optimizer] = counts

    def _add_up(self, counts: _Counts, sign: int) -> None:
        movable, fixed, offloaded, promised = (sign * each for each in astuple(counts))
        self.movable_bytes += movable
        self.fixed_bytes += fixed
        self.offloaded_bytes += offloaded
        self.promised_bytes += promised

    def note_moved(self, optimizer: Optimizer, inward_bytes: int, *, is_new: bool = False) -> None:
        counts, returned = self._counts[optimizer], 0 if is_new else inward_bytes
        counts.movable += inward_bytes
        counts.offloaded -= returned
        self.movable_bytes += inward_bytes
        self.offloaded_bytes -= returned

    def allowance(self, spare_bytes: int) -> int:
        """How much state may stay after an update, if the last pass left this much room unused.

        It lets in a little more than that. A pass that finds it cheaper to offload than to drop
        will send that away again, and no byte is copied more often for it.
        """
        if self.evict_seconds:
            self._updates_until_probe = _UPDATES_BETWEEN_PROBES
        self._updates_until_probe -= 1
        whole = self.movable_bytes + self.offloaded_bytes
        probe = int(4 * _SHARE_AT_ONCE * whole) if self._updates_until_probe < 0 else 0
        return self.movable_bytes + max(spare_bytes, 0) + probe

    def evict(self, nbytes: int) -> None:
        if (store := self.store) is None:
            return
        start, total = time.perf_counter(), 0
        nbytes = max(nbytes, int(_SHARE_AT_ONCE * (self.movable_bytes + self.offloaded_bytes)))
        chosen: list[tuple[Optimizer, Entry]] = []
        for optimizer in filter(self.store_for, self.optimizers):
            for _, parameter in reversed(list(parameters_of(optimizer))):
                if total < nbytes and parameter.device == self.device.device:
                    entries = entries_of(optimizer, parameter)
                    here = [each for each in entries if not (self.is_away(each) or each.has_views)]
                    chosen += [(optimizer, entry) for entry in here]
                    total += sum(entry.tensor.nbytes for entry in here)
        store.reserve([entry.tensor.nbytes for _, entry in chosen])
        pairs = [(entry.tensor, store.home_for(entry.tensor)) for _, entry in chosen]
        if pairs:
            store.save(pairs).finish()
        for (optimizer, entry), (_, home) in zip(chosen, pairs, strict=True):
            entry.replace(home)
            self.note_moved(optimizer, -home.nbytes)
        if total < nbytes:
            self.recount_all()
        self.evict_seconds += time.perf_counter() - start
