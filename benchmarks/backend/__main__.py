"""Runs the compile backend beside its peers. Prints tables, and saves the raw turns and a plot."""

import argparse
from importlib.metadata import version

from benchmarks.backend import contenders, plot, summary
from benchmarks.contest import WARM_UP_TURNS
from benchmarks.logbook import Logbook, add_logbook_options
from benchmarks.terminal import describe_machine
from benchmarks.workloads import MODELS

BUDGETS = {
    "ResNet-50 training": ("450MiB", "300MiB", "200MiB", "min"),
    "MiniLM training": ("350MiB", "175MiB", "120MiB", "min"),
    "Neural Style": ("180MiB", "160MiB", "min"),
}
INDUCTOR_SHARES = (0.5, 0.25)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=12, help="warm rounds")
    add_logbook_options(parser)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    print(f"{describe_machine()}, torch {version('torch')}")
    logbook = Logbook(options.out / "backend.jsonl", resume=options.resume)
    results = {}
    for workload in options.workloads:
        budgets = BUDGETS.get(workload, ())
        field = contenders.eager() | contenders.inductor(INDUCTOR_SHARES if budgets else ())
        field |= contenders.memstow(budgets)
        results[workload] = logbook.contest(workload, field, WARM_UP_TURNS + options.rounds)
    print(summary.overview(results))
    if budgeted := {name: results[name] for name in BUDGETS if name in results}:
        print(summary.budgets(budgeted))
        plot.draw(budgeted, options.out / "budgets.png")


if __name__ == "__main__":
    main()
