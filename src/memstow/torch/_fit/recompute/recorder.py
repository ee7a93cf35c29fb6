"""One job's handle on the recorder, which is C++: see csrc/hooks/recorder/ and csrc/tape/."""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from ctypes import c_double, c_int32, c_int64

from torch import Tensor

from memstow.torch._device import TorchDevice
from memstow.torch._hooks.library import load_library
from memstow.torch._hooks.recorder_library import check, library

IDLE, WATCH, RECORD = range(3)
DIFFERS, LOST = 1, 2
NO_TRIPWIRE = 2**63 - 1

REASONS = (
    "",
    "a raw kernel touched it",
    "its kernel may not repeat its bits",
    "its kernel takes no generator",
    "it was sent or received",
    "another stream used it",
    "NumPy or another process can write to its input",
    "it once came back with other bits",
    "its op cannot be recorded",
    "it was filled by a raw kernel, or in pieces",
)
"""Why a tensor is kept, by the numbers of `Reason` in csrc/tape/tape.h."""


class Panel(ctypes.Structure):
    """Memory that Python and the recorder share. csrc/hooks/recorder/job.h explains each field."""

    _fields_ = (
        *((name, c_int64) for name in ("mode", "limit", "tripwire", "is_soft", "is_paged")),
        *((name, c_int64) for name in ("is_in_backward", "is_in_update", "place", "movable_bytes")),
        ("offload_seconds_per_byte", c_double),
        *((name, c_int64) for name in ("snapshot", "least_dropped_bytes", "most_pinned_bytes")),
        *((name, c_int64) for name in ("slots", "unpacks", "dropped_bytes")),
        *((name, c_int64) for name in ("largest_saved_bytes", "is_exhausted", "fault")),
        ("extra_seconds", c_double),
        *((name, c_int64) for name in ("peak_bytes", "activations_at_peak", "movable_at_peak")),
        ("progress_at_peak", c_double),
        *((name, c_int64) for name in ("bytes_read", "bytes_written")),
        ("copy_seconds", c_double),
        ("is_host_full", c_int64),
    )


def _close(close_job: Callable[[int], None], handle: int, _offload: object) -> None:
    close_job(handle)


class Recorder:
    """`offload` frees that many bytes of `panel.movable_bytes`. It may be called inside any op."""

    def __init__(self, device: TorchDevice, offload: Callable[[int], None]) -> None:
        self._library = library()
        is_cpu = device.device.type == "cpu"
        set_gate = load_library().memstow_set_gate if is_cpu else None
        self._handle = self._library.memstow_open_job(
            str(device.device).encode(), *device.live_bytes_reader(), set_gate
        )
        self.panel = Panel.from_address(self._library.memstow_panel(self._handle))
        self._library.memstow_set_offload(self._handle, offload)
        close = self._library.memstow_close_job
        weakref.finalize(self, _close, close, self._handle, offload).atexit = False
        self._notes = (c_int32 * 3 * 64)()

    def enter(self, *, sees_ops: bool) -> None:
        """Makes this the job of the calling thread."""
        self._library.memstow_enter(self._handle, sees_ops)

    def trim(self, *, begins_pass: bool = False) -> None:
        """Forgets what no backward pass can need."""
        self._library.memstow_trim(self._handle, begins_pass)

    def cut(self) -> None:
        """Makes sure that nothing is recomputed through the tensors that the program holds now."""
        self._library.memstow_cut(self._handle)

    def finish_checks(self) -> None:
        """Reads an accelerator's checks of recomputed tensors into `panel.fault`."""
        check(self._library.memstow_finish_checks(self._handle))

    def droppable_bytes(self) -> int:
        return int(self._library.memstow_droppable_bytes(self._handle))

    def note_weights(self, weights: Iterable[Tensor], *, are_borrowed: bool = False) -> None:
        """A borrowed weight is freed after its forward pass, and is back for its backward pass."""
        for weight in weights:
            self._library.memstow_note_weight(self._handle, weight._cdata, are_borrowed)

    def adopt(self, tensor: Tensor) -> None:
        """Lets the pager offload a tensor that it has not seen being made."""
        if self.panel.is_paged:
            self._library.memstow_adopt(self._handle, tensor._cdata)

    def stand_by(self) -> None:
        """Makes this the job for its device's ops, on threads that have not entered another."""
        self._library.memstow_stand_by(self._handle)

    def make_room(self, nbytes: int) -> None:
        check(self._library.memstow_make_room(self._handle, nbytes))

    def bring_back(self) -> None:
        check(self._library.memstow_bring_back(self._handle))

    def offloaded_bytes(self, tensor: Tensor | None = None) -> int:
        """What an accelerator's pager has offloaded of one tensor's storage, or of all."""
        address = None if tensor is None else tensor._cdata
        return int(self._library.memstow_offloaded_bytes(self._handle, address))

    def pinned_bytes(self) -> int:
        return int(self._library.memstow_pinned_bytes(self._handle))

    def take_notes(self) -> list[tuple[int, int, str]]:
        """For each module's number: how often it was recomputed, and why a tensor was kept."""
        take = self._library.memstow_take_notes
        while (count := take(self._handle, self._notes, len(self._notes))) > len(self._notes):
            self._notes = (c_int32 * 3 * (2 * count))()
        return [(number, times, REASONS[why]) for number, times, why in self._notes[:count]]

    def snapshot(self, tensor: Tensor) -> Tensor:
        if not self._library.memstow_has_write_barrier():
            tensor = tensor.clone()
        self.panel.snapshot = tensor._cdata
        return tensor

    def take(self, saved: Tensor) -> bool:
        return bool(self._library.memstow_take_snapshot(self._handle, saved._cdata))
