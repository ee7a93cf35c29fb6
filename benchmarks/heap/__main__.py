"""Runs the heap beside its peers. Prints Markdown tables, and saves the raw turns and a plot."""

import argparse
import dataclasses
import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from benchmarks.heap import plot, small_tensors, summary
from benchmarks.heap.contest import CONTENDERS, Contender, Record, run_contest
from benchmarks.terminal import describe_machine, progress_bar
from benchmarks.workloads import MODELS, WORKLOADS

PARTS = ("models", "small", "images", "kernels")
# These three are close, so they meet again in new processes, whose pages lie elsewhere.
FASTEST = {name: CONTENDERS[name] for name in ("jemalloc tuned", "tcmalloc", "memstow")}
KERNEL_CACHES = {
    "uncapped": Contender(install_options={"idle_seconds": 3600, "kernel_cache": None}),
    "capped": CONTENDERS["memstow"],
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.heap", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5, help="warm rounds among all contenders")
    parser.add_argument("--rematches", type=int, default=3, help="contests among the fastest")
    parser.add_argument("--rematch-rounds", type=int, default=10, help="warm rounds in each")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument("--resume", action="store_true", help="reuse the contests saved in --out")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"{describe_machine()}, torch {version('torch')}")
    log = options.out / "heap.jsonl"
    if not options.resume or not log.exists():
        log.write_text("")
    saved = [json.loads(line) for line in log.read_text().splitlines()]

    def contest(workload: str, contenders: Mapping[str, Contender], rounds: int) -> summary.Contest:
        for entry in saved:
            if entry[0] == workload and list(entry[1]) == list(contenders):
                saved.remove(entry)
                return {name: Record(**fields) for name, fields in entry[1].items()}
        with progress_bar() as progress:
            task = progress.add_task(f"{workload:22}", total=rounds * len(contenders))
            records = run_contest(workload, contenders, rounds, lambda: progress.advance(task))
        with log.open("a") as lines:
            print(json.dumps([workload, records], default=dataclasses.asdict), file=lines)
        return records

    warm_up = summary.WARM_UP_TURNS
    if "models" in options.parts:
        results = {
            workload: [contest(workload, CONTENDERS, warm_up + options.rounds)]
            + [
                contest(workload, FASTEST, warm_up + options.rematch_rounds)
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
