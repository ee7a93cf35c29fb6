"""Draws time against memory over a range of budgets."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.backend.contenders import EAGER, INDUCTOR, MEMSTOW
from benchmarks.backend.summary import live_mib, time_ratios
from benchmarks.contest import Contest

_STYLES = {
    EAGER: ("Eager", "#6b6b6b", "s"),
    INDUCTOR: ("Inductor, over activation_memory_budget", "#4292c6", "^"),
    MEMSTOW: ("memstow, over budgets", "#e6550d", "o"),
}


def draw(results: Mapping[str, Contest], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False, sharey=True)[0]
    for axes, (workload, contest) in zip(panels, results.items(), strict=True):
        for family, (label, colour, marker) in _STYLES.items():
            points = [
                (live_mib(contest, name), median(time_ratios(contest, name)))
                for name in contest
                if name.partition(",")[0] == family
            ]
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, label=label)
        axes.set_title(workload, loc="left")
        axes.set(xlabel="Peak live tensors, MiB", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="Time for a step, eager = 1", ylim=(0, None))
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)
