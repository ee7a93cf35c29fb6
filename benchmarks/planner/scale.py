"""A million random buffers: height, time and memory, each distribution in a process of its own."""

import random
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import memstow
from benchmarks.planner.corpus import excess, timed
from benchmarks.terminal import table

_COUNT = 1_000_000

# Each gives a lifetime, in a run as long as there are buffers.
_LIFETIMES: dict[str, Callable[[random.Random, int], int]] = {
    "Short, up to 1,000": lambda rng, _: rng.randint(1, 1000),
    "Heavy-tailed": lambda rng, count: min(count, int(10 * rng.paretovariate(0.8))),
    "Any length": lambda rng, count: rng.randint(1, count),
}


def _random_buffers(distribution: str, count: int) -> list[memstow.Buffer]:
    """Random buffers whose sizes are log-uniform from 64 bytes to 4 MiB."""
    rng, lifetime = random.Random(0), _LIFETIMES[distribution]
    lowers = (rng.randrange(count) for _ in range(count))
    return [
        memstow.Buffer(int(2 ** rng.uniform(6, 22)), lower, lower + lifetime(rng, count))
        for lower in lowers
    ]


def _measure_one(distribution: str) -> list[str]:
    first_answers = []
    for count in (_COUNT // 10, _COUNT):
        buffers = _random_buffers(distribution, count)
        first_answers.append(timed(memstow.pack, buffers, timeout=0)[1])
    packing, seconds = timed(memstow.pack, buffers)
    return [
        distribution,
        excess(packing.height, packing.lower_bound),
        f"{seconds:.1f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}",
        f"{first_answers[1]:.1f}",
        f"{first_answers[1] / first_answers[0]:.0f}",
    ]


def measure() -> str:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        rows = list(processes.map(_measure_one, _LIFETIMES))
    header = ["Lifetimes", "Above the bound", "Seconds", "Peak RSS, MiB", "First answer, s"]
    return table("A million buffers", [*header, "Times that of 100,000"], rows)
