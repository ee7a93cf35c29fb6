"""Starts one process for each contender, and lets them take turns."""

import contextlib
import ctypes.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memstow.cli._recording import REPORT_VARIABLE, Request

WARM_UP_TURNS = 2
# A contender waits between its turns, and must not release its idle pages meanwhile.
KEEP_IDLE_PAGES = {"idle_seconds": 3600}

_SETTLE_SECONDS = 0.03  # OpenMP threads spin for a moment after their last job


@dataclass(frozen=True)
class Contender:
    """One configuration to compare, which runs in a process of its own."""

    library: str | None = None
    """The allocator library to preload, if any."""
    environment: Mapping[str, str] = field(default_factory=dict)
    install_options: Mapping[str, object] | None = None
    compile_options: Mapping[str, object] | None = None
    """The arguments of torch.compile, and `activation_memory_budget` for its partitioner."""
    is_static: bool = False
    is_recorded: bool = False
    """Whether it is recorded as for a report."""
    is_exact: bool = True
    """Whether its results must equal those of the other exact contenders, bit for bit."""
    convolutions: str | None = None
    """One of worker.ADAPTERS."""
    fit_method: tuple[str, str] | None = None
    """For the workloads of `benchmarks.fit`: how to save memory, and on which device."""


@dataclass
class Record:
    """One contender's RSS with the workload loaded, and its measurements for each turn."""

    loaded_rss: int
    turns: list[dict[str, Any]]


Contest = Mapping[str, Record]
"""The records of one workload, by contender."""


def library_path(name: str) -> str:
    soname = ctypes.util.find_library(name)
    for folder in ("/usr/lib", "/usr/lib64", "/usr/local/lib"):
        for pattern in (f"{soname}", f"*-linux-gnu/{soname}"):
            for path in Path(folder).glob(pattern):
                return str(path)
    raise SystemExit(
        f"lib{name} is missing: apt install libjemalloc2 libtcmalloc-minimal4 libmimalloc2.0"
    )


def _start(workload: str, contender: Contender, cache: str) -> subprocess.Popen[str]:
    environment = {**os.environ, **contender.environment, "PYTHONHASHSEED": "0"}
    environment["TORCHINDUCTOR_CACHE_DIR"] = cache
    environment.pop("LD_PRELOAD", None)
    if contender.is_recorded:
        environment[REPORT_VARIABLE] = json.dumps(Request(None, None, []))
    if contender.library:
        environment["LD_PRELOAD"] = library_path(contender.library)
    options = json.dumps(
        [
            contender.install_options,
            contender.fit_method,
            contender.compile_options,
            contender.is_static,
            contender.convolutions,
        ]
    )
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.worker", workload, options],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        cwd=Path(__file__).parents[1],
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
    """Runs a workload in rounds, each of which gives every contender a turn in a new order."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, contender in contenders.items():
            cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            processes[name] = stack.enter_context(_start(workload, contender, cache))
            stack.callback(processes[name].kill)
        records = {name: Record(_answer(name, p)["rss"], []) for name, p in processes.items()}
        for number in range(rounds):
            for name in random.Random(number).sample(list(processes), len(processes)):
                time.sleep(_SETTLE_SECONDS)
                print(file=processes[name].stdin, flush=True)
                records[name].turns.append(_answer(name, processes[name]))
                on_turn()
            exact = [name for name, contender in contenders.items() if contender.is_exact]
            digests = {name: records[name].turns[-1].get("digest") for name in exact}
            if len(set(digests.values())) > 1:
                raise SystemExit(f"{workload}: results differ in round {number}: {digests}")
    return records
