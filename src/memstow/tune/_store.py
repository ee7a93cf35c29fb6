"""The file in which a registry keeps its trials, and which processes may share."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from memstow._errors import Error, FormatError, InputWarning
from memstow._paths import atomic_write
from memstow._text import printable, quoted
from memstow.formats import _files
from memstow.tune._algorithms import Trial

FORMAT = "memstow-tuning"
_VERSION = 1
_LOCK_SECONDS = 10


class CacheKey(NamedTuple):
    """All that must be the same for a stored choice to be reused."""

    key: str
    limit: int | None
    hardware: str
    threads: int
    torch: str | None


Records = dict[CacheKey, list[Trial]]


class _ForeignFileError(Exception):
    """The path holds another format or a newer version, so it must not be overwritten."""


class Store:
    """Reads and writes the file of trials. An unusable file gives a warning, never an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._records: Records = {}
        self._stamp: object = None
        self._is_writable = True

    def find(self, cache_key: CacheKey) -> list[Trial] | None:
        if cache_key not in self._records:
            with self._warning_on_failure():
                try:
                    self._refresh()
                except FormatError:
                    # Read it again under the lock, in case another process has just repaired it.
                    with self._locked():
                        self._refresh_or_set_aside()
        return self._records.get(cache_key)

    def add(self, cache_key: CacheKey, trials: list[Trial]) -> None:
        if not self._is_writable:
            return
        with self._warning_on_failure(), self._locked():
            self._refresh_or_set_aside()
            records = {**self._records, cache_key: trials}
            lines = (
                json.dumps({**at._asdict(), "trials": [trial._asdict() for trial in tried]})
                for at, tried in records.items()
            )
            with atomic_write(self.path) as file:
                file.write(f'{{"format": "{FORMAT}", "version": {_VERSION}, "choices": [\n')
                file.write(",\n".join(lines) + "\n]}\n")
            self._records, self._stamp = records, self._current_stamp()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.path}.lock", timeout=_LOCK_SECONDS):
            yield

    @contextlib.contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """Turns a failure to use the file into one warning, and stops further writes."""
        try:
            yield
        except (OSError, Error, _ForeignFileError) as error:
            if self._is_writable:
                _warn(f"new choices will not be saved in {self.path}: {error}")
            self._is_writable = False

    def _current_stamp(self) -> object:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _refresh(self) -> None:
        """Reads the file again if it has changed."""
        if not self.path.exists() or (stamp := self._current_stamp()) == self._stamp:
            return
        if not self.path.is_file():
            raise _ForeignFileError("it is not a file")
        text = _files.read_text(self.path)
        self._records = {
            **self._records,
            **(_read(_files.parse_json(text)) if text.strip() else {}),
        }
        self._stamp = stamp

    def _refresh_or_set_aside(self) -> None:
        try:
            self._refresh()
        except FormatError as error:
            names = (f"{self.path}.damaged{f'-{number}' if number else ''}" for number in count())
            aside = next(name for name in names if not os.path.lexists(name))
            self.path.rename(aside)
            _warn(f"{self.path} is damaged, and was set aside as {aside}: {error}")


def _warn(message: str) -> None:
    warnings.warn(printable(message), InputWarning, stacklevel=1)


def _read(document: object) -> Records:
    if not isinstance(document, dict) or "format" not in document:
        raise FormatError(f'it lacks "format": "{FORMAT}"')
    if document["format"] != FORMAT:
        raise _ForeignFileError(f"it is a file of the format {quoted(document['format'])}")
    if type(version := document.get("version")) is int and version > _VERSION:
        raise _ForeignFileError(
            f"it has format version {quoted(version)}, which needs a newer memstow"
        )
    _files.require_version(document, _VERSION)
    if not isinstance(choices := document.get("choices"), list):
        raise FormatError('"choices" must be a list')
    return dict(map(_read_choice, choices))


def _read_choice(choice: object) -> tuple[CacheKey, list[Trial]]:
    match choice:
        case {
            "key": str(key),
            "limit": int() | None as limit,
            "hardware": str(hardware),
            "threads": int(threads),
            "torch": str() | None as torch,
            "trials": list(trials),
        }:
            return CacheKey(key, limit, hardware, threads, torch), list(map(_read_trial, trials))
    raise FormatError(f"a choice lacks a field, or has one of the wrong type: {quoted(choice)}")


def _read_trial(trial: object) -> Trial:
    match trial:
        case {
            "name": str(name),
            "outcome": str(outcome),
            "scratch_bytes": int(scratch),
            "seconds": int() | float() | None as seconds,
            "error": str(error),
        } if 0 <= scratch < 2**64 and 0 <= (seconds or 0) < 2**64:
            return Trial(name, outcome, scratch, seconds, error)
    raise FormatError(f"a trial lacks a field, or has an impossible one: {quoted(trial)}")
