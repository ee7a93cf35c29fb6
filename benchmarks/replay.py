"""Replays recorded GPU traces through every allocator, and times a million events."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import median
from subprocess import run

import memstow
from benchmarks.planner.corpus import timed
from benchmarks.terminal import MiB, describe_machine, table

_BUFFERS = 500_000  # each is two events


def load_traces(folder: Path) -> list[memstow.Trace]:
    sources = map(memstow.load, sorted((folder / "traces").glob("*.gz")))
    return [source for source in sources if isinstance(source, memstow.Trace)]


def reserved(traces: list[memstow.Trace]) -> str:
    results = [memstow.replay(trace) for trace in traces]
    rows = []
    for result in results:
        live, outcomes = result.peak_live_bytes, [result.recorded, *result.allocators.values()]
        cells = [
            f"{each.peak_reserved_bytes / live:.3f} ({each.device_calls:,})" if each else ""
            for each in outcomes
        ]
        excess = result.allocators["heap"].peak_reserved_bytes - live
        rows.append([result.name, f"{live / MiB:,.0f}", *cells, f"{excess / MiB:.0f}"])
    header = ["Trace", "Live, MiB", "PyTorch", *results[0].allocators, "Heap's excess, MiB"]
    return table("Peak reserved over live (device calls)", header, rows)


def repeated(trace: memstow.Trace) -> memstow.Trace:
    span = max(buffer.upper for buffer in trace.buffers)
    buffers = (
        memstow.Buffer(size, lower + start, upper + start)
        for start in count(0, span)
        for size, lower, upper, _ in trace.buffers
    )
    return memstow.Trace(list(islice(buffers, _BUFFERS)))


def seconds_of(work: Callable[[], object]) -> str:
    return f"{median(timed(work)[1] for _ in range(3)):.2f}"


def timings(traces: list[memstow.Trace]) -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.json")
        command = [sys.executable, "-m", "memstow", "replay", str(path)]
        for trace in traces:
            long = repeated(trace)
            long.save(path)
            works: list[Callable[[], object]] = [
                partial(memstow.replay, long, "heap"),
                partial(memstow.replay, long),
                partial(run, [*command, "--allocator", "heap"], check=True, capture_output=True),
                partial(run, command, check=True, capture_output=True),
            ]
            rows.append([trace.name, *map(seconds_of, works)])
    header = ["Repeated trace", "Heap", "All five", "The command, heap", "The command, all five"]
    return table("Seconds for a million events", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a folder that holds traces/")
    data = parser.parse_args().data
    if data is None or not (traces := load_traces(data)):
        print("No traces to replay: give DATA=folder, as docs/benchmarks.md describes.")
        return
    print(describe_machine(), reserved(traces), timings(traces), sep="\n")


if __name__ == "__main__":
    main()
