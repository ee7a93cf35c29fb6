"""Times a step with and without the recording behind `memstow run --report`."""

import argparse

from benchmarks.contest import KEEP_IDLE_PAGES, WARM_UP_TURNS, Contender, run_contest
from benchmarks.ratios import speed_ratios, with_interval
from benchmarks.terminal import describe_machine, table

WORKLOADS = ("ResNet-50 training", "distilgpt2 training", "text generation", "many kernels")
CONTENDERS = {
    "plain": Contender(install_options=KEEP_IDLE_PAGES),
    "recorded": Contender(install_options=KEEP_IDLE_PAGES, is_recorded=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="warm rounds")
    rounds = WARM_UP_TURNS + parser.parse_args().rounds
    contests = {workload: run_contest(workload, CONTENDERS, rounds) for workload in WORKLOADS}
    rows = [
        [name, with_interval([speed_ratios([each], "plain", "recorded")])]
        for name, each in contests.items()
    ]
    print(
        describe_machine(),
        table("Time while recording, plain = 1", ["Workload", "Time"], rows),
        sep="\n",
    )


if __name__ == "__main__":
    main()
