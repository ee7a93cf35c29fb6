"""One job's use of an accelerator's pager, which moves storages to pinned main memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from memstow.runtime._devices import memory_info
from memstow.runtime._paging import sharers
from memstow.torch._fit.offload.paging import Paging, Traffic
from memstow.torch._fit.recompute.recorder import Recorder
from memstow.torch._tensors import parts_of

# Pinned pages can be neither swapped nor taken back, so the host keeps this share of its memory.
_SHARE_LEFT_TO_HOST = 1 / 8


class DevicePaging(Paging):
    def __init__(self, device: torch.device, recorder: Recorder) -> None:
        self._device, self._recorder, self._panel = device, recorder, recorder.panel
        self._pinned_bytes = -1
        super().__init__()

    def hold(self, unpaged_bytes: int = 0) -> None:
        self._recorder.stand_by()
        pinned_bytes = self._recorder.pinned_bytes()
        if pinned_bytes != self._pinned_bytes or self._panel.is_host_full:
            free_bytes, total_bytes = memory_info("cpu")
            spare_bytes = max(0, free_bytes - int(total_bytes * _SHARE_LEFT_TO_HOST))
            self._panel.most_pinned_bytes = pinned_bytes + spare_bytes // sharers()
            self._pinned_bytes = pinned_bytes

    def end(self) -> None:
        self._recorder.bring_back()

    def make_room(self, nbytes: int = 0) -> None:
        self._recorder.make_room(nbytes)

    def offloaded_bytes(self) -> int:
        return self._recorder.offloaded_bytes()

    def offloaded_bytes_of(self, tensors: Iterable[Tensor | None]) -> int:
        parts = (part for each in tensors for part in parts_of(each) if part.device == self._device)
        by_storage = {part.untyped_storage()._cdata: part for part in parts}
        return sum(map(self._recorder.offloaded_bytes, by_storage.values()))

    def _traffic_so_far(self) -> Traffic:
        return Traffic(self._panel.bytes_read, self._panel.bytes_written, self._panel.copy_seconds)
