"""Follows the tensors that a sliced loss would not need, to predict the peak without them."""

from collections.abc import Callable

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


class WholeLogits:
    def __init__(self) -> None:
        self._storages: dict[StorageWeakRef, int] = {}
        self._ceiling: int | None = None
        self._stretches_left = 0

    def made_by(self, project: Callable[[], Tensor], sliced_peak: int) -> Tensor:
        """Runs the last projection. Until its backward pass, a sliced loss would have this peak."""
        # A block's trial projects a second time, while the first logits are live.
        self._ceiling, self._stretches_left = self._ceiling or sliced_peak, 0
        logits = project()
        if logits.requires_grad:
            logits.register_hook(self._end_soon)  # type: ignore[no-untyped-call]
        self.follow(logits)
        return logits

    def follow(self, logits: Tensor) -> None:
        """Takes a tensor that was made from the logits, and that the program may keep."""
        if self._ceiling is not None:
            storage = logits.untyped_storage()
            self._storages[StorageWeakRef(storage)] = storage.nbytes()  # type: ignore[no-untyped-call]

    def without(self, peak_bytes: int) -> int:
        """What the peak of a stretch that has just ended would have been with a sliced loss."""
        self._storages = {each: size for each, size in self._storages.items() if not each.expired()}  # type: ignore[no-untyped-call]
        if (ceiling := self._ceiling) is None:
            return peak_bytes - sum(self._storages.values())
        self._stretches_left -= 1
        if not self._stretches_left:
            self.end()
        return min(peak_bytes, ceiling)

    def end(self) -> None:
        self._ceiling = None

    def _end_soon(self, _: Tensor) -> None:
        # The loss's backward pass is still being measured, and the projection's comes next.
        self._stretches_left = 2
