"""Small helpers for text. A message that shows a user's value must stay short and on one line."""

import reprlib
from collections.abc import Collection

_brief = reprlib.Repr()
_brief.maxstring = 160
_brief.maxlevel = 2


def quoted(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"
    return _brief.repr(value)


def listed(values: Collection[object], most: int = 12) -> str:
    shown = ", ".join(quoted(value) for value, _ in zip(values, range(most), strict=False))
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"


def printable(text: str) -> str:
    """Line breaks and terminal codes become visible escapes."""
    return text if text.isprintable() else repr(text)[1:-1]


def words(text: str) -> frozenset[str]:
    """A compact way to write a long set of names."""
    return frozenset(text.split())


def is_library(path: str) -> bool:
    """Whether a source file belongs to an installed package or to Python, and not to the user."""
    return "-packages/" in path or "/lib/python3." in path
