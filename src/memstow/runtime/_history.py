"""What the heap recorded, as traces."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from memstow import _core

if TYPE_CHECKING:
    from memstow.planning._trace import Trace
    from memstow.runtime._labels import Block, Journal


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


def finish_history(name: str, journal: "Journal", *, ran_out: bool) -> Run:
    """With `ran_out`, the run ends with the last request that was refused."""
    from memstow.runtime._labels import Block

    rows, is_whole, samples, refused = _core.finish_history(ran_out)
    blocks = [Block(*row) for row in rows]
    notes = [
        "blocks below 64 KiB are recorded only if they are weights, gradients, state or inputs"
    ]
    notes += [] if is_whole else ["the run is long, so the blocks are those around its peak"]
    trace = labelled_trace(
        blocks, journal, journal.update_times, name=name, alignment=64, notes=notes, refused=refused
    )
    return Run(trace, [Sample(*row) for row in samples])


def labelled_trace(
    blocks: Sequence["Block"], journal: "Journal", updates: Iterable[int] = (), **fields: Any
) -> "Trace":
    # Imported late, to keep `import memstow` quick.
    from memstow.planning._trace import Buffer, Trace

    return Trace(
        [Buffer(block.size, block.lower, block.upper) for block in blocks],
        origins=tuple(journal.label_of(block.born).origin or block.origin for block in blocks),
        categories=tuple(map(journal.category_of, blocks)),
        modules=tuple(map(journal.module_of, blocks)),
        phases=tuple(journal.phases_of(blocks, updates)),
        **fields,
    )


def trace_of(blocks: Sequence[tuple[int, int, int, str]], name: str) -> "Trace":
    from memstow.planning._trace import Buffer, Trace

    return Trace(
        [Buffer(size, lower, upper) for size, lower, upper, _ in blocks],
        name=name,
        alignment=64,
        origins=tuple(origin for *_, origin in blocks),
        notes=("blocks below 64 KiB are not recorded",),
    )
