"""Run tensor programs in the least memory they can have, as fast as the fastest malloc.

Importing memstow changes nothing and imports no framework.
"""

from memstow._errors import ArgumentError, DeviceError, Error, HookError, HookWarning
from memstow._version import __version__
from memstow.runtime._heap import memory_info, release, reset_peak, stats
from memstow.runtime._stats import Stats
from memstow.torch._install import install

__all__ = [
    "ArgumentError",
    "DeviceError",
    "Error",
    "HookError",
    "HookWarning",
    "Stats",
    "__version__",
    "install",
    "memory_info",
    "release",
    "reset_peak",
    "stats",
]
