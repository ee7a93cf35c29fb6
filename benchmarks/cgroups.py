"""Makes a real memory cgroup, inside the one that this process is in. It needs the right to."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def memory_cgroup(limit_bytes: int) -> Iterator[Path]:
    """Yields its folder. Raises `OSError` if it cannot be made."""
    memberships = Path("/proc/self/cgroup").read_text()
    if match := re.search(r"^\d+:memory:(.*)", memberships, re.MULTILINE):
        parent, limit_file = f"/sys/fs/cgroup/memory{match[1]}", "memory.limit_in_bytes"
    else:
        parent, limit_file = f"/sys/fs/cgroup{memberships.split('::')[-1].strip()}", "memory.max"
    folder = Path(parent) / f"memstow-{os.getpid()}-{os.urandom(4).hex()}"
    folder.mkdir()
    try:
        (folder / limit_file).write_text(str(limit_bytes))
        yield folder
    finally:
        # A killed process takes a moment to leave.
        while (folder / "cgroup.procs").read_text():
            time.sleep(0.05)
        folder.rmdir()


def inside(folder: Path, command: list[str]) -> list[str]:
    """The command that runs `command` in a cgroup."""
    return ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', str(folder), *command]
