"""Measures and times algorithms, each under a cap on what it may allocate."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from memstow import _core
from memstow._errors import TuningError
from memstow._sizes import format_size
from memstow._text import printable
from memstow.runtime._device_interface import DeviceInterface, LimitExceededError
from memstow.tune._algorithms import Algorithm, Trial, is_out_of_memory

# A first run may build its kernel, which takes up to this long.
_WARM_UP_SECONDS = 0.03
# Algorithms within this factor of the best time are timed again in further rounds.
_FINALIST_RATIO = 1.35
# For the first rounds, the first listed algorithm may be this much further behind.
_RETRY_RATIO = 2
_MOST_ROUNDS = 12
_FINAL_SECONDS = 0.15
_LEAST_ROUNDS = 2


class Task(NamedTuple):
    """One key to choose an algorithm for, with its candidates and its limit."""

    label: str
    algorithms: Mapping[str, Algorithm]
    limit: int | None
    output_bytes: int
    device: DeviceInterface

    def allows(self, algorithm: Algorithm) -> bool:
        """Whether the algorithm's declared workspace is within the limit."""
        return self.limit is None or algorithm._declared_bytes <= self.limit

    def offers(self, name: str) -> bool:
        return name in self.algorithms and self.allows(self.algorithms[name])

    def attempt(self, algorithm: Algorithm, run: Callable[[], Any]) -> "Attempt":
        """Calls `run` once under the limit, and reports how the algorithm did."""
        name, declared = algorithm.name, algorithm._declared_bytes
        if not self.allows(algorithm):
            return Attempt(Trial(name, "too large", declared))
        cap = None if self.limit is None else self.limit + self.output_bytes
        try:
            result, peak_bytes, seconds = self.device.measure(run, limit=cap)
        except LimitExceededError as error:
            return Attempt(Trial(name, "stopped", error.wanted_bytes - self.output_bytes))
        except Exception as error:
            outcome = "out of memory" if is_out_of_memory(error) else "failed"
            text = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            # The traceback is dropped, since its frames hold memory that the next algorithm needs.
            return Attempt(Trial(name, outcome, error=text), error=error.with_traceback(None))
        scratch = max(peak_bytes - self.output_bytes, declared)
        return Attempt(Trial(name, "ran", scratch, seconds), result)

    def failure(self, attempts: Sequence["Attempt"]) -> BaseException:
        """The error to raise when no algorithm has worked."""
        trials = [attempt.trial for attempt in attempts]
        errors = [attempt.error for attempt in attempts if attempt.error]
        if shortage := next(filter(is_out_of_memory, reversed(errors)), None):
            return shortage
        known = [t.scratch_bytes for t in trials if t.outcome == "too large"]
        bounds = [t.scratch_bytes for t in trials if t.outcome == "stopped"]
        least = min(known or bounds, default=None)
        summary = f"no algorithm works for {self.label}"
        if self.limit is not None and least is not None:
            summary = (
                f"no algorithm for {self.label} fits the workspace limit of {_exact(self.limit)}; "
                f"the least that would do is {_exact(least)}{'' if known else ' or more'}"
            )
        error = TuningError(printable(f"{summary}. Tried: {'; '.join(map(str, trials))}"), least)
        error.__cause__ = errors[0] if errors else None
        return error


class Attempt(NamedTuple):
    """One run of an algorithm, with what it returned or raised."""

    trial: Trial
    result: Any = None
    error: BaseException | None = None


def _exact(nbytes: int) -> str:
    return f"{nbytes} bytes" if nbytes < 1024 else f"{format_size(nbytes)} ({nbytes} bytes)"


def run_trials(task: Task, args: Sequence[Any], shows_progress: bool | None) -> list[Trial]:
    """Times a task's algorithms and returns their trials. Raises if none works."""
    task.device.empty_cache()
    _core.interrupt_step()
    attempts: dict[str, Attempt] = {}

    def best_seconds() -> float:
        times = (each.trial.seconds for each in attempts.values())
        return min((seconds for seconds in times if seconds is not None), default=math.inf)

    def run_again(algorithm: Algorithm) -> float:
        attempt = task.attempt(algorithm, lambda: algorithm.run(*args))._replace(result=None)
        earlier = attempts.get(algorithm.name, attempt).trial
        if attempt.trial.seconds is not None and earlier.seconds is not None:
            merged = earlier._replace(
                scratch_bytes=max(earlier.scratch_bytes, attempt.trial.scratch_bytes),
                seconds=min(earlier.seconds, attempt.trial.seconds),
            )
            attempt = Attempt(merged)
        attempts[algorithm.name] = attempt
        return math.inf if attempt.trial.seconds is None else attempt.trial.seconds

    ordered = sorted(task.algorithms.values(), key=lambda algorithm: algorithm.fallback)
    with task.device.unmeasured(), _progress(task, shows_progress) as advance:
        for algorithm in ordered:
            best = best_seconds()
            if algorithm.fallback and best < math.inf:
                break
            if run_again(algorithm) < 2 * best + _WARM_UP_SECONDS and not algorithm.fallback:
                run_again(algorithm)
            advance()
        # The algorithms that are close take turns, so that a burst of noise cannot decide.
        deadline = time.perf_counter() + _FINAL_SECONDS
        for number in range(_MOST_ROUNDS):
            bar = _FINALIST_RATIO * best_seconds()
            close = [name for name, each in attempts.items() if (each.trial.seconds or bar) < bar]
            # The first listed gets another chance, in case noise slowed both of its first runs.
            first = attempts[ordered[0].name].trial
            if number < _LEAST_ROUNDS and bar <= (first.seconds or 0) < _RETRY_RATIO * bar:
                close.append(first.name)
            if len(close) < 2 or (number >= _LEAST_ROUNDS and time.perf_counter() > deadline):
                break
            for name in close:
                run_again(task.algorithms[name])
    if best_seconds() == math.inf:
        raise task.failure(list(attempts.values()))
    return [attempt.trial for attempt in attempts.values()]


@contextlib.contextmanager
def _progress(task: Task, is_shown: bool | None) -> Iterator[Callable[[], object]]:
    if not (_is_terminal() if is_shown is None else is_shown):
        yield lambda: None
        return
    from tqdm import tqdm

    total = sum(not algorithm.fallback for algorithm in task.algorithms.values())
    layout = "memstow is tuning {bar:12} {n}/{total} {desc}"
    with tqdm(desc=printable(task.label), total=total, leave=False, bar_format=layout) as bar:
        yield bar.update


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False
