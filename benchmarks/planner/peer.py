"""Runs one of omnimalloc's allocators in a process of its own, as it may overrun or fill memory."""

import resource
import subprocess
import sys
import time
from pathlib import Path

import memstow

_ADDRESS_LIMIT = 8 * 2**30
_MOST_SECONDS = 60


def best_result(path: Path) -> tuple[int, float]:
    """(height, seconds) of the better of its two strongest allocators; the faster on a tie."""
    results = []
    for allocator in ("omni", "supermalloc"):
        command = [sys.executable, "-m", __name__, allocator, str(path)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_MOST_SECONDS, check=True)
        except subprocess.SubprocessError:
            if allocator == "omni":
                raise
        else:
            height, seconds = done.stdout.split()
            results.append((int(height), float(seconds)))
    return min(results)


def main(allocator_name: str, path: str) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_LIMIT, _ADDRESS_LIMIT))
    from omnimalloc import Allocation
    from omnimalloc.allocators import OmniAllocator, SupermallocAllocator

    trace = memstow.load(path)
    assert isinstance(trace, memstow.Trace)
    allocations = tuple(Allocation(i, *buffer[:3]) for i, buffer in enumerate(trace.buffers))
    start = time.perf_counter()
    if allocator_name == "omni":
        placed = OmniAllocator().allocate(allocations)
    else:
        placed = SupermallocAllocator(timeout=10, num_threads=8).allocate(allocations)
    seconds = time.perf_counter() - start
    print(max(each.size + (each.offset or 0) for each in placed), seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
