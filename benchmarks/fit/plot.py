"""Draws time against memory for `fit` and its peers."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.fit.workloads import BACKEND, CHECKPOINTING, FIT, PLAIN
from benchmarks.trade_offs import Point, draw_trade_offs

_STYLES = {
    PLAIN: ("Plain", "#6b6b6b", "s"),
    CHECKPOINTING: ("Checkpointing every block", "#4292c6", "^"),
    BACKEND: ('memstow\'s backend at "min"', "#31a354", "D"),
    FIT: ("memstow.fit, over budgets", "#e6550d", "o"),
}


def draw(results: Mapping[str, Mapping[str, Point]], path: Path) -> None:
    draw_trade_offs(results, _STYLES, "Time for a step, plain = 1", path)
