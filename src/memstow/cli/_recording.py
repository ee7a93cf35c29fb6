"""What `memstow run --report` does in each process: it records the run, and writes the page."""

import json
import os
import sys
from typing import TYPE_CHECKING, NamedTuple

from memstow import _core
from memstow._categories import format_categories
from memstow._errors import Error
from memstow._sizes import format_size
from memstow._text import printable
from memstow.runtime._history import Run, finish_history, start_history
from memstow.runtime._labels import Journal
from memstow.torch._explain import explain
from memstow.torch._hooks.install import refuse_when_memory_runs_out

if TYPE_CHECKING:
    from memstow.torch._watch.recorder import Recorder

REPORT_VARIABLE = "MEMSTOW_RUN_REPORT"
"""It holds a `Request` as JSON."""
_LEAST_WATCHED_TORCH = "2.9"


class Request(NamedTuple):
    page: str | None
    trace: str | None
    program: list[str]
    """The words that follow `memstow run --budget SIZE` in a command that repeats this run."""


class Written(NamedTuple):
    peak_bytes: int
    lines: list[str]
    """What to tell the user."""


class Recording:
    def __init__(self) -> None:
        self._request = Request(*json.loads(os.environ[REPORT_VARIABLE]))
        self._journal = Journal(listeners=[_core.tag_history])
        self._recorder: Recorder | None = None
        self.pid = os.getpid()
        start_history()

    def watch_torch(self, *, has_budget: bool) -> None:
        # A process that the system kills could not write its page.
        refuse_when_memory_runs_out()
        if sys.modules["torch"].__version__ >= _LEAST_WATCHED_TORCH:
            from memstow.torch._watch.recorder import Recorder

            self._recorder = Recorder(
                self._journal, logs_ops=bool(self._request.page) and not has_budget
            )

    def finish(self, suffix: str, *, if_above: int) -> Written | None:
        """Writes the files, with `suffix` in their names, if the peak is above that of another."""
        name, ran_out = os.path.basename(sys.argv[0]) if sys.argv else "", _ran_out_of_memory()
        try:
            on_gpu = self._recorder and self._recorder.finish(name, ran_out=ran_out)
            on_cpu = finish_history(name, self._journal, ran_out=ran_out)
            run = on_cpu
            if on_gpu and (on_cpu.trace.refused is None or on_gpu.trace.refused is not None):
                run = on_gpu
            if run.trace.peak_live_bytes <= if_above:
                return None
            return Written(run.trace.peak_live_bytes, self._write(run, suffix, run is on_cpu))
        except Error as error:
            return Written(0, [f"no report: {error}"])

    def _write(self, run: Run, suffix: str, is_on_cpu: bool) -> list[str]:
        from memstow.report._advice import advise
        from memstow.report._breakdown import by_category, live_at, moment_of
        from memstow.report._page import save_run_report
        from memstow.report._run_summary import describe_budget

        trace, lines = run.trace, []
        split = by_category(trace, live_at(trace, moment_of(trace)))
        if split:
            when = "at the peak" if trace.refused is None else "when it ran out of memory"
            lines.append(
                f"{when}: {format_size(sum(split.values()))}, of which {format_categories(split)}"
            )
        page, stored = (path and suffix.join(os.path.splitext(path)) for path in self._request[:2])
        if stored:
            trace.save(stored)
        if page:
            program = self._recorder.op_log.finish() if self._recorder and is_on_cpu else None
            advice = None if explain().jobs else advise(program, trace, self._request.program)
            save_run_report(run, page, advice, describe_budget())
            lines += (
                f"about {each.point.slowdown:.2f} times as long: {printable(each.command)}"
                for each in (advice.choices if advice else ())
            )
        return [*lines, *(f"wrote {printable(path)}" for path in (stored, page) if path)]


def _ran_out_of_memory() -> bool:
    """Whether the program is ending with such an error, or with one that such an error caused."""
    kinds = MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    error, seen = getattr(sys, "last_value", None), set()
    while error is not None and id(error) not in seen and not isinstance(error, kinds):
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return isinstance(error, kinds)
