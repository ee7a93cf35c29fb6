"""What the heap recorded, as traces."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from memstow import _core

if TYPE_CHECKING:
    from memstow.planning._trace import Trace


class Sample(NamedTuple):
    """The process's memory at one moment of a recorded run."""

    seconds: float
    live_bytes: int
    """The most bytes live since the previous sample."""
    reserved_bytes: int
    rss_bytes: int


class Run(NamedTuple):
    """A recorded run: its blocks, and its memory over time."""

    trace: "Trace"
    samples: Sequence[Sample]


def start_history() -> None:
    _core.start_history()


def finish_history(name: str) -> Run:
    blocks, is_whole, rows = _core.finish_history()
    notes = [] if is_whole else ["the run is long, so the blocks are those around its peak"]
    return Run(trace_of(blocks, name, notes), [Sample(*row) for row in rows])


def trace_of(
    blocks: Sequence[tuple[int, int, int, str]], name: str, notes: Sequence[str] = ()
) -> "Trace":
    # Imported late, to keep `import memstow` quick.
    from memstow.planning._trace import Buffer, Trace

    return Trace(
        [Buffer(size, lower, upper) for size, lower, upper, _ in blocks],
        name=name,
        alignment=64,
        origins=tuple(origin for *_, origin in blocks),
        notes=("blocks below 64 KiB are not recorded", *notes),
    )
