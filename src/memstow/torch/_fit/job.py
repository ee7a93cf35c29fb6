"""Holds the work on one device to its budget: calls of models, backward passes and updates.

A pass lasts from a call of a model to the end of the next backward pass. If earlier passes show
that it has ample room, it runs as it would without `fit`. Otherwise it is recorded, so that its
activations can be evicted when a boundary needs their memory.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from memstow.planning._growth import Estimate, Forecast, Profiles
from memstow.torch._device import TorchDevice
from memstow.torch._fit import routing
from memstow.torch._fit.accounts import Accounts
from memstow.torch._fit.backward import Backward
from memstow.torch._fit.blocks import ModuleFacts
from memstow.torch._fit.budget import Budget
from memstow.torch._fit.inexact import InexactSavings
from memstow.torch._fit.meter import Meter
from memstow.torch._fit.modes import innermost_pack_hook, is_in_backward
from memstow.torch._fit.offload import Offloader
from memstow.torch._fit.recomputer import Recomputer
from memstow.torch._fit.recorder import Recorder
from memstow.torch._fit.room import AMPLE_ROOM, RoomKeeper
from memstow.torch._fit.settings import Settings
from memstow.torch._fit.shapes import shapes_of
from memstow.torch._fit.tape import Tape
from memstow.torch._fit.tensors import tensors_in, total_bytes
from memstow.torch._fit.updater import Updater

# Once several passes in a row have made the same calls, this much room is enough to run unrecorded.
_ROOM_WHEN_STEADY, _PASSES_UNTIL_STEADY = 1.1, 3
_UNKNOWN = Estimate(0, math.inf)


@dataclass
class _History:
    """The passes that began with a call of one module."""

    profiles: Profiles = field(default_factory=Profiles)
    trace: int | None = None
    """A hash of the calls that the last recorded pass made."""
    repeats: float = 0
    """How many passes made those same calls. One that differs rules out steadiness for good."""


@dataclass
class _Pass:
    history: _History
    trace: int = 0
    recorders: list[Recorder] = field(default_factory=list)


class Job:
    def __init__(
        self, settings: Settings, device: TorchDevice, modules: Callable[[], Iterable[nn.Module]]
    ) -> None:
        self.device = device
        self.lock = threading.RLock()
        """Held by the thread whose step is being followed. Other threads run untouched."""
        self.meter, self._tape = Meter(device), Tape()
        self.offloader = Offloader(device, self.meter, settings.offload)
        budget, recomputer = (
            Budget(settings.budget, device, self.meter),
            Recomputer(self._tape, device),
        )
        self.accounts = Accounts(settings, budget, self.meter, self.offloader, recomputer, modules)
        self._ledger = self.accounts.ledger
        self._keeper = RoomKeeper(
            budget, self.meter, self._ledger, self._tape, recomputer, self.offloader
        )
        self._backward = Backward(self._tape, self._keeper, recomputer)
        self.updater = Updater(self._keeper, self.offloader, self.accounts, self._backward)
        self.inexact = InexactSavings(
            not settings.exact,
            self._keeper,
            self.accounts,
            self.computing_loss,
            lambda: self.wants_loss_by_rows,
        )
        self._thread = 0
        self.has_run = False
        self.wants_loss_by_rows = False
        self._histories: dict[ModuleFacts, _History] = {}
        self._pass: _Pass | None = None

    def call_model(
        self, module: nn.Module, args: Any, kwargs: Any, refresh: Callable[[], None]
    ) -> Any:
        """Runs a call from outside any fitted model. `refresh` looks for new modules."""
        self._thread = threading.get_ident()
        history = self._histories.setdefault(routing.known_modules[module], _History())
        shapes = shapes_of(module, args, kwargs, self.device.device)
        forecast = history.profiles.forecast(shapes)
        if (peaks := forecast.peaks()) is None:
            refresh()
            self.accounts.take_stock()
        self.accounts.input_bytes = total_bytes(tensors_in((args, kwargs)), self.device.device)
        live_bytes = self._begin_call()
        room = self._keeper.limit() - live_bytes
        demand, floor = peaks or (_UNKNOWN, _UNKNOWN)
        self.wants_loss_by_rows = demand.safe * AMPLE_ROOM > room
        if torch.is_grad_enabled():
            self.accounts.begin_step()
        if self.wants_loss_by_rows and not self._tape.calls:
            self._ledger.begin_pass(live_bytes)
        with self.accounts.refusing_when_out_of_memory():
            if not torch.is_grad_enabled() or innermost_pack_hook():
                return self._run_without_saving(module, args, kwargs, forecast, floor, live_bytes)
            is_steady = history.repeats >= _PASSES_UNTIL_STEADY and self._pass is None
            if self._pass is None:
                self._pass = _Pass(history)
            else:
                self._pass.trace = hash((self._pass.trace, shapes))
            self._keeper.start_measuring(forecast)
            if demand.safe * (_ROOM_WHEN_STEADY if is_steady else AMPLE_ROOM) <= room:
                self._keeper.begin_stretch(Estimate(0, 0), live_bytes)
                with routing.handled_by(routing.UNRECORDED):
                    return routing.plain_call(module, *args, **kwargs)
            allows_runs = floor.safe * _ROOM_WHEN_STEADY > room + self._keeper.evictable_bytes()
            is_tight = demand.safe * _ROOM_WHEN_STEADY > room
            recorder = Recorder(
                self._tape,
                self._keeper,
                forecast,
                self.device.device,
                is_tight=is_tight,
                allows_runs=allows_runs,
            )
            self._pass.recorders.append(recorder)
            return recorder.record(module, args, kwargs, self._backward.unpack)

    def _begin_call(self) -> int:
        """Closes the stretch outside the model, and returns the live bytes."""
        if not self.has_run:
            self.accounts.check_floor()
            # Whatever the program did between `fit` and its first step is not part of the job.
            self.meter.take()
            self.has_run = True
        live_bytes = self._keeper.end_stretch()
        self._backward.leave()
        if not self._tape.calls:
            if self._pass is not None and self._pass.recorders:
                # The last pass's graph died without a backward pass.
                self._end_pass()
            self._ledger.settle()
        return live_bytes

    def _run_without_saving(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        forecast: Forecast,
        growth: Estimate,
        live_bytes: int,
    ) -> Any:
        """Runs a call that has no activations to evict, such as an evaluation."""
        self._keeper.begin_stretch(growth, live_bytes)
        self._keeper.start_measuring(forecast)
        try:
            with routing.handled_by(routing.UNRECORDED):
                result = routing.plain_call(module, *args, **kwargs)
            self._keeper.expect(0, is_outside=True)
        finally:
            self._keeper.stop_measuring(forecast)
        self.accounts.publish(is_training=False)
        if not self._tape.calls and not torch.is_grad_enabled():
            self._ledger.settle()
        return result

    @contextlib.contextmanager
    def computing_loss(self, growth: int) -> Iterator[None]:
        """Surrounds work on the logits that `fit` does itself, inside a model or after it."""
        recorder = self._last_recorder()
        # Logits that were put off can be read at any time, and by any thread.
        is_followed = routing.thread_state.handler in (None, recorder) and not is_in_backward()
        if recorder is None or not is_followed or threading.get_ident() != self._thread:
            yield
        else:
            recorder.before_loss(growth)
            yield
            recorder.after_loss()

    def _last_recorder(self) -> Recorder | None:
        return self._pass.recorders[-1] if self._pass and self._pass.recorders else None

    @property
    def expects_backward(self) -> bool:
        return self._pass is not None or bool(self._tape.calls)

    def run_backward(self, backward: Callable[[], Any]) -> Any:
        if (recorder := self._last_recorder()) is not None:
            recorder.before_backward()
        try:
            sharing = (
                self.device.sharing_kernel_choices if self._tape.calls else contextlib.nullcontext
            )
            with self.accounts.refusing_when_out_of_memory(), sharing():
                result = backward()
        finally:
            self._backward.leave()
            self._keeper.expect(0, is_outside=True)
            self._end_pass()
        self._backward.check_replays()
        self.updater.note_backward()
        self.accounts.publish()
        self._ledger.settle()
        return result

    def run_backward_in_forward(self, backward: Callable[[], Any], *, accumulates: bool) -> Any:
        """Runs a backward pass that a model's own `forward` has asked for."""
        if not self.lock.acquire(blocking=False):
            return backward()
        try:
            if (recorder := self._last_recorder()) is not None:
                recorder.mark_unrepeatable(blocks_too=accumulates)
            with self._backward.inside_forward():
                return backward()
        finally:
            self.lock.release()

    def _end_pass(self) -> None:
        self._keeper.stop_measuring()
        ended, self._pass = self._pass, None
        if ended is None or not ended.recorders:
            return
        for recorder in ended.recorders:
            recorder.end_probation()
        history, trace = (
            ended.history,
            hash((ended.trace, *(each.trace for each in ended.recorders))),
        )
        # A graph that outlives its pass holds memory that the pass's peaks do not show.
        is_same = history.trace in (None, trace) and not self._tape.calls
        history.trace, history.repeats = trace, history.repeats + 1 if is_same else -math.inf
