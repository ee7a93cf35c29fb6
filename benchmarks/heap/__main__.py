"""Runs the heap beside its peers. Prints Markdown tables, and saves the raw turns and a plot."""

import argparse
from importlib.metadata import version

from benchmarks.contest import KEEP_IDLE_PAGES, WARM_UP_TURNS, Contender
from benchmarks.heap import plot, small_tensors, summary
from benchmarks.heap.contenders import CONTENDERS
from benchmarks.logbook import Logbook, add_logbook_options
from benchmarks.terminal import describe_machine
from benchmarks.workloads import MODELS, WORKLOADS

PARTS = ("models", "small", "images", "kernels")
# These three are close, so they are compared again in new processes, whose pages lie elsewhere.
FASTEST = {name: CONTENDERS[name] for name in ("jemalloc tuned", "tcmalloc", "memstow")}
KERNEL_CACHES = {
    "uncapped": Contender(install_options={**KEEP_IDLE_PAGES, "kernel_cache": None}),
    "capped": CONTENDERS["memstow"],
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.heap", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    workloads = [*MODELS, "U-Net training"]
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--rounds", type=int, default=5, help="warm rounds among all contenders")
    parser.add_argument("--rematches", type=int, default=3, help="contests among the fastest")
    parser.add_argument("--rematch-rounds", type=int, default=10, help="warm rounds in each")
    add_logbook_options(parser)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    print(f"{describe_machine()}, torch {version('torch')}")
    contest = Logbook(options.out / "heap.jsonl", resume=options.resume).contest
    if "models" in options.parts:
        results = {
            workload: [contest(workload, CONTENDERS, WARM_UP_TURNS + options.rounds)]
            + [
                contest(workload, FASTEST, WARM_UP_TURNS + options.rematch_rounds)
                for _ in range(options.rematches)
            ]
            for workload in options.workloads
        }
        print(summary.model_tables(results), flush=True)
        plot.draw(results, options.out / "heap.png")
    if "small" in options.parts:
        small_tensors.build()
        contenders = {name: CONTENDERS[name] for name in ("glibc", "tcmalloc", "memstow")}
        rounds = 80 * len(small_tensors.CASES)
        print(summary.small_tensor_table(contest("small tensors", contenders, rounds)), flush=True)
    if "images" in options.parts:
        images_a_turn = WORKLOADS["varying images"].steps_a_turn
        records = contest("varying images", CONTENDERS, 300 // images_a_turn)
        print(summary.varying_images_table(records, images_a_turn), flush=True)
    if "kernels" in options.parts:
        workload = "many kernels"
        print(summary.kernel_cache_table({workload: [contest(workload, KERNEL_CACHES, 40)]}))


if __name__ == "__main__":
    main()
