"""One contender's process: it loads a workload, then runs one turn for each line that it reads."""

import hashlib
import json
import os
import re
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def memory(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def compiler(options: dict[str, Any] | None) -> Callable[[Any], Any]:
    if options is None:
        return lambda model: model
    import torch._functorch.config

    torch._functorch.config.activation_memory_budget = options.pop("activation_memory_budget", 1)
    return partial(torch.compile, **options)


def load_turn(
    name: str, compile_options: dict[str, Any] | None
) -> Callable[[int], dict[str, object]]:
    import torch

    import memstow
    from benchmarks.workloads import WORKLOADS

    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    torch.manual_seed(0)
    workload = WORKLOADS[name]
    step = workload.load(compiler(compile_options))

    def turn(number: int) -> dict[str, object]:
        first = number * workload.steps_a_turn
        outputs, seconds, live_peaks = [], [], []
        faults = page_faults()
        for index in range(first, first + workload.steps_a_turn):
            memstow.reset_peak()
            live, start = memstow.stats().live_bytes, time.perf_counter()
            outputs.append(step(index))
            seconds.append(time.perf_counter() - start)
            live_peaks.append(memstow.stats().peak_live_bytes - live)
        faults = page_faults() - faults
        digest = hashlib.sha256(b"".join(output.numpy().tobytes() for output in outputs))
        return {
            "seconds": sum(seconds),
            "first_seconds": seconds[0],
            "faults": faults,
            "live_peak": max(live_peaks),
            "digest": digest.hexdigest(),
        }

    return turn


def main() -> None:
    name, (install_options, compile_options) = sys.argv[1], json.loads(sys.argv[2])
    if (library := os.environ.get("LD_PRELOAD")) and (
        os.path.realpath(library) not in Path("/proc/self/maps").read_text()
    ):
        raise SystemExit(f"{library} was not loaded")
    if install_options is not None:
        import memstow

        memstow.install(**install_options)
    if name == "small tensors":
        from benchmarks.heap.small_tensors import load_turn as load_small_turn

        turn = load_small_turn()
    else:
        turn = load_turn(name, compile_options)
    # Restarts the kernel's high-water mark, so that it covers the steps alone.
    Path("/proc/self/clear_refs").write_text("5")
    print(json.dumps({"rss": memory("VmRSS")}), flush=True)
    for number, _ in enumerate(sys.stdin):
        result = turn(number)
        print(json.dumps({**result, "rss": memory("VmRSS"), "peak": memory("VmHWM")}), flush=True)


if __name__ == "__main__":
    main()
