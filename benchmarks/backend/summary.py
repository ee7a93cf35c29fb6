"""Turns the records of contests into figures and tables."""

from collections.abc import Container, Mapping
from statistics import median

from benchmarks.backend.contenders import EAGER, INDUCTOR, MEMSTOW
from benchmarks.contest import WARM_UP_TURNS, Contest
from benchmarks.ratios import speed_ratios, with_interval
from benchmarks.terminal import MiB, table


def live_mib(contest: Contest, name: str) -> float:
    return float(max(turn["live_peak"] for turn in contest[name].turns[WARM_UP_TURNS:])) / MiB


def time_ratios(contest: Contest, name: str) -> list[float]:
    """A contender's time divided by eager's, in each warm round."""
    return speed_ratios([contest], EAGER, name)


def first_call_seconds(contest: Contest, name: str) -> float:
    return float(contest[name].turns[0]["first_seconds"])


def overview(results: Mapping[str, Contest]) -> str:
    header = ["Workload", "Eager, MiB", "Inductor, MiB", "memstow, MiB"]
    header += ["Inductor, time", "memstow, time", "Inductor, first call", "memstow, first call"]
    rows = [
        [
            workload,
            *(f"{live_mib(contest, name):.1f}" for name in (EAGER, INDUCTOR, MEMSTOW)),
            f"{median(time_ratios(contest, INDUCTOR)):.2f}",
            with_interval([time_ratios(contest, MEMSTOW)]),
            *(f"{first_call_seconds(contest, name):.1f} s" for name in (INDUCTOR, MEMSTOW)),
        ]
        for workload, contest in results.items()
    ]
    return table("With no budget: peak live bytes, and time with eager = 1", header, rows)


def budgets(results: Mapping[str, Contest]) -> str:
    return _by_contender("With budgets", results, left_out=(EAGER, INDUCTOR, MEMSTOW))


def inexact(results: Mapping[str, Contest]) -> str:
    return _by_contender("Where rounding may change", results, left_out=())


def _by_contender(title: str, results: Mapping[str, Contest], left_out: Container[str]) -> str:
    rows = [
        [
            workload,
            name,
            f"{live_mib(contest, name):.1f}",
            with_interval([time_ratios(contest, name)]),
            f"{first_call_seconds(contest, name):.1f} s",
        ]
        for workload, contest in results.items()
        for name in contest
        if name not in left_out
    ]
    header = ["Workload", "Backend and budget", "Peak, MiB", "Time, eager = 1", "First call"]
    return table(title, header, rows)
