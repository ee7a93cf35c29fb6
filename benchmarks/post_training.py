"""Runs TRL's three trainers in containers of 40% of what they need, and prints a table."""

import argparse
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.cgroups import inside, memory_cgroup
from benchmarks.terminal import MiB, describe_machine, table

SCRIPT = str(Path(__file__).parents[1] / "examples" / "post_train.py")
TRAINERS = "sft", "dpo", "grpo"
SHARE, ROOMY_BYTES = 0.4, 16_000 * MiB
_RUN = "-m", "memstow", "run", "--budget", "auto"
WAYS = {"memstow": _RUN, "--inexact": (*_RUN, "--inexact")}


class Outcome(NamedTuple):
    digest: str
    seconds: float
    peak_bytes: int
    """All that the container was charged for."""


def run(limit_bytes: int, *words: str) -> Outcome | None:
    """None if the container killed it."""
    with memory_cgroup(limit_bytes) as cgroup:
        command = inside(cgroup, [sys.executable, *words])
        done = subprocess.run(command, capture_output=True, text=True)
        files = (cgroup / name for name in ("memory.max_usage_in_bytes", "memory.peak"))
        peak_bytes = int(next(filter(Path.exists, files)).read_text())
    found = re.search(r"^result (\w+) loss \S+ seconds (\S+)", done.stdout, re.MULTILINE)
    if not found and done.returncode != -9:
        raise SystemExit(f"{words} failed for another reason than memory:\n{done.stderr}")
    summary = re.findall(r"^memstow: .*", done.stderr, re.MULTILINE)
    print(words, peak_bytes // MiB, found and found[0], *summary, sep="\n  ", file=sys.stderr)
    return Outcome(found[1], float(found[2]), peak_bytes) if found else None


def row_of(trainer: str, rounds: int) -> list[str]:
    seconds, limit_bytes, need_bytes = [], 0, 0
    ratios: dict[str, list[float]] = {way: [] for way in WAYS}
    for _ in range(rounds):
        plain = run(ROOMY_BYTES, SCRIPT, trainer)
        assert plain, "the job was killed though it had room"
        seconds.append(plain.seconds)
        need_bytes = need_bytes or plain.peak_bytes
        limit_bytes = int(SHARE * need_bytes)
        for way, words in WAYS.items():
            if (ours := run(limit_bytes, *words, SCRIPT, trainer)) is None:
                raise SystemExit(f"{trainer} was killed under {way}")
            if way == "memstow" and ours.digest != plain.digest:
                raise SystemExit(f"{trainer}: the weights differ under memstow")
            ratios[way].append(ours.seconds / plain.seconds)
    return [
        trainer.upper(),
        *(f"{each // MiB:,}" for each in (need_bytes, limit_bytes)),
        f"{median(seconds):.0f}",
        "runs" if run(limit_bytes, SCRIPT, trainer) else "killed",
        *(", ".join(f"{each:.2f}" for each in ratios[way]) for way in WAYS),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.post_training", description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print(f"{describe_machine()}, TRL {version('trl')}", flush=True)
    header = ["Trainer", "Need, MiB", "Container, MiB", "With room, s", "Plain", *WAYS]
    rows = [row_of(trainer, options.rounds) for trainer in options.trainers]
    print(
        table(
            "Time in the container in each round, where the plain job with room is 1", header, rows
        )
    )


if __name__ == "__main__":
    main()
