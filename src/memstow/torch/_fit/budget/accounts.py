"""Says what a job's memory is made of and what was done about it, for `memstow.explain`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from memstow._text import printable
from memstow.torch._explain import JobRecord
from memstow.torch._explanation import JobReport
from memstow.torch._fit.budget.ledger import Ledger
from memstow.torch._tensors import total_bytes


@dataclass
class Work:
    """What the levers have done in one step."""

    recomputed: Counter[str] = field(default_factory=Counter)
    loss_rows: int = 0
    sliced_rows: int = 0
    extra_seconds: float = 0.0
    bytes_read: int = 0
    bytes_written: int = 0
    offloaded: dict[str, int] = field(default_factory=dict)
    """By category, at the time when it was most."""

    def note_offloaded(self, by_category: dict[str, int]) -> None:
        self.offloaded = max(self.offloaded, by_category, key=lambda each: sum(each.values()))


class Accounts:
    def __init__(self, device: torch.device, modules: Callable[[], Iterable[nn.Module]]) -> None:
        self._device, self.modules = device, modules
        self.work = Work()
        self._last_training: Work | None = None
        self.kept: dict[str, str] = {}
        self.steps = 0
        self._has_stepped = False
        self._earlier_extra_seconds = 0.0
        self._record = JobRecord()

    def weights(self) -> Iterator[Tensor]:
        for module in self.modules():
            for table in (module._parameters, module._buffers):
                yield from (each for each in table.values() if each is not None)

    def weight_bytes(self) -> int:
        return total_bytes(self.weights(), self._device)

    def gradient_bytes(self) -> int:
        return total_bytes((each.grad for each in self.weights() if each.is_leaf), self._device)

    def begin_step(self) -> None:
        """Call this before each forward pass. The first after an update restarts the counts."""
        if self._has_stepped:
            self._has_stepped = False
            self._restart()

    def begin_inference(self) -> None:
        """In a job that has never trained, each call of a model is a step."""
        if self._last_training is None:
            self._restart()

    def _restart(self) -> None:
        self._earlier_extra_seconds += self.work.extra_seconds
        self.work = Work()

    @property
    def total_extra_seconds(self) -> float:
        return self._earlier_extra_seconds + self.work.extra_seconds

    def end_step(self) -> None:
        """Call this after each update. Updates with no forward pass between them are one step."""
        self.steps += not self._has_stepped
        self._has_stepped = True

    def publish(self, ledger: Ledger, budget: int, *, is_training: bool) -> None:
        if is_training:
            self._last_training = self.work
        work = self._last_training or self.work
        report = JobReport(
            device=str(self._device),
            budget=budget,
            peak_bytes=ledger.peak_bytes,
            by_category=ledger.by_category(),
            recomputed=dict(work.recomputed),
            kept=dict(self.kept),
            offloaded_bytes=sum(work.offloaded.values()),
            offloaded_by_category=dict(work.offloaded),
            bytes_read=work.bytes_read,
            bytes_written=work.bytes_written,
            loss_rows=work.loss_rows,
            extra_seconds=work.extra_seconds,
            total_extra_seconds=self.total_extra_seconds,
            steps=self.steps,
            sliced_rows=self.work.sliced_rows,
            was_refused=ledger.has_refused,
        )
        self._record.publish(report)

    def advice(self, unknown_optimizer: str | None, wanted_offload: str | None) -> str:
        """Sentences for a refusal, each with a space before it."""
        sentences = []
        if unknown_optimizer:
            sentences.append(
                f"{unknown_optimizer} is not known to treat each parameter alone, so its state "
                "stays."
            )
        elif wanted_offload:
            sentences.append(f"It would go lower with {wanted_offload}.")
        if self.kept:
            name, reason = next(iter(self.kept.items()))
            others = f" and {len(self.kept) - 1} more" if len(self.kept) > 1 else ""
            sentences.append(f"A tensor of {printable(name)}{others} is kept: {reason}.")
        sentences.append(
            "A smaller batch needs fewer activations, and a frozen parameter no gradient."
        )
        return "".join(f" {sentence}" for sentence in sentences)
