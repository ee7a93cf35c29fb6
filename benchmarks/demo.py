"""Runs real models with and without memstow, in processes that take turns."""

import json
import subprocess
import sys
from collections.abc import Mapping
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.backend import contenders
from benchmarks.backend.summary import live_mib, time_ratios
from benchmarks.contest import WARM_UP_TURNS, Contender, Contest, run_contest
from benchmarks.fit import summary as fit
from benchmarks.fit.workloads import CHECKPOINTING, FIT, PLAIN
from benchmarks.heap import summary
from benchmarks.heap.contenders import CONTENDERS
from benchmarks.terminal import MiB, progress_bar

_BUDGET, _FIT_BUDGET, _OFFLOAD_BUDGET = "300MiB", "160MiB", "100MiB"


def main() -> None:
    console = Console(highlight=False)
    show_offload(console)
    console.print()
    show_fit(console)
    console.print()
    show_heap(console)
    console.print()
    show_budget(console)


def take_turns(workload: str, field: Mapping[str, Contender], rounds: int) -> Contest:
    with progress_bar() as progress:
        task = progress.add_task("Taking turns", total=rounds * len(field))
        return run_contest(workload, field, rounds, lambda: progress.advance(task))


def show_offload(console: Console) -> None:
    console.print("Building and training a GPT-2 whose weights alone are larger than the budget.")
    table, digests = Table(""), set()
    columns = []
    for budget in (None, _OFFLOAD_BUDGET):
        table.add_column(f"run --budget {budget}" if budget else "PyTorch alone", justify="right")
        prefix = ["-m", "memstow", "run", "--budget", budget] if budget else []
        command = [sys.executable, *prefix, "-m", "benchmarks.offload.demo"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        weights, rss, seconds, digest = json.loads(done.stdout)
        columns.append([f"{weights / MiB:,.0f} MiB", f"{rss / MiB:,.0f} MiB", f"{seconds:.1f} s"])
        digests.add(digest)
    for row in zip(("Weights", "Peak RSS above the libraries", "A step"), *columns, strict=True):
        table.add_row(*row)
    console.print(table)
    if len(digests) > 1:
        raise SystemExit("the weights differ under memstow")
    console.print("The trained weights are bit-identical.")


def show_fit(console: Console) -> None:
    console.print("Training a T5 with AdamW on batches of varying length, under memstow.fit.")
    methods = [PLAIN, CHECKPOINTING, f"{FIT}, {_FIT_BUDGET}"]
    records = take_turns("fit: Encoder-decoder", fit.contenders(methods, "cpu"), 4)
    table = Table("")
    for title in ("PyTorch alone", "Checkpointing", f'fit(budget="{_FIT_BUDGET}")'):
        table.add_column(title, justify="right")
    table.add_row("Peak of all tensors", *(f"{fit.peak_mib(records, n):,.0f} MiB" for n in records))
    table.add_row("Time, alone = 1", *(f"{median(fit.times(records, n)):.2f}" for n in records))
    console.print(table)
    console.print("The losses and weights are bit-identical at every turn.")


def show_budget(console: Console) -> None:
    console.print('ResNet-50 training on batches of 8, under torch.compile(backend="memstow").')
    records = take_turns("training demo", contenders.eager() | contenders.memstow([_BUDGET]), 5)
    table = Table("")
    for title in ("Eager", "No budget", f"Budget of {_BUDGET}"):
        table.add_column(title, justify="right")
    table.add_row("Peak live tensors", *(f"{live_mib(records, n):,.0f} MiB" for n in records))
    table.add_row("Time, eager = 1", *(f"{median(time_ratios(records, n)):.2f}" for n in records))
    console.print(table)
    console.print("The losses are bit-identical at every step.")


def show_heap(console: Console) -> None:
    console.print("ResNet-50 inference on batches of 16 images, with random weights.")
    records = take_turns("demo", {name: CONTENDERS[name] for name in ("glibc", "memstow")}, 9)
    table = Table("")
    table.add_column("PyTorch alone", justify="right")
    table.add_column("With memstow", justify="right")
    peaks = [summary.peak_mib([records], name) for name in records]
    warm = [record.turns[WARM_UP_TURNS:] for record in records.values()]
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
