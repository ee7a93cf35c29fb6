"""Run tensor programs in the least memory they can have, as fast as the fastest malloc.

Importing memstow changes nothing and imports no framework.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from memstow import numpy as numpy
from memstow._errors import (
    ArgumentError,
    BlockError,
    BudgetError,
    BudgetWarning,
    DeviceError,
    Error,
    FileError,
    FormatError,
    GraphError,
    HookError,
    HookWarning,
    InputWarning,
    Leak,
    LeakError,
    OutOfMemoryError,
    PlanError,
)
from memstow._frameworks import no_leaks, static
from memstow._version import __version__
from memstow.report._explanation import Explanation, GraphReport
from memstow.runtime._blocks import Block, Tensor
from memstow.runtime._devices import memory_info, release, reset_peak, stats
from memstow.runtime._manager import Allocator, allocator
from memstow.runtime._stats import Stats
from memstow.runtime._step_stats import StepStats
from memstow.runtime._workspace import workspace
from memstow.torch._explain import explain
from memstow.torch._install import install

if TYPE_CHECKING:
    from memstow._lazy_api import (
        BucketPlan,
        Buffer,
        Graph,
        Op,
        Packing,
        Plan,
        Replay,
        ReplayOutcome,
        Trace,
        check,
        load,
        pack,
        plan,
        plan_buckets,
        replay,
        save_plan,
        save_report,
    )
else:
    # Loaded on first use, since every process under `memstow run` imports this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'memstow' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module("memstow._lazy_api"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Allocator",
    "ArgumentError",
    "Block",
    "BlockError",
    "BucketPlan",
    "BudgetError",
    "BudgetWarning",
    "Buffer",
    "DeviceError",
    "Error",
    "Explanation",
    "FileError",
    "FormatError",
    "Graph",
    "GraphError",
    "GraphReport",
    "HookError",
    "HookWarning",
    "InputWarning",
    "Leak",
    "LeakError",
    "Op",
    "OutOfMemoryError",
    "Packing",
    "Plan",
    "PlanError",
    "Replay",
    "ReplayOutcome",
    "Stats",
    "StepStats",
    "Tensor",
    "Trace",
    "__version__",
    "allocator",
    "check",
    "explain",
    "install",
    "load",
    "memory_info",
    "no_leaks",
    "pack",
    "plan",
    "plan_buckets",
    "release",
    "replay",
    "reset_peak",
    "save_plan",
    "save_report",
    "static",
    "stats",
    "workspace",
]
