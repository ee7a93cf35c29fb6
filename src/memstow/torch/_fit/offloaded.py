"""Splits what a job has offloaded by category."""

from collections.abc import Callable, Iterable

from torch import Tensor

from memstow._categories import ACTIVATIONS, GRADIENTS, OTHER, STATE, WEIGHTS
from memstow.torch._fit.offload.paging import Paging

# The split walks over all parameters, so a total that is this close to the last one reuses it.
_SAME_TOTAL = 1 / 64


class Offloaded:
    def __init__(
        self,
        paging: Paging,
        weights: Callable[[], Iterable[Tensor]],
        state: Callable[[], Iterable[Tensor]],
    ) -> None:
        self._paging, self._weights, self._state = paging, weights, state
        self._split: dict[str, int] = {}
        self._other_bytes = 0

    def by_category(self, *, has_activations: bool, may_be_rough: bool = False) -> dict[str, int]:
        if not (total := self._paging.offloaded_bytes()):
            return {}
        if may_be_rough and abs(total - sum(self._split.values())) <= _SAME_TOTAL * total:
            return self._split
        count, weights = self._paging.offloaded_bytes_of, list(self._weights())
        split = {
            WEIGHTS: count(weights),
            GRADIENTS: count(each.grad for each in weights if each.is_leaf),
            STATE: count(self._state()),
        }
        rest = max(0, total - sum(split.values()))
        self._other_bytes = min(self._other_bytes, rest) if has_activations else rest
        split |= {OTHER: self._other_bytes, ACTIVATIONS: rest - self._other_bytes}
        self._split = {category: nbytes for category, nbytes in split.items() if nbytes}
        return self._split
