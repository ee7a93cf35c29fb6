"""Turns the records of contests into figures and tables."""

from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean, mean, median

from benchmarks.contest import WARM_UP_TURNS, Contest
from benchmarks.heap.small_tensors import CASES
from benchmarks.ratios import speed_ratios, with_interval
from benchmarks.terminal import MiB, table

# A workload has several contests, each with new processes.
Results = Mapping[str, Sequence[Contest]]


def common_base(contests: Sequence[Contest]) -> int:
    """The baseline for all contenders: glibc's RSS with the model loaded.

    A contender's own RSS at that point would hide what it had cached.
    """
    return contests[0]["glibc"].loaded_rss


def peak_mib(contests: Sequence[Contest], name: str) -> float:
    peaks = [contest[name].turns[-1]["peak"] for contest in contests if name in contest]
    return float(median(peaks) - common_base(contests)) / MiB


def speed(contests: Sequence[Contest], name: str, reference: str = "glibc") -> float:
    return median(speed_ratios(contests, name, reference))


def warm_faults(contests: Sequence[Contest], name: str) -> float:
    records = [contest[name] for contest in contests if name in contest]
    return float(mean(turn["faults"] for r in records for turn in r.turns[WARM_UP_TURNS:]))


def model_tables(results: Results) -> str:
    names = list(next(iter(results.values()))[0])
    rivals = [name for name in next(iter(results.values()))[-1] if name != "memstow"]

    def rows(figure: Callable[[Sequence[Contest], str], float], style: str) -> list[list[str]]:
        return [
            [workload, *(format(figure(contests, name), style) for name in names)]
            for workload, contests in results.items()
        ]

    def overall(figure: Callable[[Sequence[Contest], str], float]) -> list[str]:
        means = (
            geometric_mean(figure(c, name) / figure(c, "glibc") for c in results.values())
            for name in names
        )
        return ["Geometric mean, glibc = 1", *(f"{value:.2f}" for value in means)]

    def against_rivals(workloads: Sequence[Sequence[Contest]]) -> list[str]:
        return [
            with_interval([speed_ratios(contests, "memstow", rival) for contests in workloads])
            for rival in rivals
        ]

    header = ["Workload", *names]
    duels = [[workload, *against_rivals([contests])] for workload, contests in results.items()]
    return (
        table(
            "Peak RSS above the loaded model, MiB",
            header,
            [*rows(peak_mib, ".0f"), overall(peak_mib)],
        )
        + table("Speed, glibc = 1", header, [*rows(speed, ".2f"), overall(speed)])
        + table(
            "memstow's speed over the fastest peers', with 90% intervals",
            ["Workload", *rivals],
            [*duels, ["Geometric mean", *against_rivals(list(results.values()))]],
        )
        + table("Page faults in a warm turn", header, rows(warm_faults, ",.0f"))
    )


def small_tensor_table(contest: Contest) -> str:
    rows = []
    for index, (level, threads) in enumerate(CASES):
        times = {
            name: [turn["nanoseconds"] for turn in record.turns[index :: len(CASES)]]
            for name, record in contest.items()
        }
        ratios = [a / b for a, b in zip(times["memstow"], times["tcmalloc"], strict=True)]
        medians = (f"{median(sample):,.0f}" for sample in times.values())
        rows.append([f"`{level}`", threads, *medians, with_interval([ratios])])
    header = ["Through", "Threads", *contest, "memstow's time over tcmalloc's"]
    return table("Nanoseconds to allocate and free a small tensor", header, rows)


def varying_images_table(contest: Contest, images_a_turn: int) -> str:
    base, turn_count = common_base([contest]), len(contest["glibc"].turns)
    marks = [turn_count * sixth // 6 for sixth in (1, 2, 4, 6)]
    rows = [
        [
            name,
            *(f"{(record.turns[mark - 1]['rss'] - base) / MiB:.0f}" for mark in marks),
            f"{peak_mib([contest], name):.0f}",
            f"{speed([contest], name):.2f}",
        ]
        for name, record in contest.items()
    ]
    header = ["Allocator", *(f"After {mark * images_a_turn}" for mark in marks), "Peak", "Speed"]
    return table("RSS above the loaded model on images of random size, MiB", header, rows)


def kernel_cache_table(results: Results) -> str:
    rows = [
        [workload, with_interval([speed_ratios(contests, "capped", "uncapped")])]
        for workload, contests in results.items()
    ]
    return table("Speed with capped kernel caches, uncapped = 1", ["Workload", "Speed"], rows)
