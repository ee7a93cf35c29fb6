"""Runs jobs in memory cgroups that are too small for them, under memstow and under its peers."""

import argparse
import json
import mmap
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.cgroups import inside, memory_cgroup
from benchmarks.terminal import MiB, describe_machine, table

SCRIPT = str(Path(__file__).with_name("jobs.py"))
ROOMY_MIB = 16_000
PLAIN, PEER, MEMSTOW = "Plain", "Peer", "memstow"


class Job(NamedTuple):
    title: str
    mebibytes: int
    peer: str


JOBS = {
    "trainer": Job("SmolLM2-135M under Trainer", 1100, "checkpointing"),
    "full": Job("SmolLM2-360M, full fine-tune", 1300, "checkpointing"),
    "lora": Job("SmolLM2-360M, LoRA", 1000, "checkpointing"),
    "generate": Job("Generating, mapped weights", 1100, "accelerate"),
    "cast": Job("Generating, cast while loading", 900, "accelerate"),
}


class Outcome(NamedTuple):
    digest: int
    seconds: dict[str, float]


def run(folder: Path, mebibytes: int, *words: str) -> Outcome | None:
    """None if the container killed it."""
    # Pages that were cached outside the container would be free inside it.
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open() as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with memory_cgroup(mebibytes * MiB) as cgroup:
        command = inside(cgroup, [sys.executable, *words])
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    found = re.search(r"^result (.*)", done.stdout, re.MULTILINE)
    if not found and done.returncode != -9:
        raise SystemExit(f"{words} failed for another reason than memory:\n{done.stderr}")
    summary = re.findall(r"^memstow: .*", done.stderr, re.MULTILINE)
    print(words[-2:], mebibytes, found and found[1], *summary, sep="\n  ", file=sys.stderr)
    return Outcome(**json.loads(found[1])) if found else None


def rows_of(name: str, folder: Path, rounds: int, *, has_peers: bool) -> list[list[str]]:
    job = JOBS[name]
    ways = {
        PLAIN: [SCRIPT, name],
        PEER: [SCRIPT, name, job.peer],
        MEMSTOW: ["-m", "memstow", "run", "--budget", "auto", SCRIPT, name],
    }
    roomy: list[Outcome] = []
    outcomes: dict[str, list[Outcome | None]] = {way: [] for way in ways}
    for _ in range(rounds):
        plain = run(folder, ROOMY_MIB, SCRIPT, name)
        assert plain, "the job was killed though it had room"
        roomy.append(plain)
        for way in ways if has_peers else [MEMSTOW]:
            is_alive = None not in outcomes[way]
            outcomes[way].append(run(folder, job.mebibytes, *ways[way]) if is_alive else None)
    if any(each and each.digest != roomy[0].digest for each in outcomes[MEMSTOW]):
        raise SystemExit(f"{job.title}: the results differ under memstow")

    def cell(way: str, part: str) -> str:
        if not outcomes[way] or None in outcomes[way]:
            return "killed" if outcomes[way] else ""
        pairs = zip(outcomes[way], roomy, strict=True)
        ratios = [ours.seconds[part] / theirs.seconds[part] for ours, theirs in pairs if ours]
        return f"{median(ratios):.2f}" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (rounds > 1)

    return [
        [
            job.title + f": {part}" * (part != "whole"),
            f"{job.mebibytes:,}",
            f"{median(each.seconds[part] for each in roomy):.2f}",
            cell(PLAIN, part),
            has_peers * f"{job.peer}: {cell(PEER, part)}",
            cell(MEMSTOW, part),
        ]
        for part in roomy[0].seconds
    ]


def describe_disk(folder: Path) -> str:
    """Times 1 GiB each way, past the page cache."""
    buffer, speeds = mmap.mmap(-1, 8 * MiB), []
    buffer.write(os.urandom(len(buffer)))
    file = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
    for copy in (os.pwritev, os.preadv):
        start = time.perf_counter()
        nbytes = sum(copy(file, [buffer], offset) for offset in range(0, 2**30, len(buffer)))
        speeds.append(nbytes / (time.perf_counter() - start) / 1e9)
    os.close(file)
    return "The disk writes {:.1f} GB/s and reads {:.1f}.".format(*speeds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offload", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--models", type=Path, help="a folder in which to keep the saved models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
        folder = options.models or Path(temporary)
        folder.mkdir(exist_ok=True)
        if not (folder / "360M-bfloat16").exists():
            run(folder, ROOMY_MIB, SCRIPT, "save")
        print(describe_machine(), describe_disk(folder), sep=". ", flush=True)
        header = ["Job", "Container, MiB", "With room, s", PLAIN, PEER, MEMSTOW]
        rows = [
            row
            for name in options.jobs
            for row in rows_of(name, folder, options.rounds, has_peers=not options.no_peers)
        ]
        print(table("Time in the container, where the plain job with room is 1", header, rows))


if __name__ == "__main__":
    main()
