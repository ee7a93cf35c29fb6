"""Errors that name their file, and atomic writes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from memstow._errors import FileError, FormatError, GraphError, MissingFileError
from memstow._text import printable

FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def naming_file(path: FilePath) -> Iterator[None]:
    """Turns a format or OS error in the body into one line that starts with the file's name."""
    name = os.fspath(path)
    try:
        yield
    except (FormatError, GraphError) as error:
        raise FormatError(printable(f"{name}: {error}")) from None
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(printable(f"{name}: {error.strerror or error}")) from None


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[IO[str]]:
    """Opens a text file that replaces `path` only once it has been written in full.

    A path that is not a regular file, such as a pipe, is written directly.
    """
    with naming_file(path):
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as device:
                yield device
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".memstow-{os.urandom(6).hex()}.tmp")
        try:
            with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
