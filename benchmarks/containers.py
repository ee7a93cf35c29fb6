"""Runs unchanged training scripts in real cgroups, with and without `memstow run --budget`."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.cgroups import anonymous_bytes, inside, memory_cgroup
from benchmarks.terminal import MiB, describe_machine, table

EXAMPLES = Path(__file__).parents[1] / "examples"
SHORT = "--steps", "2", "--accumulation", "1"
PROGRAMS = {
    "SmolLM2-135M, Trainer": ("finetune_llm.py", *SHORT),
    "SmolLM2-135M, Trainer with LoRA": ("finetune_llm.py", "--lora", *SHORT),
    "ResNet-50, Lightning": ("classify_images.py",),
    "T5-small, accelerate": ("translate.py",),
}
STEP_MIB, TIMED_MIB, ROOMY_MIB = 100, 2200, 16_000


class Outcome(NamedTuple):
    result: str | None
    """The digest of the weights, or None if the program did not finish."""
    seconds: float
    anonymous_mib: float


def run(words: tuple[str, ...], mebibytes: int, budget: str | None = None) -> Outcome:
    prefix = ["-m", "memstow", "run", "--budget", budget] if budget else []
    command = [sys.executable, *prefix, str(EXAMPLES / words[0]), *words[1:]]
    with memory_cgroup(mebibytes * MiB) as folder, tempfile.TemporaryFile("w+") as log:
        peak, start = 0, time.perf_counter()
        process = subprocess.Popen(inside(folder, command), stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, anonymous_bytes(folder))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    found = re.search(r"^result (\w+)", output, re.MULTILINE)
    if not found and process.returncode != -9 and "BudgetError" not in output:
        raise SystemExit(f"{words} failed for another reason than memory:\n{output}")
    outcome = Outcome(found and found[1], seconds, peak / MiB)
    print(words, budget, mebibytes, outcome, file=sys.stderr, flush=True)
    return outcome


def smallest_container(words: tuple[str, ...], *, with_memstow: bool) -> tuple[int, str | None]:
    """Counts up from the memory that the program cannot do without when it has room."""
    roomy = run(words, ROOMY_MIB, "min" if with_memstow else None)
    mebibytes = int(roomy.anonymous_mib // STEP_MIB + 1) * STEP_MIB
    while (outcome := run(words, mebibytes, "auto" if with_memstow else None)).result is None:
        mebibytes += STEP_MIB
    return mebibytes, outcome.result


def container_row(name: str) -> list[str]:
    words = PROGRAMS[name]
    plain, expected = smallest_container(words, with_memstow=False)
    checkpointed, _ = smallest_container((*words, "--checkpointing"), with_memstow=False)
    fitted, result = smallest_container(words, with_memstow=True)
    if result != expected:
        raise SystemExit(f"{name}: the weights differ under memstow")
    return [name, *(f"{each:,}" for each in (plain, checkpointed, fitted))]


def timed_row() -> list[str]:
    """The whole example, plainly with room to spare and then under memstow in a container."""
    words = ("finetune_llm.py",)
    plain, fitted = run(words, ROOMY_MIB), run(words, TIMED_MIB, "auto")
    if fitted.result != plain.result:
        raise SystemExit(f"it did not finish in {TIMED_MIB} MiB with the same weights")
    times = f"{plain.seconds:.0f}", f"{fitted.seconds / plain.seconds:.2f}"
    return [f"{plain.anonymous_mib:,.0f}", f"{TIMED_MIB:,}", *times]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.containers", description=__doc__)
    parser.add_argument("--untimed", action="store_true", help="leave out the timed fine-tune")
    parser.add_argument("--programs", nargs="*", choices=list(PROGRAMS), default=list(PROGRAMS))
    options = parser.parse_args()
    print(describe_machine())
    if not options.untimed:
        header = ["Plain, MiB", "Container, MiB", "Plain, s", "Time under memstow"]
        print(table("SmolLM2-135M under Trainer", header, [timed_row()]), flush=True)
    header = ["Program", "Plain", "Checkpointing", "memstow"]
    print(table("The smallest container, in MiB", header, map(container_row, options.programs)))


if __name__ == "__main__":
    main()
