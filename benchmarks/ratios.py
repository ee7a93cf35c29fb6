"""Speeds as ratios within a round, since the machine's own speed wanders."""

import random
from collections.abc import Sequence
from statistics import geometric_mean, median

from benchmarks.contest import WARM_UP_TURNS, Contest

_RESAMPLES = 2000


def speed_ratios(contests: Sequence[Contest], name: str, reference: str) -> list[float]:
    """How many times as fast as `reference` it was, in each warm round that both ran."""
    return [
        theirs["seconds"] / ours["seconds"]
        for contest in contests
        if name in contest and reference in contest
        for ours, theirs in list(zip(contest[name].turns, contest[reference].turns, strict=True))[
            WARM_UP_TURNS:
        ]
    ]


def with_interval(samples: Sequence[Sequence[float]]) -> str:
    """The geometric mean of the samples' medians, with its 90% bootstrap interval."""
    rng = random.Random(0)
    estimates = sorted(
        geometric_mean(median(rng.choices(sample, k=len(sample))) for sample in samples)
        for _ in range(_RESAMPLES)
    )
    low, high = estimates[_RESAMPLES // 20], estimates[-_RESAMPLES // 20]
    return f"{geometric_mean(map(median, samples)):.2f} ({low:.2f} to {high:.2f})"
