"""Starts one process for each contender, and lets them take turns."""

import contextlib
import ctypes.util
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_SETTLE_SECONDS = 0.03  # OpenMP threads spin for a moment after their last job


@dataclass(frozen=True)
class Contender:
    library: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    install_options: Mapping[str, object] | None = None


CONTENDERS = {
    "glibc": Contender(),
    "jemalloc": Contender("jemalloc"),
    "jemalloc tuned": Contender(
        "jemalloc",
        {"MALLOC_CONF": "thp:always,metadata_thp:auto,dirty_decay_ms:-1,muzzy_decay_ms:-1"},
    ),
    "tcmalloc": Contender("tcmalloc_minimal"),
    "mimalloc": Contender("mimalloc"),
    # Waiting for its turn must not count as being idle.
    "memstow": Contender(install_options={"idle_seconds": 3600}),
}


@dataclass
class Record:
    loaded_rss: int
    turns: list[dict[str, Any]]


def _library_path(name: str) -> str:
    soname = ctypes.util.find_library(name)
    for folder in ("/usr/lib", "/usr/lib64", "/usr/local/lib"):
        for pattern in (f"{soname}", f"*-linux-gnu/{soname}"):
            for path in Path(folder).glob(pattern):
                return str(path)
    raise SystemExit(
        f"lib{name} is missing: apt install libjemalloc2 libtcmalloc-minimal4 libmimalloc2.0"
    )


def _start(workload: str, contender: Contender) -> subprocess.Popen[str]:
    environment = {**os.environ, **contender.environment, "PYTHONHASHSEED": "0"}
    environment.pop("LD_PRELOAD", None)
    if contender.library:
        environment["LD_PRELOAD"] = _library_path(contender.library)
    options = json.dumps(contender.install_options)
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.heap.worker", workload, options],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        cwd=Path(__file__).parents[2],
    )


def _answer(name: str, process: subprocess.Popen[str]) -> dict[str, Any]:
    assert process.stdout is not None
    line = process.stdout.readline()
    if not line:
        raise SystemExit(f"the {name} process ended with status {process.wait()}")
    answer: dict[str, Any] = json.loads(line)
    return answer


def run_contest(
    workload: str,
    contenders: Mapping[str, Contender],
    rounds: int,
    on_turn: Callable[[], None] = lambda: None,
) -> dict[str, Record]:
    """Each round gives every contender one turn, in a new order. All must compute the same bits."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, contender in contenders.items():
            processes[name] = stack.enter_context(_start(workload, contender))
            stack.callback(processes[name].kill)
        records = {name: Record(_answer(name, p)["rss"], []) for name, p in processes.items()}
        for number in range(rounds):
            for name in random.Random(number).sample(list(processes), len(processes)):
                time.sleep(_SETTLE_SECONDS)
                print(file=processes[name].stdin, flush=True)
                records[name].turns.append(_answer(name, processes[name]))
                on_turn()
            digests = {name: record.turns[-1].get("digest") for name, record in records.items()}
            if len(set(digests.values())) > 1:
                raise SystemExit(f"{workload}: results differ in round {number}: {digests}")
    return records
