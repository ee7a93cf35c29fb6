"""Runs tuned convolutions beside PyTorch's. Prints Markdown tables, and saves the raw turns."""

import argparse
from dataclasses import replace
from importlib.metadata import version

from benchmarks.contest import KEEP_IDLE_PAGES, Contender, Contest
from benchmarks.logbook import Logbook, add_logbook_options
from benchmarks.ratios import speed_ratios, with_interval
from benchmarks.terminal import MiB, describe_machine, table

_STOCK = Contender(install_options=KEEP_IDLE_PAGES, is_exact=False)
_TUNED = replace(_STOCK, convolutions="tuned")
PEERS = {"stock": _STOCK, "channels-last": replace(_STOCK, convolutions="channels-last")}
OURS = {"tuned": _TUNED, "and compiled": replace(_TUNED, compile_options={"backend": "memstow"})}
COMPILED = ("ResNet-50 inference", "ResNet-50 training", "Neural Style")
WORKLOADS = (*COMPILED, "many kernels", "varying images")
# This is long enough for varying shapes to have used up their unthrottled tuning.
WARM_UP_TURNS = 3


def rows(workload: str, contest: Contest) -> list[list[str]]:
    def speed(name: str, peer: str) -> str:
        ratios = speed_ratios([contest], name, peer)[WARM_UP_TURNS - len(contest[name].turns) :]
        return "1" if name == peer else with_interval([ratios])

    return [
        [
            f"{workload}, {name}",
            f"{max(turn['live_peak'] for turn in record.turns[WARM_UP_TURNS:]) / MiB:.1f}",
            *(speed(name, peer) for peer in PEERS),
            f"{record.turns[0]['first_seconds']:.1f}",
        ]
        for name, record in contest.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convs", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=20, help="warm rounds")
    add_logbook_options(parser)
    options = parser.parse_args()
    print(f"{describe_machine()}, torch {version('torch')}")
    logbook = Logbook(options.out / "convs.jsonl", resume=options.resume)
    lines = []
    for workload in options.workloads:
        field = PEERS | (OURS if workload in COMPILED else {"tuned": _TUNED})
        lines += rows(workload, logbook.contest(workload, field, WARM_UP_TURNS + options.rounds))
    header = ["Workload", "Live peak, MiB", *(f"Speed, {peer} = 1" for peer in PEERS)]
    print(table("Warm turns", [*header, "First call, s"], lines))


if __name__ == "__main__":
    main()
