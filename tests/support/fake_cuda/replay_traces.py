"""Runs recorded GPU traces through PyTorch's entry points, on the fake driver."""

import sys
from pathlib import Path

import memstow
from benchmarks.replay import load_traces
from benchmarks.terminal import table
from fake_cuda import driver as fake_driver
from fake_cuda import plug_in as torch_side

CALLS, WARM_CALLS = 8, 3
ROOMY_BYTES, TIGHT_FACTOR = 80 * 2**30, 1.02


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

    def measured(step):
        """The peak of reserved over live bytes, and the waits and driver calls of a warm step."""
        memstow.release("cuda")
        memstow.reset_peak("cuda")
        for call in range(CALLS):
            if call == CALLS - WARM_CALLS:
                waits, calls = driver.calls(b"cuCtxSynchronize"), driver.costly_calls()
            step(events)
        waits = (driver.calls(b"cuCtxSynchronize") - waits) / WARM_CALLS
        calls = (driver.costly_calls() - calls) / WARM_CALLS - waits
        reserved = memstow.stats("cuda").peak_reserved_bytes
        return f"{reserved / trace.peak_live_bytes:.3f} ({waits:,.0f}, {calls:,.0f})"

    play([(0, True, index) for index in sorted(lasting)])
    cells = []
    for capacity in (ROOMY_BYTES, int(TIGHT_FACTOR * trace.peak_live_bytes)):
        memstow.release("cuda")
        driver.set_capacity(0, capacity)
        cells += [measured(play), measured(memstow.static(play))]
    driver.set_capacity(0, ROOMY_BYTES)
    play([(0, False, index) for index in lasting])
    driver.require_no_violation()
    return [trace.name, f"{trace.peak_reserved_bytes / trace.peak_live_bytes:.3f}", *cells]


def main():
    if traces := [trace for folder in sys.argv[1:] for trace in load_traces(Path(folder))]:
        driver, plug_in = fake_driver.load(), torch_side.load()
        header = ["Trace", "PyTorch", "Heap, room", "Static, room", "Heap, tight", "Static, tight"]
        title = "Fake driver: reserved over live (waits and driver calls in a warm step)"
        print(table(title, header, [row(trace, driver, plug_in) for trace in traces]))


if __name__ == "__main__":
    main()
