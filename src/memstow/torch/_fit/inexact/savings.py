"""One job's savings that change rounding, and what they would save where they are not allowed."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from memstow.torch._fit.budget.accounts import Accounts
from memstow.torch._fit.inexact import lazy_logits
from memstow.torch._fit.inexact import rows as row_math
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

    def should_slice(self, logits_bytes: int) -> bool:
        return self._is_allowed and _COPIES_OF_LOGITS * logits_bytes > self._free_bytes()

    def project(self, head: nn.Linear, hidden: Tensor, call: Callable[[], Tensor]) -> Tensor:
        """Calls a model's last projection, or puts it off if its logits are too large."""
        logits_bytes = lazy_logits.logits_bytes(head, hidden)
        if self._is_allowed:
            is_large = self.should_slice(logits_bytes)
            put_off = lazy_logits.put_off(head, hidden, self) if is_large else None
            return call() if put_off is None else put_off
        rows = row_math.rows_within(0, head.out_features, 1)
        # The weight's gradient takes as much again as its copy.
        growth = head.weight.nbytes * (1 + head.weight.requires_grad) + 2 * hidden.nbytes
        growth += row_math.slice_bytes(rows, head.out_features, _USUAL_STEPS)
        self._least_bytes = self._least_bytes or self._fixed_bytes() + growth
        logits = call()
        self._logits = StorageWeakRef(logits.untyped_storage()), logits_bytes  # type: ignore[no-untyped-call]
        return logits

    def rows_per_slice(self, rows: int, classes: int, step_count: int, fixed_bytes: int) -> int:
        room = int((self._free_bytes() - fixed_bytes) * _SHARE_FOR_SLICE)
        self._accounts.work.sliced_rows = max(self._accounts.work.sliced_rows, rows)
        return min(row_math.rows_within(room, classes, step_count), _MOST_ROWS, rows)

    def begin_call(self) -> None:
        self._least_bytes, self._logits = 0, None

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
