"""Keeps a dict that serves as a cache from growing without bound."""

from typing import Any


def make_room(cache: dict[Any, Any], capacity: int) -> None:
    """Evicts the oldest entry if the cache is full. Call it before adding an entry."""
    if len(cache) >= capacity:
        del cache[next(iter(cache))]
