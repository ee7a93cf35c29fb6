"""Public instances: buffer tables, MXNet's graphs and recorded GPU traces."""

import csv
import random
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

import memstow
from benchmarks.planner import peer
from benchmarks.terminal import MiB, progress_bar, table

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def timed(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> tuple[Result, float]:
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def excess(height: int, bound: int) -> str:
    gap = height / bound - 1
    return "0" if height == bound else f"{gap:.2%}" if abs(gap) >= 5e-5 else "<0.01%"


def _baselines(folder: Path) -> Iterator[dict[str, str]]:
    with (folder / "baselines.csv").open(newline="") as file, progress_bar() as progress:
        yield from progress.track(list(csv.DictReader(file)), description=folder.name)


def _load_trace(path: Path) -> memstow.Trace:
    trace = memstow.load(path)
    assert isinstance(trace, memstow.Trace)
    return trace


def buffers(folder: Path) -> str:
    rows, solved_times, all_times = [], [], []
    for baseline in _baselines(folder):
        path, bound = folder / baseline["file"], int(baseline["lower_bound"])
        trace = _load_trace(path)
        packing, seconds = timed(memstow.pack, trace.buffers)
        peer_height, peer_seconds = peer.best_result(path)
        all_times.append((seconds, peer_seconds))
        solved_times += [all_times[-1]] if packing.height == bound else []
        ours = excess(packing.height, bound), f"{seconds:.3f}"
        theirs = excess(peer_height, bound), f"{peer_seconds:.3f}"
        rows.append([path.stem, f"{len(trace.buffers):,}", *ours, *theirs])
    for label, times in (("Those at the bound", solved_times), ("All", all_times)):
        ours_total, theirs_total = (sum(pair[side] for pair in times) for side in (0, 1))
        rows.append(
            [f"{label} ({len(times)})", "", "", f"{ours_total:.1f}", "", f"{theirs_total:.1f}"]
        )
    header = ["Instance", "Buffers", "memstow", "Seconds", "omnimalloc", "Seconds"]
    return table("Height above the lower bound", header, rows)


def graphs(folder: Path) -> str:
    rows = []
    families: dict[str, dict[int, memstow.Graph | memstow.Trace]] = {}
    for baseline in _baselines(folder):
        name, bound = baseline["name"], int(baseline["lower_bound_bytes"])
        graph = memstow.load(folder / f"{name}.json")
        if bucket := re.fullmatch(r"(.*)_b(\d+)(_.*)", name):
            families.setdefault(bucket[1] + bucket[3], {})[int(bucket[2])] = graph
        row = [name, f"{bound / MiB:.1f}", excess(int(baseline["mxnet_planned_bytes"]), bound)]
        for reorder, strategy in ((False, "slots"), (False, "offsets"), (True, "offsets")):
            plan, seconds = timed(memstow.plan, graph, reorder, strategy)
            row.append(f"{excess(plan.arena_bytes, bound)} in {seconds:.2f} s")
        rows.append(row)
    header = ["Graph", "Bound, MiB", "MXNet", "Slots", "Offsets", "Reordered"]
    text = table("Arena above the bound of the listed order", header, rows)

    rows = []
    for name, family in families.items():
        keys = sorted(family)
        orders = keys, keys[::-1], random.Random(0).sample(keys, len(keys))
        plans = [memstow.plan_buckets({key: family[key] for key in order}) for order in orders]
        plans.append(memstow.plan_buckets(family, strategy="slots"))
        rows.append([name, str(len(keys)), *(f"{plan.arena_bytes / MiB:.1f}" for plan in plans)])
    header = ["Model", "Buckets", "Ascending", "Descending", "Shuffled", "Slots"]
    return text + table("One arena for all buckets, MiB", header, rows)


def traces(folder: Path) -> str:
    rows = []
    for baseline in _baselines(folder):
        trace = _load_trace(folder / baseline["file"])
        plan, seconds = timed(memstow.plan, trace, alignment=1)
        difference = trace.peak_live_bytes - int(baseline["peak_live_bytes"])
        rows.append(
            [
                trace.name,
                f"{trace.peak_live_bytes:,}",
                difference,
                f"{excess(plan.arena_bytes, plan.lower_bound)} in {seconds:.2f} s",
                excess(trace.peak_reserved_bytes or 0, plan.lower_bound),
            ]
        )
    header = ["Trace", "Peak live bytes", "Off the baseline", "Plan", "PyTorch reserved"]
    return table("Recorded GPU runs, and bytes above their peak", header, rows)
