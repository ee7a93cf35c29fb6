"""Replaces functions of other libraries while any model is fitted, and puts them back."""

from typing import Any

_applied: dict[tuple[int, str], tuple[Any, Any, Any]] = {}


def patch(holder: Any, name: str, wrap: Any) -> None:
    """Sets an attribute to `wrap(original)`, unless that has been done."""
    if (id(holder), name) not in _applied:
        original = vars(holder)[name]
        replacement = wrap(original)
        setattr(holder, name, replacement)
        _applied[id(holder), name] = holder, original, replacement


def remove_all() -> None:
    """Restores the originals. One that someone else has wrapped since stays, and does nothing."""
    for key, (holder, original, replacement) in list(_applied.items()):
        if vars(holder).get(key[1]) is replacement:
            setattr(holder, key[1], original)
            del _applied[key]
