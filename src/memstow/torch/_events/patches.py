"""Replaces functions of other libraries, and puts them back."""

from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._applied: dict[tuple[int, str, str], tuple[Any, Any, Any]] = {}

    def apply(self, holder: Any, name: str, wrap: Callable[[Any], Any], tag: str = "") -> None:
        """Sets an attribute to `wrap(original)`, unless that has been done under this tag."""
        if (id(holder), name, tag) not in self._applied:
            original = vars(holder).get(name)
            replacement = wrap(original or getattr(holder, name))
            setattr(holder, name, replacement)
            self._applied[id(holder), name, tag] = holder, original, replacement

    def undo(self) -> None:
        """Restores the originals. One that someone else has wrapped since stays, and is idle."""
        for key, (holder, original, replacement) in reversed(list(self._applied.items())):
            if vars(holder).get(key[1]) is replacement:
                if original is None:
                    delattr(holder, key[1])
                else:
                    setattr(holder, key[1], original)
                del self._applied[key]
