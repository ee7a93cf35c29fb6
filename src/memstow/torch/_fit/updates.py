"""Holds one job's optimizers to its budget: their steps, and where their state stays."""

from torch import nn
from torch.optim import Optimizer

from memstow._categories import GRADIENTS, STATE, TEMPORARIES, WEIGHTS
from memstow.torch._fit.budget.ledger import Cause
from memstow.torch._fit.offload import loading
from memstow.torch._fit.optimizer_state import parameters_of
from memstow.torch._fit.recompute.history import AMPLE_ROOM
from memstow.torch._fit.update.updater import Updater
from memstow.torch._fit.usage import Usage
from memstow.torch._internals import is_in_backward
from memstow.torch._optimizers import base_class_of
from memstow.torch._tensors import total_bytes


class Updates:
    def __init__(self, usage: Usage) -> None:
        self._usage, self._offloader = usage, usage.offloader
        self._updater = Updater(usage.offloader.device.device, usage.costs, usage.offloader, usage)
        self._needs_recount = False
        self._backward_passes = self._allowance = 0
        self._spare_bytes: int | None = None
        """The room that the passes since the last update left unused."""

    def check_floor(self) -> None:
        """Raises `BudgetError` if the budget is too small even without activations."""
        usage, optimizers = self._usage, self._offloader.optimizers
        usage.take_stock()
        if usage.paging:
            usage.evict_excess()
            usage.publish(is_training=False)
            return
        tables = nn.Embedding | nn.EmbeddingBag
        sparse = {
            id(m.weight) for m in usage.accounts.modules() if isinstance(m, tables) and m.sparse
        }
        stepped = (each for one in optimizers for _, each, _, _ in usage.costs.of(one))
        # A parameter that is stepped during the backward pass has its gradient only briefly.
        trained = (each for each in stepped if not each._post_accumulate_grad_hooks)
        working_bytes = self._updater.working_bytes(optimizers, only_with_gradients=False)
        parts = {
            WEIGHTS: usage.accounts.weight_bytes(),
            GRADIENTS: total_bytes(
                (p for p in trained if id(p) not in sparse), self._offloader.device.device
            ),
            STATE: self._offloader.promised_bytes + self._offloader.fixed_bytes,
            TEMPORARIES: 0 if sparse else working_bytes,
        }
        usage.budget.note_least(sum(parts.values()))
        if sum(parts.values()) > usage.budget.bytes:
            refusal = usage.ledger.refusal_before_running(parts)
            usage.publish(is_training=False)
            raise refusal
        usage.publish(is_training=False)

    def note_backward(self, *, is_tight: bool) -> None:
        """Checks, as soon as the gradients exist, that the budget has room for their update."""
        self._backward_passes += 1
        if is_tight:
            self._updater.require_room(self._offloader.optimizers)

    def note_pass(self, peak_bytes: int) -> None:
        spare_bytes = self._usage.limit() - peak_bytes
        self._spare_bytes = min(spare_bytes, self._spare_bytes or spare_bytes)

    def begin(self, optimizer: Optimizer) -> bool:
        """Makes room for an optimizer's step. Returns True if it has run the step, in parts."""
        usage, offloader = self._usage, self._offloader
        if is_first := not offloader.has_stepped(optimizer):
            offloader.recount(optimizer)
        is_known = base_class_of(optimizer) is not None
        self._needs_recount = is_first or not is_known or _makes_state(optimizer)
        usage.panel.is_in_update = usage.ledger.has_made_progress = True
        is_ample = usage.ledger.peak_bytes * AMPLE_ROOM <= usage.limit()
        is_settled = not (self._needs_recount or usage.offloaded_bytes())
        if not is_known or (is_settled and (is_ample or self._updater.still_fits_whole(optimizer))):
            return False
        return self._update_in_parts(optimizer, is_first=is_first)

    def _update_in_parts(self, optimizer: Optimizer, *, is_first: bool) -> bool:
        usage, offloader = self._usage, self._offloader
        floor = self._updater.require_room([optimizer])
        if not is_in_backward():
            usage.settle()
        allowance = max(0, usage.budget.bytes * 99 // 100 - floor)
        # Until a pass has had the state beside it, nobody knows whether dropping is cheaper.
        if self._spare_bytes is not None and (not is_first or self._usage.panel.dropped_bytes):
            allowance = min(allowance, offloader.allowance(self._spare_bytes))
        self._allowance, evict_seconds = allowance, offloader.evict_seconds
        with usage.refusing_when_out_of_memory():
            outcome = self._updater.update(optimizer, allowance)
        if outcome is None:
            return False
        self._needs_recount = True
        usage.accounts.work.extra_seconds += outcome.copy_seconds
        usage.accounts.work.bytes_read += outcome.loaded_bytes
        if outcome.loaded_bytes:
            seconds = (outcome.copy_seconds + evict_seconds) / max(1, self._backward_passes)
            offloader.seconds_per_byte = seconds / outcome.loaded_bytes
        return True

    def finish(self, optimizer: Optimizer) -> None:
        """Call this when an optimizer's step has returned."""
        usage, offloader = self._usage, self._offloader
        usage.panel.is_in_update = False
        if self._needs_recount:
            offloader.note_stepped(optimizer)
            if not usage.accounts.steps:
                usage.meter.note_written(each for _, each in parameters_of(optimizer))
        usage.accounts.work.extra_seconds += offloader.evict_seconds
        offloader.evict_seconds, self._spare_bytes = 0.0, None
        usage.accounts.end_step()
        usage.set_limit()
        if not is_in_backward():
            self._backward_passes = 0
            usage.measure(Cause.SURPRISE if base_class_of(optimizer) else Cause.EXHAUSTED)
            usage.publish()
            usage.settle(is_after_update=True)
            usage.warn_if_slow()

    def finish_loading(self, optimizer: Optimizer) -> None:
        """Moves state that `load_state_dict` has just brought in, if the steps need its room."""
        offloader = self._offloader
        loading.after_load(offloader, optimizer)
        if (excess := offloader.movable_bytes - self._allowance) > 0:
            offloader.evict(excess)
        self._usage.set_limit()
        self._usage.publish(is_training=False)


def _makes_state(optimizer: Optimizer) -> bool:
    """Whether the next step will, for a parameter with its first gradient."""
    state = optimizer.state
    if len(state) >= sum(len(group["params"]) for group in optimizer.param_groups):
        return False
    return any(each.grad is not None and each not in state for _, each in parameters_of(optimizer))
