"""Runs recorded GPU traces through PyTorch's entry points, on the fake driver."""

import sys
from pathlib import Path

import memstow
from benchmarks.replay import load_traces
from benchmarks.terminal import MiB, table
from fake_cuda import driver as fake_driver
from fake_cuda import plug_in as torch_side

CALLS, WARM_CALLS = 8, 3


def row(trace, driver, plug_in):
    """The whole history is one step. What is live throughout it stays live between its calls."""
    end, live = max(buffer.upper for buffer in trace.buffers), {}
    lasting = {i for i, each in enumerate(trace.buffers) if each.lower <= 0 and each.upper == end}
    events = sorted(
        (time, is_birth, index)
        for index, buffer in enumerate(trace.buffers)
        for time, is_birth in ((buffer.lower, True), (buffer.upper, False))
        if index not in lasting and buffer.size
    )

    def play(events):
        for _, is_birth, index in events:
            size = trace.buffers[index].size
            if is_birth:
                live[index] = plug_in.alloc(size)
                driver.write(None, live[index], size, index)
            else:
                driver.read(None, live[index], size, index)
                plug_in.free(live.pop(index), size, 0, None)

    cells = []
    play([(0, True, index) for index in sorted(lasting)])
    for step in (play, memstow.static(play)):
        memstow.release("cuda")
        memstow.reset_peak("cuda")
        for call in range(CALLS):
            if call == CALLS - WARM_CALLS:
                before = driver.costly_calls()
            step(events)
        reserved = memstow.stats("cuda").peak_reserved_bytes
        spare = 1.01 * trace.peak_live_bytes + 16 * MiB - reserved
        calls = (driver.costly_calls() - before) / WARM_CALLS
        cells += [f"{reserved / trace.peak_live_bytes:.4f} ({spare / MiB:.0f})", f"{calls:,.0f}"]
    play([(0, False, index) for index in lasting])
    driver.require_no_violation()
    return [trace.name, f"{trace.peak_reserved_bytes / trace.peak_live_bytes:.3f}", *cells]


def main():
    if traces := [trace for folder in sys.argv[1:] for trace in load_traces(Path(folder))]:
        driver, plug_in = fake_driver.load(), torch_side.load()
        header = ["Trace", "PyTorch", "Heap", "Its driver calls", "Static", "Its driver calls"]
        title = "Fake driver: reserved over live (MiB below 1.01 and 16 MiB), and calls a warm step"
        print(table(title, header, [row(trace, driver, plug_in) for trace in traces]))


if __name__ == "__main__":
    main()
