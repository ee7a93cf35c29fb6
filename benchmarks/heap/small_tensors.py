"""The cost of allocating and freeing one small tensor, from C++ and from Python."""

import ctypes
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".cpp")
_LIBRARY = Path(__file__).parents[2] / "build" / "small_tensors.so"
_WINDOW = 64

CASES = [(level, n) for level in ("allocator", "at::empty", "torch.empty") for n in (1, 4)]


def build() -> None:
    from memstow.torch._hooks.build import compiler_flags, find_compiler, find_torch

    _LIBRARY.parent.mkdir(exist_ok=True)
    compiler, flags = find_compiler() or ["c++"], compiler_flags(find_torch())
    subprocess.run([*compiler, _SOURCE, *flags, "-ltorch_cpu", "-o", _LIBRARY], check=True)


def load_turn() -> Callable[[int], dict[str, object]]:
    import torch

    native = ctypes.CDLL(str(_LIBRARY)).nanoseconds_a_pair
    native.restype = ctypes.c_double

    def churn(steps: int) -> None:
        sizes = [(1 << step % 14) + step % 7 for step in range(steps)]
        live = [torch.empty(1)] * _WINDOW
        for step, size in enumerate(sizes):
            live[step % _WINDOW] = torch.empty(size)

    def from_python(thread_count: int, steps: int) -> float:
        threads = [threading.Thread(target=churn, args=(steps,)) for _ in range(thread_count)]
        start = time.perf_counter_ns()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return (time.perf_counter_ns() - start) / steps

    def turn(number: int) -> dict[str, object]:
        # Each turn runs one short case, so that the machine's load is alike for all contenders.
        level, thread_count = CASES[number % len(CASES)]
        if level == "torch.empty":
            return {"nanoseconds": from_python(thread_count, 10_000 // thread_count**2)}
        whole_tensors = level == "at::empty"
        steps = (80_000 if whole_tensors else 400_000) // thread_count
        return {"nanoseconds": native(thread_count, steps, _WINDOW, whole_tensors)}

    return turn
