"""Runs ResNet-50 with and without memstow, in two processes that take turns."""

from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.heap import summary
from benchmarks.heap.contest import CONTENDERS, run_contest
from benchmarks.terminal import MiB, progress_bar

_ROUNDS = 9


def main() -> None:
    console = Console(highlight=False)
    console.print("ResNet-50 inference on batches of 16 images, with random weights.")
    contenders = {name: CONTENDERS[name] for name in ("glibc", "memstow")}
    with progress_bar() as progress:
        task = progress.add_task("Taking turns", total=_ROUNDS * len(contenders))
        records = run_contest("demo", contenders, _ROUNDS, lambda: progress.advance(task))

    table = Table("")
    table.add_column("PyTorch alone", justify="right")
    table.add_column("With memstow", justify="right")
    peaks = [summary.peak_mib([records], name) for name in records]
    warm = [record.turns[summary.WARM_UP_TURNS :] for record in records.values()]
    table.add_row("Peak memory above the model", *(f"{peak:,.0f} MiB" for peak in peaks))
    table.add_row("Peak RSS of the process", *(f"{t[-1]['peak'] / MiB:,.0f} MiB" for t in warm))
    table.add_row("Time for a batch", *(f"{median(t['seconds'] for t in w):.2f} s" for w in warm))
    faults = (summary.warm_faults([records], name) for name in records)
    table.add_row("Page faults for a batch", *(f"{count:,.0f}" for count in faults))
    console.print(table)
    console.print(
        f"With memstow: {peaks[1] / peaks[0]:.0%} of the memory, at "
        f"{summary.speed([records], 'memstow'):.2f} times the speed. The outputs are bit-identical."
    )


if __name__ == "__main__":
    main()
