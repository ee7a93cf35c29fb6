"""Remembers the plan that each compiled graph last ran under."""

import itertools
import weakref

from memstow.torch._explanation import Explanation, GraphReport

_latest: "weakref.WeakKeyDictionary[object, tuple[int, GraphReport]]" = weakref.WeakKeyDictionary()
_clock = itertools.count()


def explain() -> Explanation:
    """What `torch.compile(backend="memstow")` did to each graph that has run. Print it.

    A graph is left out once PyTorch has discarded it.
    """
    # keyrefs() takes a snapshot, so other threads may go on running new graphs.
    graphs = [graph for reference in _latest.keyrefs() if (graph := reference()) is not None]
    return Explanation(tuple(report for _, report in sorted(map(_latest.__getitem__, graphs))))


def note_run(graph: object, report: GraphReport) -> None:
    _latest[graph] = next(_clock), report
