"""Compares the report's advice with what its budgets then do."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.contest import WARM_UP_TURNS, run_contest
from benchmarks.fit.summary import contenders, peak_mib, times
from benchmarks.fit.workloads import FIT, PLAIN, WORKLOADS
from benchmarks.terminal import MiB, describe_machine, table
from memstow._sizes import parse_size

_PROGRAM = """
from benchmarks.fit.workloads import load_turn
turn = load_turn({name!r}, "plain", "cpu")
for number in range({turns}):
    turn(number)
"""
_STEPS = 9


def advice_for(workload: str) -> dict[str, float]:
    """The slowdown that the report gives for each budget that it advises."""
    program = _PROGRAM.format(name=workload, turns=-(-_STEPS // len(WORKLOADS[workload].sizes)))
    with tempfile.TemporaryDirectory() as folder:
        words = ["-m", "memstow", "run", "--report", f"{folder}/page.html", "-c", program]
        done = subprocess.run(
            [sys.executable, *words], cwd=Path(__file__).parents[1], capture_output=True, text=True
        )
    if done.returncode:
        raise SystemExit(done.stderr)
    found = re.findall(r"about ([\d.]+) times as long: memstow run --budget (\w+)", done.stderr)
    return {budget: float(slowdown) for slowdown, budget in found}


def rows_of(workload: str, rounds: int) -> Iterator[list[str]]:
    advice = advice_for(workload)
    field = contenders([PLAIN, *(f"{FIT}, {budget}" for budget in advice)], "cpu")
    contest = run_contest(f"fit: {workload}", field, WARM_UP_TURNS + rounds)
    for budget, forecast in advice.items():
        method = f"{FIT}, {budget}"
        measured = median(times(contest, method))
        sizes = peak_mib(contest, PLAIN), parse_size(budget) / MiB, peak_mib(contest, method)
        row = [workload, *(f"{each:,.1f}" for each in sizes), f"{forecast:.2f}", f"{measured:.2f}"]
        print(*row, file=sys.stderr, flush=True)
        yield [*row, f"{forecast / measured - 1:+.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.advice", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5, help="warm rounds")
    options = parser.parse_args()
    rows = [row for each in options.workloads for row in rows_of(each, options.rounds)]
    header = ["Model", "Plain, MiB", "Advised, MiB", "Peak, MiB", "Forecast", "Measured", "Error"]
    print(describe_machine(), table("Time of a step, plain = 1", header, rows), sep="\n")


if __name__ == "__main__":
    main()
