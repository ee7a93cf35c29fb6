"""One job's memory: what the budget allows, what is in use, and what could be evicted."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from memstow._categories import ACTIVATIONS, GRADIENTS, INPUTS, OTHER, STATE, WEIGHTS
from memstow._errors import BudgetError
from memstow.torch._device import TorchDevice
from memstow.torch._fit.budget.accounts import Accounts
from memstow.torch._fit.budget.ledger import Cause, Ledger, warn
from memstow.torch._fit.budget.limit import Budget
from memstow.torch._fit.budget.meter import Meter
from memstow.torch._fit.budget.slowdown import Slowdown
from memstow.torch._fit.device_paging import DevicePaging
from memstow.torch._fit.offload.offloader import Offloader
from memstow.torch._fit.offload.paging import HostPaging, Paging, folders_for
from memstow.torch._fit.optimizer_state import StepCosts
from memstow.torch._fit.recompute import unseen_uses
from memstow.torch._fit.recompute.recorder import Recorder
from memstow.torch._fit.settings import AUTO, MIN, Settings
from memstow.torch._fit.traffic import TrafficLog
from memstow.torch._optimizers import base_class_of
from memstow.torch._tensors import parts_of

# On an accelerator, room is made from what each op took last time, which may be a little off.
_SHARE_IN_RESERVE = 1 / 128
# No bus or disk takes fewer seconds for a byte, whatever a short measurement says.
_LEAST_PAGING_PRICE = 2e-12


class Usage:
    """It implements `Room`."""

    def __init__(
        self, settings: Settings, device: TorchDevice, modules: Callable[[], Iterable[nn.Module]]
    ) -> None:
        self._settings, self._device = settings, device
        # Weak references let a job, and with it the store, be freed as soon as its model is.
        this = weakref.proxy(self)
        self.recorder = Recorder(device, _weakly(self._offload))
        self.panel = self.recorder.panel
        self.paging = self._open_paging()
        self.panel.is_soft, self.panel.is_paged = settings.budget == MIN, bool(self.paging)
        self.meter, self.costs = Meter(device, self.recorder.adopt), StepCosts(device)
        self.budget = Budget(settings.budget, lambda: int(this._read_room()))
        self.offloader = Offloader(
            device, settings.offload, self.costs, self.meter.include, is_paged=bool(self.paging)
        )
        self.accounts = Accounts(device.device, modules)
        self.ledger = Ledger(self.budget, lambda: str(this._advice()), device.device)
        self.traffic = TrafficLog(self.paging, self.offloader, self.accounts)
        self._slowdown = Slowdown()
        self.input_bytes = self._other_bytes = self._first_gradient_bytes = 0
        self._most_dropped_bytes = self._most_room_bytes = 0
        self._first_other_bytes: int | None = None

    def _open_paging(self) -> Paging | None:
        settings, device = self._settings, self._device.device
        if device.type == "cpu":
            folders = folders_for(settings)
            return HostPaging(settings.budget, folders) if folders else None
        can_page = settings.offload == AUTO and not unseen_uses.has_graphs()
        return DevicePaging(device, self.recorder) if can_page else None

    def _read_room(self) -> int:
        if isinstance(self.paging, HostPaging):
            return self.paging.limit_bytes() + self.meter.foreign_bytes
        return self._device.room_for_tensors() + self.meter.resident_foreign_bytes()

    def limit(self) -> int:
        return self.budget.bytes - self.offloader.promised_bytes

    def live_bytes(self) -> int:
        return self.meter.live_bytes()

    def offloaded_bytes(self) -> int:
        return self.paging.offloaded_bytes() if self.paging else self.offloader.offloaded_bytes

    def evictable_bytes(self) -> int:
        evictable = self.recorder.droppable_bytes() + self.offloader.movable_bytes
        # The pager can free more, but what it has to fetch again needs some of the room.
        return max(evictable, self.live_bytes() - self.limit() // 2) if self.paging else evictable

    def evict_excess(self) -> None:
        if self.paging:
            self.set_limit()
            self.paging.make_room()
        elif (excess := self.live_bytes() - self.limit()) > 0:
            self.offloader.evict(excess)

    def stop(self) -> None:
        self.panel.is_paged = False
        if self.paging:
            self.paging.end()

    def require(self, nbytes: int) -> None:
        self.ledger.require(nbytes, self._reserve_bytes())

    def set_limit(self) -> None:
        """Tells the recorder how much the allocator may hand out, and what offloading offers."""
        panel, offloader = self.panel, self.offloader
        panel.limit = self.limit() - self.meter.foreign_bytes - self._reserve_bytes()
        if self.paging and panel.is_paged:
            self.paging.hold(self.meter.foreign_bytes)
        panel.movable_bytes = offloader.movable_bytes
        panel.offload_seconds_per_byte = (
            _LEAST_PAGING_PRICE if self.paging else offloader.seconds_per_byte
        )

    def _reserve_bytes(self) -> int:
        return int(self.budget.bytes * _SHARE_IN_RESERVE) if self._device.is_asynchronous else 0

    def _offload(self, nbytes: int) -> None:
        # If this fails, it must not be asked again at every allocation.
        self.panel.movable_bytes = 0
        self.offloader.evict(nbytes)
        self.panel.movable_bytes = self.offloader.movable_bytes

    def take_stock(self) -> None:
        """Counts the weights and state again, after the program may have replaced some."""
        weights = list(self.accounts.weights())
        self.meter.include([*weights, *(each.grad for each in weights if each.is_leaf)])
        self.recorder.note_weights(part for each in weights for part in parts_of(each))
        self.offloader.recount_all()
        if isinstance(self.paging, DevicePaging):
            gradients = (each.grad for each in weights if each.is_leaf)
            for tensor in (*weights, *gradients, *self.offloader.tensors()):
                for part in parts_of(tensor):
                    if part.device == self._device.device:
                        self.recorder.adopt(part)

    def count_holdings(self, live_bytes: int) -> None:
        """Notes how much the program holds besides the model, its state and its inputs."""
        offloader = self.offloader
        self._first_gradient_bytes = self.accounts.gradient_bytes()
        known = self.accounts.weight_bytes() + self._first_gradient_bytes + self.input_bytes
        known += offloader.movable_bytes + offloader.fixed_bytes
        known -= self.paging.offloaded_bytes() if self.paging else 0
        self._other_bytes = max(0, live_bytes - known)
        if self._first_other_bytes is None:
            self._first_other_bytes = self._other_bytes
        added = self._other_bytes - self._first_other_bytes
        # A little is the job's own, such as an optimizer's step counts.
        self.ledger.added_outside_bytes = added if added > self.budget.bytes // 100 else 0

    def measure(self, cause: Cause, *, has_activations: bool = False) -> tuple[int, int]:
        """Enters the peak since the last call in the ledger. Returns the live bytes and that."""
        live_bytes, peak_bytes = self.meter.take()
        panel = self.panel
        # Under a larger budget, some other tensor may be the one that is being recomputed.
        margin = self._reserve_bytes() + min(panel.largest_saved_bytes, peak_bytes // 16)
        if (
            isinstance(self.paging, HostPaging)
            and self.budget.setting == AUTO
            and not panel.is_exhausted
        ):
            # The pager has kept to the room that there was at each moment, which may now be less.
            self.ledger.note_peak(peak_bytes, lambda: self._split(peak_bytes, has_activations))
            self._most_room_bytes = max(self._most_room_bytes, peak_bytes)
            return live_bytes, peak_bytes
        promised = self.offloader.promised_bytes * (cause is not Cause.OUTSIDE)
        self.ledger.note(
            peak_bytes, cause, lambda: self._split(peak_bytes, has_activations), promised, margin
        )
        return live_bytes, peak_bytes

    def _split(self, peak_bytes: int, has_activations: bool) -> dict[str, int]:
        panel, offloader = self.panel, self.offloader
        gradients, movable = self.accounts.gradient_bytes(), offloader.movable_bytes
        if has_activations and panel.activations_at_peak:
            # The gradients appear as the backward pass goes along.
            first = min(self._first_gradient_bytes, gradients)
            gradients = first + int((gradients - first) * panel.progress_at_peak)
            movable = panel.movable_at_peak
        split = {
            WEIGHTS: self.accounts.weight_bytes(),
            GRADIENTS: gradients,
            STATE: movable + offloader.fixed_bytes,
            INPUTS: self.input_bytes,
            OTHER: self._other_bytes,
        }
        away = self.traffic.paged_out(has_activations)
        split = {name: max(0, nbytes - away.get(name, 0)) for name, nbytes in split.items()}
        # The recorder knows of activations only while it records.
        activations = panel.activations_at_peak or peak_bytes - sum(split.values())
        return {**split, ACTIVATIONS: activations * has_activations}

    @contextlib.contextmanager
    def refusing_when_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._raise_if_disk_failed()
            if isinstance(error, BudgetError) or not isinstance(error, torch.OutOfMemoryError):
                raise
            refusal = self.ledger.refusal_for(error, self.meter.take().peak_bytes)
            self.publish()
            raise refusal from None

    def _raise_if_disk_failed(self) -> None:
        if self.paging and self.paging.has_failed():
            self.ledger.excuse()
            self.paging.raise_if_failed()

    def settle(self, inexact_bytes: int = 0, *, is_after_update: bool = False) -> None:
        """Raises or warns for whatever has gone wrong since the last call."""
        if is_after_update and self.paging and self.paging.has_failed():
            # An error from a step that has been made would invite the program to make it again.
            return
        self._raise_if_disk_failed()
        had_refused = self.ledger.has_refused
        try:
            self.ledger.settle(inexact_bytes)
        finally:
            if self.ledger.has_refused != had_refused:
                self.publish(is_training=False)

    def publish(self, *, is_training: bool = True) -> None:
        self.traffic.note(may_be_rough=not is_training)
        self._most_dropped_bytes = max(self._most_dropped_bytes, self.panel.dropped_bytes)
        budget = max(self.budget.bytes, self.ledger.peak_bytes * (self.budget.setting == MIN))
        self.accounts.publish(
            self.ledger, max(budget, self._most_room_bytes), is_training=is_training
        )

    def warn_if_slow(self) -> None:
        if self.budget.setting == MIN or not (seconds := self.accounts.total_extra_seconds):
            return
        ample = self.ledger.peak_bytes + sum(self.accounts.work.offloaded.values())
        if isinstance(self.paging, HostPaging):
            ample = self.paging.peak_total_bytes() + self.meter.foreign_bytes
        # Dropping can go on, where it is not what takes the time.
        ample += self._most_dropped_bytes * (self.traffic.paging_seconds < 0.8 * seconds)
        if message := self._slowdown.check(seconds, self.budget.bytes, ample + ample // 50):
            warn(message)

    def _advice(self) -> str:
        if self.paging:
            full = " No more can be offloaded, since main memory is full too."
            return full * bool(self.panel.is_host_full) + self.accounts.advice(None, None)
        optimizers, is_cpu = self.offloader.optimizers, self._device.device.type == "cpu"
        unknown = (type(each).__name__ for each in optimizers if not base_class_of(each))
        wanted = None
        if is_cpu or (optimizers and self.offloader.store is None):
            is_off = self._settings.offload is None
            wanted = 'offload="auto"' if is_off else "a folder on a disk for offload"
        return self.accounts.advice(None if is_cpu else next(unknown, None), wanted)


def _weakly(method: Callable[[int], None]) -> Callable[[int], None]:
    reference = weakref.WeakMethod(method)

    def call(nbytes: int) -> None:
        if (alive := reference()) is not None:
            alive(nbytes)

    return call
