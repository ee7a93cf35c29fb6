"""Runs NumPy programs under three allocators. Prints Markdown tables, and saves the raw turns."""

import argparse
from importlib.metadata import version

from benchmarks.arrays.workloads import LARGE, SMALL
from benchmarks.contest import KEEP_IDLE_PAGES, WARM_UP_TURNS, Contender
from benchmarks.logbook import Logbook, add_logbook_options
from benchmarks.ratios import speed_ratios, with_interval
from benchmarks.terminal import MiB, describe_machine, table

CONTENDERS = {
    "NumPy": Contender(),
    "tcmalloc": Contender("tcmalloc_minimal"),
    "memstow": Contender(install_options=KEEP_IDLE_PAGES),
}
PEERS = ("NumPy", "tcmalloc")
# Where a process's code and data happen to lie moves a 150 ns call by several percent.
_SMALL_RUNS = 8


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arrays", description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="warm rounds")
    add_logbook_options(parser)
    options = parser.parse_args()
    print(f"{describe_machine()}, NumPy {version('numpy')}")
    logbook = Logbook(options.out / "arrays.jsonl", resume=options.resume)
    rounds = WARM_UP_TURNS + options.rounds

    rows = []
    for name in LARGE:
        contest = logbook.contest(f"numpy: {name}", CONTENDERS, rounds)
        peaks = [(each.turns[-1]["peak"] - each.loaded_rss) / MiB for each in contest.values()]
        speeds = [with_interval([speed_ratios([contest], "memstow", peer)]) for peer in PEERS]
        rows.append([name, *(f"{peak:.1f}" for peak in peaks), *speeds])
    header = [*(f"MiB, {name}" for name in CONTENDERS), *(f"Speed, {peer} = 1" for peer in PEERS)]
    print(table("Large arrays", ["Workload", *header], rows))

    pair, speeds = {name: CONTENDERS[name] for name in ("NumPy", "memstow")}, []
    for name in SMALL:
        runs = [logbook.contest(f"numpy: {name}", pair, rounds) for _ in range(_SMALL_RUNS)]
        speeds.append(with_interval([speed_ratios(runs, "memstow", "NumPy")]))
    print(table("Small arrays: speed, NumPy = 1", [f"`{name}`" for name in SMALL], [speeds]))


if __name__ == "__main__":
    main()
