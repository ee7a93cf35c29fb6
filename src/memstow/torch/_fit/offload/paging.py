"""One job's use of its device's pager, which can offload any tensor there."""

from abc import ABC, abstractmethod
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


class Paging(ABC):
    def __init__(self) -> None:
        self._taken = self._traffic_so_far()

    @abstractmethod
    def hold(self, unpaged_bytes: int = 0) -> None:
        """Makes this job's limit the one in force. `unpaged_bytes` count, unknown to the pager."""

    @abstractmethod
    def end(self) -> None:
        """Brings back what is offloaded, as far as there is room."""

    @abstractmethod
    def make_room(self, nbytes: int = 0) -> None:
        """Offloads until so many more bytes fit."""

    @abstractmethod
    def offloaded_bytes(self) -> int: ...

    @abstractmethod
    def offloaded_bytes_of(self, tensors: Iterable[Tensor | None]) -> int: ...

    @abstractmethod
    def _traffic_so_far(self) -> Traffic: ...

    def take_traffic(self) -> Traffic:
        """What the pager has done since the last call."""
        earlier, now = self._taken, self._traffic_so_far()
        self._taken = now
        # A forked child counts from zero.
        return Traffic(
            max(0, now.bytes_read - earlier.bytes_read),
            max(0, now.bytes_written - earlier.bytes_written),
            max(0.0, now.seconds - earlier.seconds),
        )

    def has_failed(self) -> bool:
        return False

    def raise_if_failed(self) -> None:  # noqa: B027
        """Raises what has gone wrong since the last call."""


class HostPaging(Paging):
    """Moves main memory's pages to files."""

    def __init__(self, budget: int | str, folders: Sequence[Path]) -> None:
        self._budget = budget
        self._limit = Limit(folders, is_soft=budget == MIN)
        self._error: FileError | None = None
        self.hold()
        super().__init__()

    def hold(self, unpaged_bytes: int = 0) -> None:
        is_number = isinstance(self._budget, int)
        self._limit.set(max(0, int(self._budget) - unpaged_bytes) if is_number else None)

    def end(self) -> None:
        self._limit.end()

    def make_room(self, nbytes: int = 0) -> None:
        _core.make_room(nbytes)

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

    def _traffic_so_far(self) -> Traffic:
        figures = _core.paging_figures()
        return Traffic(figures.bytes_read, figures.bytes_written, figures.seconds)

    def has_failed(self) -> bool:
        self._error = self._error or take_disk_error()
        return self._error is not None

    def raise_if_failed(self) -> None:
        if self.has_failed():
            error, self._error = self._error, None
            assert error is not None
            raise error from None
