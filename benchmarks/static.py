"""Runs static steps beside the heap alone. Prints Markdown tables, and saves the raw turns."""

import argparse
import random
from collections.abc import Mapping
from importlib.metadata import version
from statistics import mean

import memstow
from benchmarks.contest import KEEP_IDLE_PAGES, Contender, Contest
from benchmarks.logbook import Logbook, add_logbook_options
from benchmarks.ratios import speed_ratios, with_interval
from benchmarks.terminal import MiB, describe_machine, table
from benchmarks.workloads import IRREGULAR, LSTM_BUCKETS, MODELS, lstm_training

HEAP, STATIC = "install", "static"
CONTENDERS = {
    HEAP: Contender(install_options=KEEP_IDLE_PAGES),
    STATIC: Contender(install_options=KEEP_IDLE_PAGES, is_static=True),
}
# A step records its first call, and its second may differ. Then the pages settle.
WARM_UP_TURNS = 5


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.static", description=__doc__)
    names = [*MODELS, *IRREGULAR]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=20, help="warm rounds")
    add_logbook_options(parser)
    return parser.parse_args()


def row(contest: Contest) -> list[str]:
    warm = {name: record.turns[WARM_UP_TURNS:] for name, record in contest.items()}
    stats, base = warm[STATIC][-1]["static"], contest[HEAP].loaded_rss
    rates = [rate for turn in warm[STATIC] for rate in turn["hit_rates"]]
    arena = f"{stats['arena_bytes'] / MiB:.1f}"
    return [
        f"{mean(rates):.1%}",
        str(stats["plans"]),
        f"{arena} ({stats['arena_bytes'] / stats['lower_bound']:.4f})" if stats["plans"] else "0",
        *(f"{mean(turn['device_calls'] for turn in turns):.1f}" for turns in warm.values()),
        *(f"{(turns[-1]['peak'] - base) / MiB:.1f}" for turns in warm.values()),
        with_interval([speed_ratios([contest], STATIC, HEAP)[-len(warm[STATIC]) :]]),
    ]


def overview(results: Mapping[str, Contest]) -> str:
    header = ["Workload", "Bytes planned", "Plans", "Arena, MiB (over its bound)"]
    header += [f"{figure}, {name}" for figure in ("Device calls", "RSS") for name in CONTENDERS]
    rows = [[workload, *row(contest)] for workload, contest in results.items()]
    return table("Warm turns", [*header, "Speed, install = 1"], rows)


def bucket_orders() -> str:
    ascending = sorted(range(len(LSTM_BUCKETS)), key=LSTM_BUCKETS.__getitem__)
    orders = {
        "The largest alone": ascending[-1:],
        "Ascending": ascending,
        "Descending": ascending[::-1],
        "Shuffled": random.Random(1).sample(ascending, len(ascending)),
    }
    arenas = []
    for order in orders.values():
        step = memstow.static(lstm_training(lambda function: function))
        for number in order * 3:
            step(number)
        arenas.append(f"{step.stats().arena_bytes:,}")
    return table("The LSTM's arena in bytes, by the order of its buckets", [*orders], [arenas])


def main() -> None:
    options = parse_options()
    print(f"{describe_machine()}, torch {version('torch')}")
    logbook = Logbook(options.out / "static.jsonl", resume=options.resume)
    rounds = WARM_UP_TURNS + options.rounds
    print(overview({name: logbook.contest(name, CONTENDERS, rounds) for name in options.workloads}))
    print(bucket_orders())


if __name__ == "__main__":
    main()
