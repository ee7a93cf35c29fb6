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
INEXACT = {
    "ResNet-50 inference": contenders.inductor()
    | contenders.frozen_inductor()
    | contenders.inexact("45MiB")
    | contenders.inexact("25MiB", "inductor")
    | contenders.inexact("25MiB", "inductor", freeze=True),
    "MiniLM inference": contenders.inductor() | contenders.inexact("20MiB"),
    "ResNet-50, large image": contenders.inductor() | contenders.inexact("175MiB"),
    "Neural Style": contenders.inductor() | contenders.inexact("100MiB"),
    "large vocabulary": contenders.inductor() | contenders.inexact("40MiB"),
    "ResNet-50 training": contenders.budgeted("300MiB") | contenders.inexact("300MiB", "inductor"),
    "MiniLM training": contenders.budgeted("175MiB") | contenders.inexact("175MiB", "inductor"),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    workloads = list({**MODELS, **INEXACT})
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--only", choices=["exact", "inexact"], help="run one half alone")
    parser.add_argument("--rounds", type=int, default=12, help="warm rounds")
    add_logbook_options(parser)
    return parser.parse_args()


def compare_inexact(options: argparse.Namespace) -> None:
    logbook = Logbook(options.out / "backend-inexact.jsonl", resume=options.resume)
    rounds = WARM_UP_TURNS + options.rounds
    results = {
        workload: logbook.contest(workload, contenders.eager() | field, rounds)
        for workload, field in INEXACT.items()
        if workload in options.workloads
    }
    print(summary.inexact(results))


def compare_exact(options: argparse.Namespace) -> None:
    logbook = Logbook(options.out / "backend.jsonl", resume=options.resume)
    results = {}
    for workload in filter(MODELS.__contains__, options.workloads):
        budgets = BUDGETS.get(workload, ())
        field = contenders.eager() | contenders.inductor(INDUCTOR_SHARES if budgets else ())
        field |= contenders.memstow(budgets)
        results[workload] = logbook.contest(workload, field, WARM_UP_TURNS + options.rounds)
    print(summary.overview(results))
    if budgeted := {name: results[name] for name in BUDGETS if name in results}:
        print(summary.budgets(budgeted))
        plot.draw(budgeted, options.out / "budgets.png")


def main() -> None:
    options = parse_options()
    print(f"{describe_machine()}, torch {version('torch')}")
    if options.only != "inexact":
        compare_exact(options)
    if options.only != "exact":
        compare_inexact(options)


if __name__ == "__main__":
    main()
