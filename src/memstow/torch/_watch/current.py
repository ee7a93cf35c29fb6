"""Lets the compile backend find the watcher, without importing it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memstow.torch._watch.watcher import Watcher

watcher: "Watcher | None" = None
