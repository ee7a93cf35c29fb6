"""Runs contests with a progress bar, and saves each so that a long benchmark can resume."""

import argparse
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from benchmarks.contest import Contender, Contest, Record, run_contest
from benchmarks.terminal import progress_bar


def add_logbook_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument("--resume", action="store_true", help="reuse the contests saved in --out")


class Logbook:
    """A file of finished contests. With `resume`, a saved contest is not run again."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not resume or not path.exists():
            path.write_text("")
        self._path = path
        self._saved = [json.loads(line) for line in path.read_text().splitlines()]

    def contest(self, workload: str, contenders: Mapping[str, Contender], rounds: int) -> Contest:
        for entry in self._saved:
            if entry[0] == workload and list(entry[1]) == list(contenders):
                self._saved.remove(entry)
                return {name: Record(**fields) for name, fields in entry[1].items()}
        with progress_bar() as progress:
            task = progress.add_task(f"{workload:22}", total=rounds * len(contenders))
            records = run_contest(workload, contenders, rounds, lambda: progress.advance(task))
        with self._path.open("a") as lines:
            print(json.dumps([workload, records], default=dataclasses.asdict), file=lines)
        return records
