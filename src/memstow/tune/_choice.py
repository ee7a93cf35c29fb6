"""A chosen algorithm, which falls back on others, and the table of such choices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from memstow._sizes import format_size
from memstow._text import printable
from memstow.tune._algorithms import Algorithm, Trial, is_out_of_memory, ranking
from memstow.tune._trials import Attempt, Task

# After the best algorithm runs out of memory, this many calls go straight to its fallback.
_OOM_FALLBACK_CALLS = 64


@dataclass
class Decision:
    """The outcome of tuning one key, which every Choice for that key shares."""

    names: list[str]
    """The algorithms' names, best first."""
    trials: Sequence[Trial] = ()
    untimed_reason: str = ""
    """Why nothing was timed. Empty if the key was tuned."""
    oom_fallback: str = ""
    """The algorithm that took over when the best one last ran out of memory."""
    fallback_calls_left: int = 0

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> "Decision":
        return cls([trial.name for trial in ranking(trials)], trials)

    def trial_of(self, name: str) -> Trial | None:
        return next((trial for trial in self.trials if trial.name == name), None)


class Choice:
    """The algorithm that was chosen for a key. Calling this runs it, with the arguments given.

    If it runs out of memory, one with less scratch runs in its place.
    """

    def __init__(self, task: Task, decision: Decision) -> None:
        self._task = task
        self._decision = decision

    @property
    def key(self) -> str:
        return self._task.label

    @property
    def name(self) -> str:
        return self._decision.names[0]

    @property
    def trials(self) -> tuple[Trial, ...]:
        return tuple(self._decision.trials)

    @property
    def seconds(self) -> float | None:
        """The chosen algorithm's time, or None if it was not timed."""
        trial = self._decision.trial_of(self.name)
        return None if self._decision.untimed_reason or trial is None else trial.seconds

    @property
    def scratch_bytes(self) -> int | None:
        """The chosen algorithm's scratch, or None until it has run."""
        trial = self._decision.trial_of(self.name)
        return trial.scratch_bytes if trial else None

    @property
    def reason(self) -> str:
        """Why it was chosen: how the runner-up did, and which algorithms were ruled out."""
        decision = self._decision
        runners_up = [] if decision.untimed_reason else ranking(decision.trials)[1:]
        first_listed = [trial for trial in runners_up[1:] if trial is decision.trials[0]]
        ruled_out = [trial for trial in decision.trials if trial.outcome != "ran"]
        parts = [decision.untimed_reason, *map(str, [*runners_up[:1], *first_listed, *ruled_out])]
        if decision.oom_fallback:
            parts.append(f"{decision.oom_fallback} stood in when memory ran out")
        return "; ".join(filter(None, parts)) or "the only one tried"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decision = self._decision
        name = decision.names[0]
        if decision.fallback_calls_left > 0 and decision.oom_fallback in self._task.algorithms:
            decision.fallback_calls_left -= 1
            name = decision.oom_fallback
        if decision.untimed_reason and not decision.trials:
            return self._first_call(args, kwargs)
        try:
            return self._task.algorithms[name].run(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            failed = Attempt(Trial(name, "out of memory"), error=error.with_traceback(None))
        attempts = self._try_in_turn(self._smaller_than(name), args, kwargs, [failed])
        decision.oom_fallback, decision.fallback_calls_left = (
            attempts[-1].trial.name,
            _OOM_FALLBACK_CALLS,
        )
        return attempts[-1].result

    def _first_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an untimed choice for the first time, under the limit, to find one that fits."""
        decision, algorithms = self._decision, self._task.algorithms
        in_turn = [algorithms[name] for name in decision.names if name in algorithms]
        attempts = self._try_in_turn(in_turn, args, kwargs, [])
        decision.names = list(dict.fromkeys([attempts[-1].trial.name, *decision.names]))
        decision.trials = [attempt.trial for attempt in attempts]
        return attempts[-1].result

    def _smaller_than(self, name: str) -> list[Algorithm]:
        """The algorithms known to need less scratch, fastest first, and then those that might."""
        decision, algorithms = self._decision, self._task.algorithms
        failed = decision.trial_of(name)
        most = failed.scratch_bytes if failed and failed.outcome == "ran" else 0
        smaller = [trial.name for trial in ranking(decision.trials) if trial.scratch_bytes < most]
        settled = {trial.name for trial in decision.trials if trial.outcome != "out of memory"}
        names = [*smaller, *(other for other in algorithms if other not in settled)]
        return [algorithms[other] for other in names if other != name and other in algorithms]

    def _try_in_turn(
        self,
        algorithms: Sequence[Algorithm],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        attempts: list[Attempt],
    ) -> list[Attempt]:
        """Tries algorithms until one works, which is the last attempt returned.

        Raises if none does.
        """
        for algorithm in algorithms:
            attempts.append(self._task.attempt(algorithm, partial(algorithm.run, *args, **kwargs)))
            if attempts[-1].trial.outcome == "ran":
                return attempts
        raise self._task.failure(attempts)

    def __repr__(self) -> str:
        return f"<Choice of {self.name!r} for {self.key}>"


class Choices(tuple[Choice, ...]):
    """A tuple of `Choice`s. Printing it gives a table of what was chosen, and why."""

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
