"""One job's use of the pager, which can offload any tensor in main memory."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from memstow import _core
from memstow._errors import FileError
from memstow.runtime._paging import Limit, take_disk_error
from memstow.torch._fit.settings import MIN, Settings
from memstow.torch._internals import address_of
from memstow.torch._offload_folders import usual_folders
from memstow.torch._tensors import parts_of


class Traffic(NamedTuple):
    bytes_read: int = 0
    bytes_written: int = 0
    seconds: float = 0.0
    """How long the program waited."""


def folders_for(settings: Settings) -> list[Path]:
    if settings.offload is None:
        return []
    return [settings.offload] if isinstance(settings.offload, Path) else usual_folders()


class Paging:
    def __init__(self, budget: int | str, folders: Sequence[Path]) -> None:
        self._budget = budget
        self._limit = Limit(folders, is_soft=budget == MIN)
        self._error: FileError | None = None
        self.hold()
        self._taken = Traffic()
        self.take_traffic()

    def hold(self, unpaged_bytes: int = 0) -> None:
        """`unpaged_bytes` are of tensors that count against the budget, unknown to the pager."""
        is_number = isinstance(self._budget, int)
        self._limit.set(max(0, int(self._budget) - unpaged_bytes) if is_number else None)

    def end(self) -> None:
        self._limit.end()

    def make_room(self) -> None:
        """Offloads whatever is over the limit."""
        _core.make_room(0)

    def limit_bytes(self) -> int:
        return _core.paging_figures().limit_bytes

    def offloaded_bytes(self) -> int:
        return _core.paging_figures().offloaded_bytes

    def peak_total_bytes(self) -> int:
        """The most that resident and offloaded tensors have taken together."""
        return _core.paging_figures().peak_total_bytes

    def offloaded_bytes_of(self, tensors: Iterable[Tensor | None]) -> int:
        parts = (part for tensor in tensors for part in parts_of(tensor) if part.is_cpu)
        spans = {address_of(part): part.untyped_storage().nbytes() for part in parts}
        return _core.offloaded_bytes_in(list(spans.items()))

    def take_traffic(self) -> Traffic:
        """What the pager has done since the last call."""
        figures, earlier = _core.paging_figures(), self._taken
        now = self._taken = Traffic(figures.bytes_read, figures.bytes_written, figures.seconds)
        # A forked child counts from zero.
        return Traffic(
            max(0, now.bytes_read - earlier.bytes_read),
            max(0, now.bytes_written - earlier.bytes_written),
            max(0.0, now.seconds - earlier.seconds),
        )

    def has_failed(self) -> bool:
        self._error = self._error or take_disk_error()
        return self._error is not None

    def raise_if_failed(self) -> None:
        if self.has_failed():
            error, self._error = self._error, None
            assert error is not None
            raise error from None
