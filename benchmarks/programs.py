"""Runs the example programs whole under glibc, tcmalloc and `memstow run`. Prints a table."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.contest import library_path
from benchmarks.terminal import MiB, describe_machine, table

PROGRAMS = ("finetune", "embedding_service", "transcribe", "generate")
ALLOCATORS = ("glibc", "tcmalloc", "memstow")
_SAMPLE_SECONDS = 0.05


class Outcome(NamedTuple):
    peak_bytes: int
    seconds: float
    result: str


def pss_of_tree(pid: int) -> int:
    """Shared pages are divided among those that share them, so a tree's figures add up."""
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def run_once(program: str, allocator: str) -> Outcome:
    prefix = ["-m", "memstow", "run"] if allocator == "memstow" else []
    preload = library_path("tcmalloc_minimal") if allocator == "tcmalloc" else ""
    command = [
        sys.executable,
        *prefix,
        str(Path(__file__).parents[1] / "examples" / f"{program}.py"),
    ]
    with tempfile.TemporaryFile("w+") as log:
        peak, start = 0, time.perf_counter()
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env={**os.environ, "LD_PRELOAD": preload}
        )
        while process.poll() is None:
            peak = max(peak, pss_of_tree(process.pid))
            time.sleep(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if process.returncode or not (result := re.search(r"^result (\w+)", output, re.M)):
        raise SystemExit(f"{program} failed under {allocator}:\n{output}")
    return Outcome(peak, seconds, result[1])


def row(program: str, rounds: int) -> list[str]:
    runs = [{name: run_once(program, name) for name in ALLOCATORS} for _ in range(rounds)]
    if len({outcome.result for run in runs for outcome in run.values()}) > 1:
        raise SystemExit(f"{program}: the results differ: {runs}")
    peaks = (median(run[name].peak_bytes for run in runs) / MiB for name in ALLOCATORS)
    times = (
        median(run[name].seconds / run["glibc"].seconds for run in runs) for name in ALLOCATORS[1:]
    )
    return [
        f"`{program}`",
        *(f"{peak:,.0f}" for peak in peaks),
        *(f"{ratio:.2f}" for ratio in times),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    print(describe_machine())
    header = [
        "Program",
        *(f"MiB, {name}" for name in ALLOCATORS),
        *(f"Time, {name}" for name in ALLOCATORS[1:]),
    ]
    rows = [row(program, options.rounds) for program in options.programs]
    print(table("Peak PSS of the process tree, and time with glibc's as 1", header, rows))


if __name__ == "__main__":
    main()
