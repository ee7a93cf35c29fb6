"""Remembers the best algorithm for each key."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachetools import FIFOCache

from memstow._errors import ArgumentError, TuningWarning
from memstow._locks import ProcessLock
from memstow._sizes import parse_size
from memstow._text import listed, printable, quoted
from memstow.runtime._device_interface import DeviceInterface, MeteredDevice
from memstow.runtime._devices import find_device
from memstow.tune._algorithms import Candidates, parse_candidates, ranking
from memstow.tune._choice import Choice, Choices, Decision
from memstow.tune._hardware import processor
from memstow.tune._store import CacheKey, Store
from memstow.tune._trials import Task, run_trials

MODES = ("off", "limited", "fastest")

# How many keys of one family are tuned before tuning is throttled. Keys with no family may belong
# to many ops, so they are allowed more.
_FREE_TUNINGS, _FREE_TUNINGS_WITHOUT_FAMILY = 16, 100
# Once throttled, tuning may take one second plus this share of the time that passes.
_TUNING_SHARE = 0.02
_MOST_UNTIMED = 4096
# A narrow lead on one shape says little about another, so ties are wider when a ranking is reused
# for other shapes.
_TIE_ACROSS_SHAPES = 1.2

# A registry's own lock is held while it writes its file, which a look-up should not wait for.
_untimed_lock = ProcessLock()


def parse_policy(workspace_limit: Any, mode: object) -> tuple[int | None, str]:
    """Checks a workspace limit and a mode. Returns the limit that applies, and the mode."""
    if not isinstance(mode, str) or mode not in MODES:
        raise ArgumentError(f"mode must be one of {listed(MODES)}; got {quoted(mode)}")
    limit = None if workspace_limit is None else parse_size(workspace_limit, "workspace_limit")
    return None if mode == "fastest" else limit, mode


@dataclass
class _Family:
    """What has been tuned for a group of keys that differ only in their shapes."""

    tunings: int = 0
    rankings: dict[int, Sequence[str]] = field(default_factory=dict)
    """The latest ranking for each size of result, keyed by the size's bit length."""

    def ranking_near(self, output_bytes: int) -> Sequence[str]:
        scale = output_bytes.bit_length()
        nearest = min(list(self.rankings), key=lambda known: abs(known - scale), default=0)
        return self.rankings.get(nearest, ())


class Tuner:
    """The part of `memstow.Registry` that knows no framework."""

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, progress: bool | None = None
    ) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise ArgumentError(f"path must be text, a Path or None; got {quoted(path)}")
        self._store = (
            None if path is None else Store(Path(os.path.realpath(os.path.expanduser(path))))
        )
        if self._store and self._store.path.is_dir():
            raise ArgumentError(f"{quoted(str(path))} is a folder; give a file's name")
        self._progress = progress
        self._timed: dict[CacheKey, Choice] = {}
        self._untimed: FIFOCache[tuple[CacheKey, str], Choice] = FIFOCache(_MOST_UNTIMED)
        self._families: dict[Hashable, _Family] = {}
        self._throttled_since: float | None = None
        self._throttled_seconds = 0.0
        self._locks: dict[tuple[int, CacheKey | None], threading.RLock] = {}

    @property
    def path(self) -> Path | None:
        return self._store.path if self._store else None

    @property
    def tunings(self) -> int:
        """How many keys it has timed itself, not counting those that it found in its file."""
        return sum(family.tunings for family in list(self._families.values()))

    def choices(self) -> Choices:
        """The choices that this process has asked for. Print the result, or the registry."""
        with _untimed_lock():
            return Choices([*self._timed.values(), *self._untimed.values()])

    def __str__(self) -> str:
        return str(self.choices())

    def find_or_register(
        self,
        key: object,
        candidates: Candidates,
        workspace_limit: int | str | None = None,
        mode: str = "limited",
        *,
        args: Sequence[Any] = (),
        output_bytes: int | str = 0,
        family: Hashable = None,
        synchronize: Callable[[], object] | None = None,
        device: object = "cpu",
    ) -> Choice:
        """The best of `candidates` for `key`, which are tried only if the key is new.

        Raises `TuningError` if none fits or works, and then remembers nothing.

        Args:
            key: All that decides which is best, such as a tuple of the op's name, shapes and
                types. Keys are the same if their `repr` is.
            candidates: `Algorithm`s, functions, or a dict of functions by name, in order of
                preference. Each may be run several times, so it must leave `args` as they were.
            workspace_limit: The most scratch that a candidate gets, even while it is timed.
            mode: "limited" takes the fastest that fits. "fastest" ignores the limit. "off" times
                nothing, and takes the first that fits.
            args: What the trials call each candidate with.
            output_bytes: The size of a candidate's results, which do not count as scratch.
            family: What keys that differ only in their shapes have in common. Once a family keeps
                forcing new tuning, its new keys mostly borrow the choice of one of like size.
            synchronize: Waits for a device's work, before each look at the clock.
            device: Where scratch is measured. memstow sees a GPU's only once it is installed there.
        """
        limit, mode = parse_policy(workspace_limit, mode)
        label = key if isinstance(key, str) else repr(key)
        output = parse_size(output_bytes, "output_bytes")
        if not isinstance(device, DeviceInterface):
            device = MeteredDevice(find_device(device), synchronize)
        task = Task(label, parse_candidates(candidates), limit, output, device)
        cache_key = CacheKey(repr(key), limit, processor(), *self._software())
        if choice := self._cached(cache_key, task, mode):
            return choice
        self._install_hooks()
        with self._lock(cache_key):
            try:
                return self._cached(cache_key, task, mode) or self._decide(
                    cache_key, task, mode, args, family
                )
            finally:
                if self._untimed_choice(cache_key, mode):
                    self._locks.pop((os.getpid(), cache_key), None)

    def _install_hooks(self) -> None:
        """Makes the frameworks' allocations visible."""
        raise NotImplementedError

    def _software(self) -> tuple[int, str | None]:
        """The number of threads, and PyTorch's version."""
        raise NotImplementedError

    def _lock(self, cache_key: CacheKey | None) -> "threading.RLock":
        """The lock for one key, or with None for the registry's own state.

        Locks are kept by process id, since a forked child would inherit those that are held.
        """
        return self._locks.setdefault((os.getpid(), cache_key), threading.RLock())

    def _cached(self, cache_key: CacheKey, task: Task, mode: str) -> Choice | None:
        timed = None if mode == "off" else self._timed.get(cache_key)
        known = timed or self._untimed_choice(cache_key, mode)
        return Choice(task, known._decision) if known and task.offers(known.name) else None

    def _untimed_choice(self, cache_key: CacheKey, mode: str) -> Choice | None:
        with _untimed_lock():
            return self._untimed.get((cache_key, mode))

    def _decide(
        self, cache_key: CacheKey, task: Task, mode: str, args: Sequence[Any], family_key: Hashable
    ) -> Choice:
        """Chooses for a new key: from the file, by timing, or from the family if throttled."""
        if mode == "off":
            return self._choose_untimed(cache_key, task, mode, (), "tuning is off")
        family = self._families.setdefault((family_key, cache_key[1:]), _Family())
        # A key that holds an object's address means nothing to another process, so it is not
        # stored.
        store = None if " at 0x" in cache_key.key else self._store
        decision = Decision.of((store and store.find(cache_key)) or ())
        if not decision.names or not task.offers(decision.names[0]):
            free_tunings = _FREE_TUNINGS_WITHOUT_FAMILY if family_key is None else _FREE_TUNINGS
            is_throttled = family.tunings >= free_tunings
            if is_throttled and not self._has_time(task.label, free_tunings):
                untimed_reason = "not timed, since shapes keep changing"
                return self._choose_untimed(
                    cache_key, task, mode, family.ranking_near(task.output_bytes), untimed_reason
                )
            start = time.monotonic()
            trials = run_trials(task, args, self._progress)
            with self._lock(None):
                family.tunings += 1
                self._throttled_seconds += time.monotonic() - start if is_throttled else 0
                # Running out of memory may be temporary, so it must not decide for later processes.
                if store and all(trial.outcome != "out of memory" for trial in trials):
                    store.add(cache_key, trials)
            decision = Decision.of(trials)
        for_other_shapes = ranking(decision.trials, _TIE_ACROSS_SHAPES)
        family.rankings[task.output_bytes.bit_length()] = [trial.name for trial in for_other_shapes]
        self._timed[cache_key] = _without_callables(task, decision)
        return Choice(task, decision)

    def _has_time(self, label: str, free_tunings: int) -> bool:
        """Whether throttled tuning has time for another key. Warns when throttling begins."""
        with self._lock(None):
            is_first = self._throttled_since is None
            since = self._throttled_since = self._throttled_since or time.monotonic()
        if is_first:
            warnings.warn(
                f"new shapes keep forcing new tuning ({free_tunings} so far, and now "
                f"{printable(label)}), so from here on most will borrow a choice. Pad the "
                "inputs to a few sizes to have each tuned",
                TuningWarning,
                stacklevel=1,
            )
        return self._throttled_seconds < 1 + _TUNING_SHARE * (time.monotonic() - since)

    def _choose_untimed(
        self,
        cache_key: CacheKey,
        task: Task,
        mode: str,
        preferred: Sequence[str],
        untimed_reason: str,
    ) -> Choice:
        """Chooses without timing: the first that fits, trying `preferred` before the rest."""
        listed_order = sorted(task.algorithms, key=lambda name: task.algorithms[name].fallback)
        names = [
            name for name in dict.fromkeys([*preferred, *listed_order]) if name in listed_order
        ]
        names.sort(key=lambda name: not task.allows(task.algorithms[name]))
        if not task.allows(task.algorithms[names[0]]):
            raise task.failure([task.attempt(each, each.run) for each in task.algorithms.values()])
        decision = Decision(names, untimed_reason=untimed_reason)
        kept = _without_callables(task, decision)
        with _untimed_lock():
            self._untimed[cache_key, mode] = kept
        return Choice(task, decision)


def _without_callables(task: Task, decision: Decision) -> Choice:
    """A Choice to keep, without the caller's functions, which may hold on to their tensors."""
    return Choice(task._replace(algorithms={}, device=MeteredDevice(find_device("cpu"))), decision)
