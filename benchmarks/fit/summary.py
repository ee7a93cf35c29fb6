"""The contenders of a contest with `memstow.fit`, and the table of its results."""

from collections.abc import Mapping
from statistics import median

from benchmarks.contest import KEEP_IDLE_PAGES, WARM_UP_TURNS, Contender, Contest
from benchmarks.fit.workloads import BACKEND, PLAIN
from benchmarks.ratios import speed_ratios, with_interval
from benchmarks.terminal import MiB, table


def contenders(methods: list[str], device: str) -> dict[str, Contender]:
    return {
        method: Contender(
            install_options=KEEP_IDLE_PAGES if device == "cpu" else None,
            environment={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
            fit_method=(method, device),
            # PyTorch's tracing sums the gradients of a shared weight in another order.
            is_exact=not method.startswith(BACKEND),
        )
        for method in methods
    }


def peak_mib(contest: Contest, method: str) -> float:
    """Over all turns, the first included."""
    return float(max(turn["live_peak"] for turn in contest[method].turns) / MiB)


def times(contest: Contest, method: str) -> list[float]:
    return speed_ratios([contest], PLAIN, method)


def summarize(results: Mapping[str, Contest]) -> str:
    rows = [
        [
            workload,
            method,
            f"{(peak := peak_mib(contest, method)):,.{0 if peak > 20 else 1}f}",
            f"{record.turns[-1]['peak'] / MiB:,.0f}",
            with_interval([times(contest, method)]),
            f"{record.turns[0]['first_seconds'] / contest[PLAIN].turns[0]['first_seconds']:.2f}",
            f"{median(turn['seconds'] for turn in record.turns[WARM_UP_TURNS:]):.2f}",
        ]
        for workload, contest in results.items()
        for method, record in contest.items()
    ]
    header = ["Model", "Method", "Peak live, MiB", "Peak RSS, MiB", "Time", "First step", "Turn, s"]
    return table("Times are relative to plain training, with a 90% interval", header, rows)
