"""One contender's process: it loads a workload, then runs one turn for each line that it reads."""

import dataclasses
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


def _channels_last(model: Any) -> Any:
    import torch

    return model.to(memory_format=torch.channels_last)


def _tuned(model: Any) -> Any:
    import memstow

    return memstow.tune_convs(model, registry=memstow.Registry(progress=False))


ADAPTERS = {"channels-last": _channels_last, "tuned": _tuned}


def load_turn(
    name: str, compile_options: dict[str, Any] | None, is_static: bool, convolutions: str | None
) -> Callable[[int], dict[str, object]]:
    import torch

    import memstow
    from benchmarks.workloads import WORKLOADS

    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    torch.manual_seed(0)
    workload = WORKLOADS[name]
    adapters = [ADAPTERS[convolutions]] if convolutions else []
    step = workload.load(compiler(compile_options), *adapters)
    static = memstow.static(step) if is_static else None

    def measure(index: int) -> dict[str, Any]:
        memstow.reset_peak()
        before, start = memstow.stats(), time.perf_counter()
        output = (static or step)(index)
        seconds, after = time.perf_counter() - start, memstow.stats()
        return {
            "output": output.numpy().tobytes(),
            "seconds": seconds,
            "live_peak": after.peak_live_bytes - before.live_bytes,
            "device_calls": after.device_calls - before.device_calls,
            "page_moves": after.page_moves - before.page_moves,
            "hit_rate": static.stats().hit_rate if static else 0,
        }

    def turn(number: int) -> dict[str, object]:
        first, faults = number * workload.steps_a_turn, page_faults()
        steps = [measure(first + index) for index in range(workload.steps_a_turn)]
        columns = {key: [each[key] for each in steps] for key in steps[0]}
        return {
            **{key: sum(columns[key]) for key in ("seconds", "device_calls", "page_moves")},
            "faults": page_faults() - faults,
            "first_seconds": columns["seconds"][0],
            "live_peak": max(columns["live_peak"]),
            "hit_rates": columns["hit_rate"],
            "static": dataclasses.asdict(static.stats()) if static else None,
            "digest": hashlib.sha256(b"".join(columns["output"])).hexdigest(),
        }

    return turn


def main() -> None:
    name, (install_options, fit_method, *options) = sys.argv[1], json.loads(sys.argv[2])
    if (library := os.environ.get("LD_PRELOAD")) and (
        os.path.realpath(library) not in Path("/proc/self/maps").read_text()
    ):
        raise SystemExit(f"{library} was not loaded")
    is_numpy = name.startswith("numpy: ")
    if install_options is not None:
        import memstow

        (memstow.numpy.install if is_numpy else memstow.install)(**install_options)
    if "MEMSTOW_RUN_REPORT" in os.environ:
        from memstow.cli._recording import Recording

        Recording().watch_torch(has_budget=False)
    if is_numpy:
        from benchmarks.arrays.workloads import load_turn as load_array_turn

        turn = load_array_turn(name.removeprefix("numpy: "))
    elif fit_method:
        from benchmarks.fit.workloads import load_turn as load_fit_turn

        turn = load_fit_turn(name.removeprefix("fit: "), *fit_method)
    elif name == "small tensors":
        from benchmarks.heap.small_tensors import load_turn as load_small_turn

        turn = load_small_turn()
    else:
        turn = load_turn(name, *options)
    # Restarts the kernel's high-water mark, so that it covers the steps alone.
    Path("/proc/self/clear_refs").write_text("5")
    print(json.dumps({"rss": memory("VmRSS")}), flush=True)
    for number, _ in enumerate(sys.stdin):
        result = turn(number)
        print(json.dumps({**result, "rss": memory("VmRSS"), "peak": memory("VmHWM")}), flush=True)


if __name__ == "__main__":
    main()
