"""Counts what a job has offloaded and fetched: by category, in bytes and in seconds."""

from memstow._categories import ACTIVATIONS, GRADIENTS, OTHER, STATE, WEIGHTS
from memstow.torch._fit.budget.accounts import Accounts
from memstow.torch._fit.offload.offloader import Offloader
from memstow.torch._fit.offload.paging import Paging

# The split walks over all parameters, so a total that is this close to the last one reuses it.
_SAME_TOTAL = 1 / 64


class TrafficLog:
    def __init__(self, paging: Paging | None, offloader: Offloader, accounts: Accounts) -> None:
        self._paging, self._offloader, self._accounts = paging, offloader, accounts
        self._split: dict[str, int] = {}
        self._other_bytes = 0
        self.has_paged = False
        """Whether the pager has had to work in this job."""
        self.paging_seconds = 0.0

    def note(self, *, has_activations: bool = False, may_be_rough: bool = False) -> None:
        """Adds what has happened since the last call to the step's figures."""
        work = self._accounts.work
        if self._paging is None:
            work.offloaded = {STATE: nbytes} if (nbytes := self._offloader.offloaded_bytes) else {}
            return
        traffic, total = self._paging.take_traffic(), self._paging.offloaded_bytes()
        self.has_paged |= bool(traffic.bytes_written or total)
        self.paging_seconds += traffic.seconds
        work.bytes_read += traffic.bytes_read
        work.bytes_written += traffic.bytes_written
        work.extra_seconds += traffic.seconds
        if total > sum(work.offloaded.values()):
            is_same = may_be_rough and abs(total - sum(self._split.values())) <= _SAME_TOTAL * total
            work.note_offloaded(self._split if is_same else self.paged_out(has_activations))

    def paged_out(self, has_activations: bool) -> dict[str, int]:
        """What the pager has offloaded now, by category."""
        if self._paging is None or not (total := self._paging.offloaded_bytes()):
            return {}
        count, weights = self._paging.offloaded_bytes_of, list(self._accounts.weights())
        split = {
            WEIGHTS: count(weights),
            GRADIENTS: count(each.grad for each in weights if each.is_leaf),
            STATE: count(self._offloader.tensors()),
        }
        rest = max(0, total - sum(split.values()))
        self._other_bytes = min(self._other_bytes, rest) if has_activations else rest
        split |= {OTHER: self._other_bytes, ACTIVATIONS: rest - self._other_bytes}
        self._split = {category: nbytes for category, nbytes in split.items() if nbytes}
        return self._split
