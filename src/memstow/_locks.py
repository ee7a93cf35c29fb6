"""A lock that a forked child can use."""

import os
import threading


class ProcessLock:
    """A reentrant lock that is replaced in a forked child. Call it to get the lock.

    Another thread may hold the lock at a fork, and would never release the child's copy. Instances
    are never freed, so create them only at module level.
    """

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def __call__(self) -> "threading.RLock":
        return self._lock

    def _renew(self) -> None:
        self._lock = threading.RLock()
