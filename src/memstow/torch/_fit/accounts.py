"""Says what a job's memory is made of, for its errors and for `memstow.explain`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from memstow._categories import GRADIENTS, STATE, TEMPORARIES, WEIGHTS
from memstow._errors import BudgetError
from memstow._text import printable
from memstow.torch._explain import JobRecord
from memstow.torch._explanation import JobReport
from memstow.torch._fit.blocks import Role
from memstow.torch._fit.budget import Budget
from memstow.torch._fit.ledger import Holdings, Ledger
from memstow.torch._fit.meter import Meter
from memstow.torch._fit.offload import Offloader
from memstow.torch._fit.recomputer import Recomputer
from memstow.torch._fit.routing import known_modules
from memstow.torch._fit.settings import MIN, Settings
from memstow.torch._fit.step_cost import base_class_of
from memstow.torch._fit.tensors import total_bytes


class Accounts:
    def __init__(
        self,
        settings: Settings,
        budget: Budget,
        meter: Meter,
        offloader: Offloader,
        recomputer: Recomputer,
        modules: Callable[[], Iterable[nn.Module]],
    ) -> None:
        self._settings, self._budget, self._meter = settings, budget, meter
        self._offloader, self._recomputer, self._modules = offloader, recomputer, modules
        self._device = offloader.device.device
        self.ledger = Ledger(budget, self._holdings, self._advice, is_exact=settings.exact)
        self.input_bytes = self.loss_rows = self.sliced_rows = self.prefill_pieces = 0
        self.copy_seconds = 0.0
        self._steps, self._has_stepped = 0, False
        self._earlier_extra_seconds = 0.0
        self._record = JobRecord()
        self._kept: dict[str, str] = {}
        self._last_step: tuple[dict[str, int], int, int, float] = {}, 0, 0, 0.0

    def take_stock(self) -> None:
        """Counts the weights and state again, after the program may have replaced some."""
        weights = list(self._weights())
        self._meter.include([*weights, *(each.grad for each in weights if each.is_leaf)])
        self._offloader.recount()

    def check_floor(self) -> None:
        """Raises `BudgetError` if the budget is too small even without activations."""
        self.take_stock()
        offloader = self._offloader
        embeddings = (
            each for each in self._modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
        )
        sparse = {id(each.weight) for each in embeddings if each.sparse}
        stepped = (each for one in offloader.optimizers for _, each, _, _ in offloader.costs(one))
        # A parameter that is stepped during the backward pass has its gradient only briefly.
        trained = [each for each in stepped if not each._post_accumulate_grad_hooks]
        fixed_state_bytes = offloader.resident_bytes - offloader.movable_bytes()
        parts = {
            WEIGHTS: total_bytes(self._weights(), self._device),
            GRADIENTS: total_bytes(
                (each for each in trained if id(each) not in sparse), self._device
            ),
            STATE: offloader.promised_bytes + fixed_state_bytes,
            TEMPORARIES: 0 if sparse else offloader.update_bytes(only_with_gradients=False),
        }
        self._budget.note_least(sum(parts.values()))
        if sum(parts.values()) > self._budget.bytes:
            raise self.ledger.refusal_before_running(parts)
        self.publish()

    @contextlib.contextmanager
    def refusing_when_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            if isinstance(error, BudgetError):
                raise
            refusal = self.ledger.refusal_for(error, self._meter.take().peak_bytes)
            self.publish()
            raise refusal from None

    def end_step(self) -> None:
        """Call this after each update. Updates with no forward pass between them are one step."""
        if not self._steps:
            self._meter.note_written(each for each in self._weights() if each.requires_grad)
        self._steps += not self._has_stepped
        self._has_stepped = True
        self.publish()

    def begin_step(self) -> None:
        """Call this before each forward pass. The first after an update restarts the counts."""
        if self._has_stepped:
            self._has_stepped = False
            self._earlier_extra_seconds += self._recomputer.seconds + self.copy_seconds
            self._recomputer.counts.clear()
            self._recomputer.seconds = self.copy_seconds = self.loss_rows = self.sliced_rows = 0

    def publish(self, *, is_training: bool = True) -> None:
        seconds = self._recomputer.seconds + self.copy_seconds
        if is_training:
            self._last_step = (
                dict(self._recomputer.counts),
                self.loss_rows,
                self.sliced_rows,
                seconds,
            )
        if is_training and (self._kept or not self._steps or self._recomputer.counts):
            self._kept = self._find_kept()
        recomputed, loss_rows, sliced_rows, extra_seconds = self._last_step
        report = JobReport(
            device=str(self._device),
            budget=max(self._budget.bytes, self.ledger.peak_bytes * (self._budget.setting == MIN)),
            peak_bytes=self.ledger.peak_bytes,
            by_category=self.ledger.by_category(),
            recomputed=recomputed,
            kept=self._kept,
            offloaded_bytes=self._offloader.offloaded_bytes,
            loss_rows=loss_rows,
            extra_seconds=extra_seconds,
            total_extra_seconds=self._earlier_extra_seconds + seconds,
            steps=self._steps,
            sliced_rows=sliced_rows if is_training else self.sliced_rows,
            prefill_pieces=self.prefill_pieces,
        )
        self._record.publish(report)

    def _weights(self) -> Iterator[Tensor]:
        for module in self._modules():
            for table in (module._parameters, module._buffers):
                yield from (each for each in table.values() if each is not None)

    def _holdings(self) -> Holdings:
        weights = list(self._weights())
        gradients = total_bytes((each.grad for each in weights if each.is_leaf), self._device)
        state_bytes = self._offloader.resident_bytes
        return Holdings(
            total_bytes(weights, self._device), gradients, state_bytes, self.input_bytes
        )

    def _find_kept(self) -> dict[str, str]:
        every = (known_modules.get(module) for module in self._modules())
        blocks = (each for each in every if each and each.role is Role.BLOCK)
        return {each.name: each.kept_because for each in blocks if each.kept_because}

    def _advice(self) -> str:
        offloader, sentences = self._offloader, []
        unknown = [type(each).__name__ for each in offloader.optimizers if not base_class_of(each)]
        if unknown:
            sentences.append(
                f"{unknown[0]} is not known to treat each parameter alone, so its state stays."
            )
        elif offloader.optimizers and offloader.store is None:
            wanted = (
                'offload="auto"'
                if self._settings.offload is None
                else "a folder on a disk for offload"
            )
            sentences.append(f"It would go lower with {wanted}.")
        if kept := self._find_kept():
            name, reason = next(iter(kept.items()))
            others = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
            sentences.append(f"{printable(name)}{others} cannot be recomputed: {reason}.")
        sentences.append(
            "A smaller batch needs fewer activations, and a frozen parameter no gradient."
        )
        return "".join(f" {sentence}" for sentence in sentences)
