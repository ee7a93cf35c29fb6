"""Remembers the latest report of each fitted job and of each compiled graph."""

import itertools
import os
import weakref
from dataclasses import replace

from cachetools import FIFOCache

from memstow._locks import ProcessLock
from memstow.torch._explanation import Explanation, GraphReport, JobReport

_MOST_JOBS = 64

_Run = tuple[int, GraphReport, GraphReport | None]
"""When a graph last ran, the report of that call, and that of its worst call if that is another."""

_latest: "weakref.WeakKeyDictionary[object, _Run]" = weakref.WeakKeyDictionary()
_jobs: "FIFOCache[JobRecord, JobReport]" = FIFOCache(_MOST_JOBS)
_jobs_lock = ProcessLock()
_clock = itertools.count()
# A forked data worker must not report its parent's jobs as its own.
os.register_at_fork(after_in_child=_jobs.clear)


def explain() -> Explanation:
    """What `fit` did to each job, and `torch.compile(backend="memstow")` to each graph. Print it.

    A graph is left out once PyTorch has discarded it. The latest 64 jobs are kept.
    """
    # keyrefs() takes a snapshot, so other threads may go on running new graphs.
    graphs = [graph for reference in _latest.keyrefs() if (graph := reference()) is not None]
    runs = sorted(map(_latest.__getitem__, graphs))
    reports = tuple(replace(report, worst=worst) if worst else report for _, report, worst in runs)
    with _jobs_lock():
        return Explanation(reports, tuple(_jobs.values()))


def note_run(graph: object, report: GraphReport, worst: GraphReport | None) -> None:
    _latest[graph] = next(_clock), report, worst


class JobRecord:
    """A job's place in the explanation. It outlives the job, and holds none of its tensors."""

    def publish(self, report: JobReport) -> None:
        with _jobs_lock():
            # Jobs are listed in the order of their latest reports.
            _jobs.pop(self, None)
            _jobs[self] = report
