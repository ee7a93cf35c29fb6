"""One job's savings that change rounding, and what they would save where they are not allowed."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from memstow.torch._fit import lazy_logits, prefill, sliced_loss
from memstow.torch._fit.accounts import Accounts
from memstow.torch._fit.room import RoomKeeper

# Whole logits are kept if the room has space for this many of them. The exact loss holds two.
_COPIES_OF_LOGITS = 4
# A slice of the loss takes this share of the room. Larger ones would be no faster.
_SHARE_FOR_SLICE, _MOST_ROWS = 1 / 3, 1024
# How many things a model is expected to do to its logits before the loss, such as scaling them.
_USUAL_STEPS = 2


class InexactSavings:
    def __init__(
        self,
        is_allowed: bool,
        keeper: RoomKeeper,
        accounts: Accounts,
        making_room: Callable[[int], AbstractContextManager[object]],
        is_tight: Callable[[], bool],
    ) -> None:
        self._is_allowed, self._keeper, self._accounts = is_allowed, keeper, accounts
        self.making_room, self._is_tight = making_room, is_tight

    def project(self, head: nn.Linear, hidden: Tensor, call: Callable[[], Tensor]) -> Tensor:
        """Calls a model's last projection, or puts it off if its logits are too large."""
        copy_bytes = head.weight.nbytes * head.weight.requires_grad + hidden.nbytes
        if (
            self._is_allowed
            and _COPIES_OF_LOGITS * lazy_logits.logits_bytes(head, hidden) > self._room()
        ):
            with self.making_room(2 * copy_bytes):
                if (logits := lazy_logits.put_off(head, hidden, self)) is not None:
                    return logits
        if self._is_allowed or not self._is_tight():
            return call()
        rows = sliced_loss.rows_within(0, head.out_features, 1)
        # The weight's gradient takes as much again as its copy.
        growth = 2 * copy_bytes + sliced_loss.slice_bytes(rows, head.out_features, _USUAL_STEPS)
        sliced_peak = self._keeper.limit() - self._room() + growth
        return self._accounts.ledger.whole_logits.made_by(call, sliced_peak)

    @contextlib.contextmanager
    def slicing_loss(
        self, rows: int, classes: int, step_count: int, fixed_bytes: int
    ) -> Iterator[int]:
        room = int((self._room() - fixed_bytes) * _SHARE_FOR_SLICE)
        count = min(sliced_loss.rows_within(room, classes, step_count), _MOST_ROWS, rows)
        self._accounts.sliced_rows = rows
        growth = sliced_loss.slice_bytes(count, classes, step_count)
        with self.making_room(growth):
            yield count

    def call_model(
        self, model: nn.Module, args: Any, kwargs: Any, call: Callable[[Any, Any], Any]
    ) -> Any:
        """Calls a model, in pieces if it is given a prompt that is too long for the budget."""
        prompt, ledger = prefill.prompt_in(model, args, kwargs), self._accounts.ledger
        if prompt is None:
            return call(args, kwargs)
        length = prompt.piece_length(self._room())
        if not self._is_allowed or length == prompt.length:
            ledger.inexact_bytes = self._keeper.limit() - self._room() + prompt.least_bytes
            return call(args, kwargs)

        def note() -> None:
            self._accounts.prefill_pieces = -(-prompt.length // length)

        if prompt.keeps_all:
            with prefill.decoder_in_pieces(model, length, note):
                return call(args, kwargs)
        note()
        return prefill.in_pieces(prompt, length, lambda piece: call((), piece))

    def _room(self) -> int:
        """The bytes that the budget has left once all that is cheap to evict is gone."""
        return self._keeper.limit() - self._keeper.live_bytes() + self._keeper.evictable_bytes()
