"""Draws time against memory over a range of budgets."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

from benchmarks.backend.contenders import EAGER, INDUCTOR, MEMSTOW
from benchmarks.backend.summary import live_mib, time_ratios
from benchmarks.contest import Contest
from benchmarks.trade_offs import draw_trade_offs

_STYLES = {
    EAGER: ("Eager", "#6b6b6b", "s"),
    INDUCTOR: ("Inductor, over activation_memory_budget", "#4292c6", "^"),
    MEMSTOW: ("memstow, over budgets", "#e6550d", "o"),
}


def draw(results: Mapping[str, Contest], path: Path) -> None:
    points = {
        workload: {
            name: (live_mib(contest, name), median(time_ratios(contest, name))) for name in contest
        }
        for workload, contest in results.items()
    }
    draw_trade_offs(points, _STYLES, "Time for a step, eager = 1", path)
