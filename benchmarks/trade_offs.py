"""Draws time against memory, with one panel for each workload."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

Point = tuple[float, float]
"""Peak MiB and relative time."""


def draw_trade_offs(
    results: Mapping[str, Mapping[str, Point]],
    styles: Mapping[str, tuple[str, str, str]],
    time_label: str,
    path: Path,
) -> None:
    """Contenders whose names agree up to a comma form one line, drawn as `styles` says."""
    figure = Figure(figsize=(max(10, 2.6 * len(results)), 3.8), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False, sharey=True)[0]
    lines = {}
    for axes, (workload, by_name) in zip(panels, results.items(), strict=True):
        for family, (label, colour, marker) in styles.items():
            points = [point for name, point in by_name.items() if name.partition(",")[0] == family]
            if points:
                (lines[label],) = axes.plot(
                    *zip(*sorted(points), strict=True), color=colour, marker=marker
                )
        axes.set_title(workload, loc="left")
        axes.set(xlabel="Peak live tensors, MiB", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    panels[0].set(ylabel=time_label, ylim=(0, None))
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False
    )
    figure.savefig(path, dpi=110)
