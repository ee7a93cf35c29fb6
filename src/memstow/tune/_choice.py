"""A chosen algorithm, which falls back on others, and the table of such choices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from memstow._sizes import format_size
from memstow._text import printable
from memstow.tune._algorithms import Algorithm, Trial, is_out_of_memory, ranking
from memstow.tune._trials import Attempt, Task

# After running out of memory, this many calls go straight to the algorithm that stood in.
_CALLS_IN_RETREAT = 64


@dataclass
class Verdict:
    """What all the choices for one key share."""

    names: list[str]
    """Best first."""
    trials: Sequence[Trial] = ()
    excuse: str = ""
    """Why nothing was timed."""
    oom_fallback: str = ""
    calls_in_retreat: int = 0

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> "Verdict":
        return cls([trial.name for trial in ranking(trials)], trials)

    def trial_of(self, name: str) -> Trial | None:
        return next((trial for trial in self.trials if trial.name == name), None)


class Choice:
    """The algorithm that was chosen for a key. Calling this runs it, with the arguments given.

    If it runs out of memory, one with less scratch runs in its place.
    """

    def __init__(self, task: Task, verdict: Verdict) -> None:
        self._task = task
        self._verdict = verdict

    @property
    def key(self) -> str:
        return self._task.label

    @property
    def name(self) -> str:
        return self._verdict.names[0]

    @property
    def trials(self) -> tuple[Trial, ...]:
        return tuple(self._verdict.trials)

    @property
    def seconds(self) -> float | None:
        """None if it was not timed."""
        trial = self._verdict.trial_of(self.name)
        return None if self._verdict.excuse or trial is None else trial.seconds

    @property
    def scratch_bytes(self) -> int | None:
        """None until it has run."""
        trial = self._verdict.trial_of(self.name)
        return trial.scratch_bytes if trial else None

    @property
    def reason(self) -> str:
        verdict = self._verdict
        rivals = [] if verdict.excuse else ranking(verdict.trials)[1:]
        first_listed = [trial for trial in rivals[1:] if trial is verdict.trials[0]]
        ruled_out = [trial for trial in verdict.trials if trial.outcome != "ran"]
        parts = [verdict.excuse, *map(str, [*rivals[:1], *first_listed, *ruled_out])]
        if verdict.oom_fallback:
            parts.append(f"{verdict.oom_fallback} stood in when memory ran out")
        return "; ".join(filter(None, parts)) or "the only one tried"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        verdict = self._verdict
        name = verdict.names[0]
        if verdict.calls_in_retreat > 0 and verdict.oom_fallback in self._task.algorithms:
            verdict.calls_in_retreat -= 1
            name = verdict.oom_fallback
        if verdict.excuse and not verdict.trials:
            return self._first_call(args, kwargs)
        try:
            return self._task.algorithms[name].run(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            failed = Attempt(Trial(name, "out of memory"), error=error.with_traceback(None))
        attempts = self._try_in_turn(self._smaller_than(name), args, kwargs, [failed])
        verdict.oom_fallback, verdict.calls_in_retreat = attempts[-1].trial.name, _CALLS_IN_RETREAT
        return attempts[-1].result

    def _first_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Nothing was measured, so this call itself runs under the cap."""
        verdict, algorithms = self._verdict, self._task.algorithms
        in_turn = [algorithms[name] for name in verdict.names if name in algorithms]
        attempts = self._try_in_turn(in_turn, args, kwargs, [])
        verdict.names = list(dict.fromkeys([attempts[-1].trial.name, *verdict.names]))
        verdict.trials = [attempt.trial for attempt in attempts]
        return attempts[-1].result

    def _smaller_than(self, name: str) -> list[Algorithm]:
        """Those known to take less, fastest first, and then those that might."""
        verdict, algorithms = self._verdict, self._task.algorithms
        failed = verdict.trial_of(name)
        most = failed.scratch_bytes if failed and failed.outcome == "ran" else 0
        smaller = [trial.name for trial in ranking(verdict.trials) if trial.scratch_bytes < most]
        settled = {trial.name for trial in verdict.trials if trial.outcome != "out of memory"}
        names = [*smaller, *(other for other in algorithms if other not in settled)]
        return [algorithms[other] for other in names if other != name and other in algorithms]

    def _try_in_turn(
        self,
        algorithms: Sequence[Algorithm],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        attempts: list[Attempt],
    ) -> list[Attempt]:
        """The last of the result has worked."""
        for algorithm in algorithms:
            attempts.append(self._task.attempt(algorithm, partial(algorithm.run, *args, **kwargs)))
            if attempts[-1].trial.outcome == "ran":
                return attempts
        raise self._task.failure(attempts)

    def __repr__(self) -> str:
        return f"<Choice of {self.name!r} for {self.key}>"


class Choices(tuple[Choice, ...]):
    """Printing this gives a table of what was chosen, and why."""

    def __str__(self) -> str:
        if not self:
            return "nothing has been tuned yet"
        rows = [("for", "chosen", "ms", "scratch", "why"), *map(_row, self)]
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        layout = "{:{}}  {:{}}  {:>{}}  {:>{}}  "
        return "\n".join(
            layout.format(*(part for pair in zip(row, widths, strict=False) for part in pair))
            + row[-1]
            for row in rows
        )


def _row(choice: Choice) -> tuple[str, ...]:
    seconds, scratch = choice.seconds, choice.scratch_bytes
    return (
        printable(choice.key),
        printable(choice.name),
        "" if seconds is None else f"{1000 * seconds:.2f}",
        "" if scratch is None else format_size(scratch),
        printable(choice.reason),
    )
