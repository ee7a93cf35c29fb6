"""Holds the work on one device to its budget: calls of models, backward passes and updates.

A *pass* lasts from a call of a model through its backward pass. Its ops are recorded unless earlier
passes show that it will fit. The recorder then evicts whenever an op needs room.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memstow._errors import BudgetError, RecomputeError
from memstow.torch._device import TorchDevice
from memstow.torch._fit.budget.ledger import Cause
from memstow.torch._fit.inexact.savings import InexactSavings
from memstow.torch._fit.recompute.history import AMPLE_ROOM, History
from memstow.torch._fit.recompute.recorder import DIFFERS, IDLE, LOST, NO_TRIPWIRE, RECORD, WATCH
from memstow.torch._fit.recompute.sharding import ShardedModules
from memstow.torch._fit.settings import AUTO, Settings
from memstow.torch._fit.survey import Survey
from memstow.torch._fit.updates import Updates
from memstow.torch._fit.usage import Usage
from memstow.torch._internals import is_in_backward
from memstow.torch._tensors import is_plain, tensors_in, total_bytes

_FAULTS = {
    DIFFERS: (
        "a tensor that fit dropped came back with other bits, so this pass's gradients are not to "
        "be used. Something wrote to it or to its inputs through a pointer that it had kept. Later "
        "passes will keep the tensors of the modules in memstow.explain().jobs[-1].kept"
    ),
    LOST: (
        "this backward pass needs a tensor that fit dropped, and that was made from a weight which "
        "an optimizer has changed since. The budget had no room for the old weight. Run the "
        "backward pass before the step, or raise the budget"
    ),
}
# A backward pass works on about this many tensors of the largest size that a layer saves.
_TENSORS_IN_FLIGHT = 3


@dataclass
class _Pass:
    kind: Hashable
    start_bytes: int
    is_recorded: bool
    """Whether it has been from its start, so that all that it saves can be dropped."""
    earlier_paging_seconds: float
    peak_bytes: int = 0
    calls: int = 0
    has_run_backward: bool = False


class Job:
    def __init__(self, settings: Settings, device: TorchDevice, survey: Survey) -> None:
        self.device, self.survey = device, survey
        self.lock = threading.RLock()
        """Held by the thread whose step is being followed. Other threads run untouched."""
        usage = self.usage = Usage(settings, device, survey.modules)
        self.panel, self.recorder, self.offloader = usage.panel, usage.recorder, usage.offloader
        self.sharded = ShardedModules(usage.recorder)
        self.inexact = InexactSavings(not settings.exact, usage, usage.accounts)
        self.updates = Updates(usage)
        self._history = History(is_hopeful=settings.budget == AUTO)
        self._known_kinds: weakref.WeakKeyDictionary[nn.Module, set[Hashable]] = (
            weakref.WeakKeyDictionary()
        )
        self._serials = itertools.count(1)
        self._pass: _Pass | None = None
        self.has_run = self.is_tight = self._is_first_inference = self._has_trained = False
        self._inferring: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._layer_bytes = 0

    def place_for(self, number: int) -> int:
        """A name for one call of the layer with this number."""
        return (next(self._serials) & 0x7FFFFFFF) << 32 | number

    def needs_loss_by_rows(self, logits_bytes: int) -> bool:
        """PyTorch's own loss takes two more copies of the logits."""
        panel = self.panel
        if panel.mode == RECORD or self._pass is None:
            return panel.mode == RECORD or self.is_tight
        return self.is_tight and 2 * logits_bytes > panel.limit - panel.tripwire

    def note_head(self) -> None:
        """Call this before the last projection, while the largest saved tensor is a layer's."""
        self._layer_bytes = self.panel.largest_saved_bytes

    def call_model(
        self,
        module: nn.Module,
        run: Callable[[Any, Any], Any],
        refresh: Callable[[], None],
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Runs a call from outside any fitted model. `refresh` looks for new modules."""
        if not self.has_run:
            self.updates.check_floor()
            self.usage.evict_excess()
            # What the program did before its first step, such as resuming, is no part of the peak.
            earlier_bytes = self.usage.meter.take().peak_bytes
            if isinstance(self.usage.budget.setting, int) and not self.usage.paging:
                self.usage.ledger.note_overshoot(earlier_bytes, Cause.OUTSIDE)
            self.has_run = True
        if self._pass is not None and self._is_over(self._pass):
            self._end_pass()
        if not torch.is_grad_enabled():
            return self._run_without_saving(module, run, refresh, args, kwargs)
        current = self._pass = self._pass or self._begin_pass(module, refresh, args, kwargs)
        current.calls += 1
        self.panel.place = self.place_for(self.survey.number_of(type(module).__name__))
        self.enter()
        try:
            with self.usage.refusing_when_out_of_memory():
                return run(args, kwargs)
        except BaseException:
            self._abandon_pass()
            raise

    def _abandon_pass(self) -> None:
        """A pass that an error has cut short says nothing of what a step needs."""
        self._pass = None
        self.usage.meter.take()
        self.panel.mode, self.panel.is_exhausted = WATCH, False
        self.enter()

    def _is_over(self, current: _Pass) -> bool:
        """A pass also ends if its graph dies with no backward pass."""
        if current.has_run_backward:
            return True
        if self.panel.mode == RECORD:
            return not self.panel.slots
        return current.calls == 1 and self.usage.live_bytes() <= current.start_bytes

    def _begin_pass(
        self, module: nn.Module, refresh: Callable[[], None], args: Any, kwargs: Any
    ) -> _Pass:
        usage, panel = self.usage, self.panel
        usage.accounts.begin_step()
        # An evaluation that came before any training is no progress of the training's.
        usage.ledger.has_made_progress = self._has_trained or bool(usage.accounts.steps)
        kind, live_bytes = self._begin_call(module, refresh, args, kwargs)
        kind = kind, self.survey.training_state()
        self.recorder.trim(begins_pass=True)
        unrecorded_bytes, is_ample = self._history.expect(kind, usage.limit() - live_bytes)
        if usage.offloaded_bytes():
            # Dropping may be cheaper than what is being done.
            unrecorded_bytes, is_ample = 0, False
        self.is_tight = not is_ample
        if not unrecorded_bytes or not usage.accounts.steps:
            usage.count_holdings(live_bytes)
        panel.mode = WATCH if unrecorded_bytes else RECORD
        panel.tripwire = live_bytes - usage.meter.foreign_bytes + unrecorded_bytes
        return _Pass(kind, live_bytes, not unrecorded_bytes, usage.traffic.paging_seconds)

    def _begin_call(
        self, module: nn.Module, refresh: Callable[[], None], args: Any, kwargs: Any
    ) -> tuple[Hashable, int]:
        """Accounts for the code outside the model. Returns the call's kind and the live bytes."""
        usage, panel, device = self.usage, self.panel, self.device.device
        inputs = list(tensors_in((args, kwargs)))
        shapes = tuple((each.shape, each.dtype) for each in inputs if is_plain(each))
        kind = id(module), module.training, torch.is_autocast_enabled(device.type), tuple(kwargs)
        if (kind, torch.is_grad_enabled()) not in self._known_kinds.setdefault(module, set()):
            self._known_kinds[module].add((kind, torch.is_grad_enabled()))
            refresh()
            usage.take_stock()
            self.sharded.watch(self.survey.modules())
        usage.input_bytes = total_bytes(inputs, device)
        live_bytes, _ = usage.measure(Cause.OUTSIDE)
        usage.set_limit()
        usage.traffic.note(may_be_rough=True)
        usage.settle()
        # An error may have cut a step short.
        panel.is_in_update = False
        panel.is_exhausted = panel.dropped_bytes = panel.largest_saved_bytes = panel.unpacks = 0
        panel.peak_bytes = panel.activations_at_peak = panel.snapshot = self._layer_bytes = 0
        return (kind, shapes), live_bytes

    def enter(self) -> None:
        self.recorder.enter(sees_ops=self._step_needs_ops() or self._pager_needs_ops())

    def _step_needs_ops(self) -> bool:
        panel = self.panel
        if panel.mode == IDLE:
            return False
        # Compiled code would be compiled again each time that the recorder came or went.
        if panel.mode == RECORD or self.survey.has_compiled:
            return True
        # An accelerator's allocator cannot ask for room, so that is done before each op.
        is_sure_to_fit = not self.is_tight or (self._pass and not self._pass.is_recorded)
        can_move = bool(panel.movable_bytes or panel.is_paged)
        return self.device.is_asynchronous and can_move and not is_sure_to_fit

    def _pager_needs_ops(self) -> bool:
        """It fetches ahead only for ops that it hears of, inside a model or outside."""
        # Between calls the program may load another model, which an accelerator needs room for.
        is_idle = self.panel.mode == IDLE
        may_page = self.device.is_asynchronous if is_idle else self._is_first_inference
        return bool(self.panel.is_paged) and (self.usage.traffic.has_paged or may_page)

    def _run_without_saving(
        self,
        module: nn.Module,
        run: Callable[[Any, Any], Any],
        refresh: Callable[[], None],
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Runs a call that has no activations of its own, such as an evaluation or a teacher's."""
        usage, panel, is_alone = self.usage, self.panel, self._pass is None
        if is_alone:
            usage.accounts.begin_inference()
            _, live_bytes = self._begin_call(module, refresh, args, kwargs)
            self.is_tight = not usage.ledger.peak_bytes * AMPLE_ROOM < usage.limit() - live_bytes
            self.is_tight |= not usage.ledger.peak_bytes or bool(panel.movable_bytes)
            self._is_first_inference = module not in self._inferring
            self._inferring.add(module)
        earlier = panel.mode, panel.tripwire
        try:
            panel.mode, panel.tripwire = WATCH, NO_TRIPWIRE
            self.enter()
            with usage.refusing_when_out_of_memory():
                result = run(args, kwargs)
        finally:
            panel.mode, panel.tripwire = earlier
            self._is_first_inference = False
            usage.traffic.note(may_be_rough=True)
            self.enter()
        if is_alone:
            usage.measure(Cause.EXHAUSTED, has_activations=True)
            usage.publish(is_training=False)
            self._settle()
            usage.ledger.has_made_progress = True
            usage.warn_if_slow()
        return result

    @property
    def expects_backward(self) -> bool:
        return self._pass is not None or bool(self.panel.slots)

    def run_backward(self, backward: Callable[[], Any], *, is_inside_model: bool) -> Any:
        """A refusal leaves no gradient of this pass, so that the program can try a smaller one."""
        usage = self.usage
        may_be_refused = self.is_tight or not usage.ledger.has_made_progress
        weights = [w for w in usage.accounts.weights() if w.is_leaf] if may_be_refused else []
        # What is added to a gradient cannot be taken out again.
        usage.ledger.has_made_progress |= any(each.grad is not None for each in weights)
        without = [each for each in weights if each.grad is None]
        try:
            result = self._run_backward(backward, is_inside_model=is_inside_model)
        except BudgetError:
            for weight in without:
                weight.grad = None
            raise
        if not is_inside_model:
            usage.ledger.has_made_progress = self._has_trained = True
        return result

    def _run_backward(self, backward: Callable[[], Any], *, is_inside_model: bool) -> Any:
        usage, panel = self.usage, self.panel
        if panel.mode == RECORD or panel.slots:
            self.recorder.trim()
        if not panel.is_exhausted:
            usage.set_limit()
        usage.traffic.note(has_activations=True)
        panel.mode = panel.mode or WATCH
        self.enter()
        try:
            panel.is_in_backward = True
            with usage.refusing_when_out_of_memory(), self.device.sharing_kernel_choices():
                result = backward()
        except BaseException:
            self._abandon_pass()
            self._raise_if_faulty()
            raise
        finally:
            panel.is_in_backward = False
        self._raise_if_faulty()
        if not is_inside_model:
            self._end_backward()
        return result

    def _raise_if_faulty(self) -> None:
        if self.device.is_asynchronous:
            self.recorder.finish_checks()
        fault, self.panel.fault = self.panel.fault, 0
        if fault or not is_in_backward():
            self._take_notes()
        if fault:
            self.usage.publish()
            raise RecomputeError(_FAULTS[fault]) from None

    def _end_backward(self) -> None:
        self._measure_pass()
        if self._pass is not None:
            self._pass.has_run_backward = True
        if not self.panel.slots:
            # What follows is the program's own, such as clipping, and saves nothing.
            self.panel.mode, self.panel.tripwire = WATCH, NO_TRIPWIRE
            self.recorder.trim()
            self.enter()
        is_recorded = self._pass is None or self._pass.is_recorded
        self.updates.note_backward(is_tight=self.is_tight and is_recorded)
        self.usage.publish()
        self._settle()

    def _measure_pass(self) -> None:
        current = self._pass
        is_exhausted = self.panel.is_exhausted and (current is None or current.is_recorded)
        cause = Cause.EXHAUSTED if is_exhausted else Cause.SURPRISE
        _, peak_bytes = self.usage.measure(cause, has_activations=True)
        if current is not None:
            current.peak_bytes = max(current.peak_bytes, peak_bytes)

    def _end_pass(self) -> None:
        current, panel = self._pass, self.panel
        assert current is not None
        if not current.has_run_backward:
            self._measure_pass()
        self._pass = None
        self.updates.note_pass(current.peak_bytes)
        # A graph that outlives its pass holds memory that a later pass will need to drop.
        has_evicted = panel.dropped_bytes or panel.is_exhausted or self.offloader.evict_seconds
        has_evicted = (
            has_evicted or self.usage.traffic.paging_seconds > current.earlier_paging_seconds
        )
        is_known = current.has_run_backward and not has_evicted and not panel.slots
        growth = current.peak_bytes - current.start_bytes if is_known else math.inf
        if current.has_run_backward or has_evicted:
            self._history.note(current.kind, growth, current.calls)
        self._take_notes()
        panel.mode, panel.tripwire = WATCH if panel.slots else IDLE, NO_TRIPWIRE
        self.enter()

    def _take_notes(self) -> None:
        accounts, panel, names = self.usage.accounts, self.panel, self.survey.names
        if panel.mode == RECORD or panel.extra_seconds or panel.unpacks:
            for number, times, reason in self.recorder.take_notes():
                # A tensor may have been recomputed through the ops of another job's model.
                if times and number in names:
                    accounts.work.recomputed[names[number]] += times
                if reason and number in names:
                    accounts.kept[names[number]] = reason
            accounts.work.extra_seconds += panel.extra_seconds
            panel.extra_seconds = 0

    def _settle(self) -> None:
        ledger = self.usage.ledger
        working_bytes = _TENSORS_IN_FLIGHT * self._layer_bytes + self.offloader.promised_bytes
        self.usage.settle(self.inexact.least_bytes(working_bytes) if ledger.is_over else 0)

    def update(self, optimizer: Optimizer) -> bool:
        """Makes room for an optimizer's step. Returns True if it has run the step, in parts."""
        # The backward pass may be under way, or have run on a thread that the job did not hear.
        self._raise_if_faulty()
        self._end_pass_before_update()
        return self.updates.begin(optimizer)

    def finish_update(self, optimizer: Optimizer) -> None:
        # A step may run passes of its own, as that of LBFGS does.
        self._end_pass_before_update()
        self.updates.finish(optimizer)

    def _end_pass_before_update(self) -> None:
        if self._pass is not None and self._pass.has_run_backward and not is_in_backward():
            self._end_pass()

    def report_from_aside(self) -> None:
        """For a device that has only a part of a model, whose first parameter is elsewhere."""
        self.usage.accounts.begin_step()
        self.usage.accounts.end_step()
        self.usage.measure(Cause.SURPRISE)
        self.usage.publish()
        self.usage.settle(is_after_update=True)
        self.usage.set_limit()

    def stop(self) -> None:
        """Call this when the job has no model left."""
        self._pass, self.panel.mode = None, IDLE
        self.usage.stop()
        self.recorder.trim()
        self.enter()
