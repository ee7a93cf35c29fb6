"""Trains six models under `memstow.fit` and its peers. Prints a table, and saves a plot."""

import argparse
from collections.abc import Iterable
from importlib.metadata import version
from statistics import median

from benchmarks.contest import WARM_UP_TURNS, run_contest
from benchmarks.fit.summary import contenders, peak_mib, summarize, times
from benchmarks.fit.workloads import (
    BACKEND,
    CHECKPOINTING,
    FIT,
    PLAIN,
    SMOLLM2,
    TINY_OPS,
    WORKLOADS,
)
from benchmarks.logbook import Logbook, add_logbook_options
from benchmarks.terminal import describe_machine

SMOLLM2_BUDGETS = ("4GiB", "2300MiB", "1800MiB", "1250MiB")
# The first of these leaves the job room to spare.
SHARES_OF_PLAIN = (1.25, 0.5)


def methods_for(workload: str, device: str, *, has_backend: bool) -> list[str]:
    """The peers, and `fit` at some shares of the plain peak and at the peak of checkpointing."""
    peers = [PLAIN, CHECKPOINTING]
    # Only the second step has the optimizer's state beside its activations.
    turns = 1 + (len(WORKLOADS[workload].sizes) == 1)
    probe = run_contest(f"fit: {workload}", contenders(peers, device), turns)
    plain, checkpointing = (peak_mib(probe, each) for each in peers)
    if workload == TINY_OPS:
        # Dropping alone is what compares with checkpointing's time on the host.
        return [
            *peers,
            f"{FIT}, {plain * 1.25:.2f}MiB",
            f"{FIT}, {checkpointing:.2f}MiB, no offload",
        ]
    budgets: Iterable[str] = (f"{int(plain * share)}MiB" for share in SHARES_OF_PLAIN)
    if workload == SMOLLM2 and device == "cpu":
        budgets = SMOLLM2_BUDGETS
    fitted = [f"{FIT}, {budget}" for budget in (f"{int(checkpointing)}MiB", *budgets)]
    # Tracing all of SmolLM2 takes minutes.
    return [*peers, *fitted, *[f"{BACKEND}, min"] * (has_backend and workload != SMOLLM2)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7, help="warm rounds")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--backend", action="store_true", help="add the compile backend")
    parser.add_argument("--brief", action="store_true", help="leave out the plot")
    add_logbook_options(parser)
    options = parser.parse_args()
    print(f"{describe_machine()}, torch {version('torch')}", flush=True)
    logbook = Logbook(options.out / "fit.jsonl", resume=options.resume)
    results = {}
    for workload in options.workloads:
        methods = methods_for(workload, options.device, has_backend=options.backend)
        field = contenders(methods, options.device)
        results[workload] = logbook.contest(
            f"fit: {workload}", field, WARM_UP_TURNS + options.rounds
        )
    print(summarize(results))
    if not options.brief:
        from benchmarks.fit.plot import draw

        points = {
            workload: {
                each: (peak_mib(contest, each), median(times(contest, each))) for each in contest
            }
            for workload, contest in results.items()
        }
        draw(points, options.out / "fit.png")


if __name__ == "__main__":
    main()
