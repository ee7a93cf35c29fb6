"""memstow's errors. Each also derives from the built-in that a caller would catch."""

from collections.abc import Sequence
from typing import NamedTuple


class Leak(NamedTuple):
    """A block that outlived `no_leaks`."""

    nbytes: int
    source: str
    """Who asked for it: "torch", "numpy", "cupy", "direct" or "workspace"."""
    origin: str
    """The line that made it, as "model.py:12". Empty for a thread that Python does not know."""


class Error(Exception):
    """The base of every error that memstow raises."""


class ArgumentError(Error, ValueError, TypeError):
    """An argument has a value or type that cannot be used."""


class DeviceError(Error, RuntimeError, ValueError):
    """A device is unknown or cannot be used."""


class HookError(Error, RuntimeError):
    """A framework's hook could not be built or installed, or the framework is too old."""


class HookWarning(UserWarning):
    """The hook is installed, but something needs attention."""


class OutOfMemoryError(Error, MemoryError, RuntimeError):
    """A direct block cannot be had. The message has requested, live, reserved and limit bytes."""


class BlockError(Error, BufferError, ValueError, RuntimeError):
    """A block has been freed, or cannot be exported in the way that was asked."""


class LeakError(Error, AssertionError, RuntimeError):
    """Blocks outlived `no_leaks`. `leaks` has a `Leak` for each, oldest first."""

    def __init__(self, message: str, leaks: Sequence[Leak] = ()) -> None:
        super().__init__(message)
        self.leaks = tuple(leaks)


class GraphError(Error, ValueError):
    """A graph contradicts itself: a cycle, an unknown tensor, an impossible size."""


class FormatError(Error, ValueError):
    """A file cannot be understood. The message names the file, the place and the cause."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or its folder does not exist."""


class PlanError(Error, ValueError):
    """A plan would corrupt data. `problems` says how, one line each."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class BudgetError(Error, ValueError, RuntimeError):
    """A training step or a compiled graph cannot be held to its budget.

    `least_bytes` is the least budget that it can meet, or None if there is none. Where `fit`
    refuses before a step has run to its end, the figure leaves out what has not been measured.
    `least_inexact_bytes` is the least with `exact=False`, if that would be lower.
    """

    def __init__(
        self, message: str, least_bytes: int | None = None, least_inexact_bytes: int | None = None
    ) -> None:
        super().__init__(message)
        self.least_bytes, self.least_inexact_bytes = least_bytes, least_inexact_bytes


class RecomputeError(Error, RuntimeError):
    """A tensor that `fit` dropped could not be brought back as it was. Discard the gradients."""


class TuningError(Error, RuntimeError, ValueError):
    """No algorithm fits the workspace limit, or works.

    `least_bytes` is the least limit that would do, or None if the limit is not the cause.
    """

    def __init__(self, message: str, least_bytes: int | None = None) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


class TuningWarning(UserWarning):
    """Shapes keep changing, so not all of them will be tuned."""


class BudgetWarning(UserWarning):
    """A budget was passed, or covers less of the program than was asked."""


class InputWarning(UserWarning):
    """Part of an input or of the arguments was ignored."""
