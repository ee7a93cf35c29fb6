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


def build() -> None:
    from memstow.torch._build import compiler_flags, find_compiler, find_torch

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
        cases = {}
        for count, threads in ((1, "1 thread"), (4, "4 threads")):
            cases[f"allocator, {threads}"] = native(count, 500_000, _WINDOW, False)
            cases[f"at::empty, {threads}"] = native(count, 100_000, _WINDOW, True)
            cases[f"torch.empty, {threads}"] = from_python(count, 20_000 // count)
        return {"nanoseconds": cases}

    return turn
