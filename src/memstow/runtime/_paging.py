"""Holds main memory's tensors and arrays to a limit, through the pager in csrc/offload/."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from memstow import _core
from memstow._errors import FileError
from memstow._text import printable

_MESSAGES = (
    "cannot offload tensors to {folder}: {cause}. No tensor was lost. Free some disk space, or "
    "name another folder with `offload`",
    "cannot read an offloaded tensor back from {folder}, or from the file that it was loaded from: "
    "{cause}. The disk is failing, or that file has been cut short",
    "the disk of {folder} has failed to keep what was written to it: {cause}. Offloaded tensors "
    "may have lost values, so resume from a checkpoint, with another folder for `offload`",
    "cannot offload tensors, since something could write to them while they move: a thread that "
    "has been in one system call for many seconds, io_uring, Linux AIO, or a device with "
    "pinned pages. No tensor was lost. With `offload=None` (--offload none), the budget does "
    "without offloading",
    "cannot offload more tensors, since the process would run out of mappings. No tensor was "
    "lost. Raise vm.max_map_count",
)
"""By the numbers of `DiskError::Kind`."""


class _Terms(NamedTuple):
    limit_bytes: int | None
    is_soft: bool
    folders: list[bytes]


_held: dict[int, _Terms] = {}
"""The terms of each `Limit` that is alive. The last are in force."""


class Limit:
    """One claim on the pager. The latest that was set holds, until it ends."""

    def __init__(self, folders: Sequence[Path], *, is_soft: bool) -> None:
        self._folders, self._is_soft = list(map(os.fsencode, folders)), is_soft
        weakref.finalize(self, _end, id(self), brings_back=False).atexit = False

    def set(self, limit_bytes: int | None) -> None:
        """With None, the limit is what the machine or container has room for."""
        _held.pop(id(self), None)
        terms = _held[id(self)] = _Terms(limit_bytes, self._is_soft, self._folders)
        _core.start_paging(*terms, sharers())

    def end(self) -> None:
        """If no other limit holds, what is offloaded comes back as far as there is room."""
        _end(id(self), brings_back=True)


def _end(key: int, *, brings_back: bool) -> None:
    if _held.pop(key, None) is None:
        return
    if others := list(_held.values()):
        _core.start_paging(*others[-1], sharers())
    else:
        _core.stop_paging(brings_back)


def sharers() -> int:
    """The ranks of a distributed job on this machine, which draw on the same free memory."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(ranks)) if ranks.isdecimal() else 1


def take_disk_error() -> FileError | None:
    """What has kept the pager from working. It tries again once this has been taken."""
    if (error := _core.take_disk_error()) is None:
        return None
    folder, cause = printable(os.fsdecode(error.folder)), os.strerror(error.number)
    return FileError(error.number, _MESSAGES[error.kind].format(folder=folder, cause=cause))
