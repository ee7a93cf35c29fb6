"""Chooses and checks the folders to which tensors can be offloaded."""

import os
from pathlib import Path

from memstow._errors import ArgumentError
from memstow._text import printable
from memstow.torch._hooks.build import cache_folder

_MEMORY_FILESYSTEMS = frozenset({"tmpfs", "ramfs", "devtmpfs", "hugetlbfs"})
_MEMORY_DISKS = "/dev/zram", "/dev/ram"


def _is_in_memory(folder: Path) -> bool:
    """Whether a folder's files are kept in memory, so that moving tensors there would save none."""
    number = folder.stat().st_dev
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        before, _, after = line.partition(" - ")
        if before.split()[2] == f"{os.major(number)}:{os.minor(number)}":
            kind, source = after.split(" ")[:2]
            return kind in _MEMORY_FILESYSTEMS or source.startswith(_MEMORY_DISKS)
    return False


def _objection_to(folder: Path) -> str | None:
    """Why tensors cannot be kept in this folder, or None if it can."""
    if not folder.is_dir():
        return "is not a folder" if folder.exists() else "does not exist"
    if _is_in_memory(folder):
        return "is itself in memory (tmpfs), so keeping tensors there would save nothing"
    return None if os.access(folder, os.W_OK | os.X_OK) else "cannot be written to"


def check_folder(folder: Path) -> None:
    if reason := _objection_to(folder):
        raise ArgumentError(printable(f"the folder for offload, {folder}, {reason}"))


def usual_folders() -> list[Path]:
    """The folders on a disk among those where programs commonly put large temporary files."""
    names = [
        os.environ.get("TMPDIR"),
        "/var/tmp",
        "/tmp",
        cache_folder(),
        cache_folder().parent,
        ".",
    ]
    folders = dict.fromkeys(Path(name).absolute() for name in names if name)
    return [folder for folder in folders if _objection_to(folder) is None]
