"""Draws memory and speed for each workload and contender."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.heap.summary import Results, peak_mib, speed

_COLOURS = ["#9a9a9a", "#9ecae1", "#4292c6", "#74c476", "#bcbddc", "#e6550d"]


def draw(results: Results, path: Path) -> None:
    names = list(next(iter(results.values()))[0])
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    memory, pace = figure.subplots(2, 1, sharex=True)
    width = 0.84 / len(names)
    for index, (name, colour) in enumerate(zip(names, _COLOURS, strict=True)):
        places = [i - 0.42 + width * (index + 0.5) for i in range(len(results))]
        peaks = [peak_mib(c, name) / peak_mib(c, "glibc") for c in results.values()]
        memory.bar(places, peaks, width, color=colour, label=name)
        pace.bar(places, [speed(c, name) for c in results.values()], width, color=colour)
    memory.set_title("Peak memory above the loaded model (glibc = 1; lower is better)", loc="left")
    pace.set_title("Speed (glibc = 1; higher is better)", loc="left")
    pace.set_xticks(range(len(results)), ["\n".join(name.rsplit(" ", 1)) for name in results])
    for axes in (memory, pace):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=110)
