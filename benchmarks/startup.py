"""Times the first calls of deep models: under the backend, block by block, and under peers."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from benchmarks.terminal import MiB, describe_machine, table

DEEP, SMOLLM2 = "40-layer Llama", "SmolLM2-135M"
LENGTHS = {DEEP: (128, 160, 192, 96, 384, 256), SMOLLM2: (256, 192, 512)}
EAGER, AOT_EAGER, MIN, AGAIN, BLOCKS = "eager", "aot_eager", "min", "min, next process", "blocks"
METHODS = {DEEP: (EAGER, AOT_EAGER, MIN, AGAIN), SMOLLM2: (EAGER, BLOCKS)}


def make_step(name: str, method: str) -> Callable[[int], None]:
    import torch
    import transformers

    import memstow
    from benchmarks.fit.workloads import WORKLOADS

    memstow.install()
    torch.manual_seed(0)
    deep = transformers.LlamaConfig(
        vocab_size=2000,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=40,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(deep) if name == DEEP else WORKLOADS[SMOLLM2].make()

    def loss_of(tokens: torch.Tensor) -> Any:
        return model(input_ids=tokens, labels=tokens).loss

    compiled = loss_of
    if method == BLOCKS:
        memstow.fit(model, budget="4GiB", compile=True)
    elif method == AOT_EAGER:
        compiled = torch.compile(loss_of, backend="aot_eager")
    elif method != EAGER:
        compiled = torch.compile(loss_of, backend="memstow", options={"budget": "min"})

    def step(length: int) -> None:
        rows = 4 if name == DEEP else 2
        compiled(torch.randint(3, model.config.vocab_size, (rows, length))).backward()
        model.zero_grad()

    return step


def time_calls(name: str, method: str) -> None:
    import memstow

    step, calls = make_step(name, method), []
    for length in LENGTHS[name]:
        memstow.reset_peak()
        start_bytes, start = memstow.stats().live_bytes, time.perf_counter()
        step(length)
        seconds = time.perf_counter() - start
        calls.append([seconds, (memstow.stats().peak_live_bytes - start_bytes) / MiB])
    print(json.dumps(calls))


def row(name: str, method: str, cache: str) -> list[str]:
    command = sys.executable, "-m", "benchmarks.startup", "--child", name, method
    environment = os.environ | {"MEMSTOW_CACHE_DIR": cache}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    calls = json.loads(output.splitlines()[-1])
    return [method, *(f"{seconds:.1f} s, {peak:,.0f} MiB" for seconds, peak in calls)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        time_calls(*options.child)
        return
    print(f"{describe_machine()}, torch {version('torch')}")
    with tempfile.TemporaryDirectory() as cache:
        for name in options.models:
            rows = [row(name, method, cache) for method in METHODS[name]]
            header = ["Method", *(f"Length {length}" for length in LENGTHS[name])]
            print(table(f"{name}: each call's time and peak", header, rows), flush=True)


if __name__ == "__main__":
    main()
