"""A lock that a forked child can use."""

import os
import threading


class ProcessLock:
    """Reentrant, and made once for the life of the process.

    Another thread may hold it at a fork and would never release the child's copy, so the child
    gets a new one.
    """

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def __call__(self) -> "threading.RLock":
        return self._lock

    def _renew(self) -> None:
        self._lock = threading.RLock()
