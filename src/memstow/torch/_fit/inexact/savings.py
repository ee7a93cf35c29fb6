"""One job's savings that change rounding, and what they would save where they are not allowed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from memstow.torch._fit.budget.accounts import Accounts
from memstow.torch._fit.inexact import lazy_logits, prefill, sliced_loss
from memstow.torch._fit.levers import Room

# Whole logits are kept if the room has space for this many of them. The exact loss may hold two.
_COPIES_OF_LOGITS = 4
# A slice of the loss takes this share of the room. Larger ones would be no faster.
_SHARE_FOR_SLICE, _MOST_ROWS = 1 / 3, 1024
# How many things a model is expected to do to its logits before the loss, such as scaling them.
_USUAL_STEPS = 2


class InexactSavings:
    def __init__(self, is_allowed: bool, room: Room, accounts: Accounts) -> None:
        self._is_allowed, self._room, self._accounts = is_allowed, room, accounts
        self._least_bytes = 0
        self._logits: tuple[StorageWeakRef, int] | None = None

    def project(self, head: nn.Linear, hidden: Tensor, call: Callable[[], Tensor]) -> Tensor:
        """Calls a model's last projection, or puts it off if its logits are too large."""
        logits_bytes = lazy_logits.logits_bytes(head, hidden)
        if self._is_allowed:
            is_large = _COPIES_OF_LOGITS * logits_bytes > self._free_bytes()
            put_off = lazy_logits.put_off(head, hidden, self) if is_large else None
            return call() if put_off is None else put_off
        rows = sliced_loss.rows_within(0, head.out_features, 1)
        # The weight's gradient takes as much again as its copy.
        growth = 2 * (head.weight.nbytes * head.weight.requires_grad + hidden.nbytes)
        growth += sliced_loss.slice_bytes(rows, head.out_features, _USUAL_STEPS)
        self._least_bytes = self._least_bytes or self._fixed_bytes() + growth
        logits = call()
        self._logits = StorageWeakRef(logits.untyped_storage()), logits_bytes  # type: ignore[no-untyped-call]
        return logits

    def rows_per_slice(self, rows: int, classes: int, step_count: int, fixed_bytes: int) -> int:
        room = int((self._free_bytes() - fixed_bytes) * _SHARE_FOR_SLICE)
        self._accounts.work.sliced_rows = rows
        return min(sliced_loss.rows_within(room, classes, step_count), _MOST_ROWS, rows)

    def call_model(
        self, model: nn.Module, args: Any, kwargs: Any, call: Callable[[Any, Any], Any]
    ) -> Any:
        """Calls a model, in pieces if it is given a prompt that is too long for the budget."""
        self._least_bytes, self._logits = 0, None
        if (prompt := prefill.prompt_in(model, args, kwargs)) is None:
            return call(args, kwargs)
        length = prompt.piece_length(self._free_bytes())
        if not self._is_allowed or length == prompt.length:
            self._least_bytes = self._fixed_bytes() + prompt.least_bytes
            return call(args, kwargs)

        def note() -> None:
            self._accounts.prefill_pieces = -(-prompt.length // length)

        if prompt.keeps_all:
            with prefill.decoder_in_pieces(model, length, note):
                return call(args, kwargs)
        note()
        return prefill.in_pieces(prompt, length, lambda piece: call((), piece))

    def least_bytes(self, working_bytes: int) -> int:
        """An estimate of what the latest call would need with these savings, or 0 if there is none.

        Call it after any backward pass. That needs `working_bytes` beside its gradients.
        """
        if self._is_allowed or not self._least_bytes:
            return 0
        storage, nbytes = self._logits or (None, 0)
        held_bytes = 0 if storage is None or storage.expired() else nbytes  # type: ignore[no-untyped-call]
        return max(self._least_bytes, self._fixed_bytes() - held_bytes) + working_bytes

    def _fixed_bytes(self) -> int:
        return self._room.live_bytes() - self._room.evictable_bytes()

    def _free_bytes(self) -> int:
        """The bytes that the budget has left once all that can be evicted is gone."""
        return self._room.limit() - self._fixed_bytes()
