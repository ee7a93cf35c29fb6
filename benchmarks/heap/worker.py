"""One contender's process: it loads a workload, then runs one turn for each line that it reads."""

import hashlib
import json
import os
import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path


def memory(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def load_turn(name: str) -> Callable[[int], dict[str, object]]:
    import torch

    from benchmarks.workloads import WORKLOADS

    torch.manual_seed(0)
    workload = WORKLOADS[name]
    step = workload.load()

    def turn(number: int) -> dict[str, object]:
        first = number * workload.steps_a_turn
        faults, start = page_faults(), time.perf_counter()
        outputs = [step(first + i) for i in range(workload.steps_a_turn)]
        seconds, faults = time.perf_counter() - start, page_faults() - faults
        digest = hashlib.sha256(b"".join(output.numpy().tobytes() for output in outputs))
        return {"seconds": seconds, "faults": faults, "digest": digest.hexdigest()}

    return turn


def main() -> None:
    name, install_options = sys.argv[1], json.loads(sys.argv[2])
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
        turn = load_turn(name)
    # Restarts the kernel's high-water mark, so that it covers the steps alone.
    Path("/proc/self/clear_refs").write_text("5")
    print(json.dumps({"rss": memory("VmRSS")}), flush=True)
    for number, _ in enumerate(sys.stdin):
        result = turn(number)
        print(json.dumps({**result, "rss": memory("VmRSS"), "peak": memory("VmHWM")}), flush=True)


if __name__ == "__main__":
    main()
