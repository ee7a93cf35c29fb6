"""Run tensor programs in the least memory they can have, as fast as the fastest malloc.

Importing memstow changes nothing and imports no framework.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from memstow._errors import (
    ArgumentError,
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
    PlanError,
)
from memstow._version import __version__
from memstow.report._explanation import Explanation, GraphReport
from memstow.runtime._heap import memory_info, release, reset_peak, stats
from memstow.runtime._stats import Stats
from memstow.runtime._step_stats import StepStats
from memstow.torch._explain import explain
from memstow.torch._install import install
from memstow.torch._static import static

if TYPE_CHECKING:
    from memstow._planner_api import (
        BucketPlan,
        Buffer,
        Graph,
        Op,
        Packing,
        Plan,
        Trace,
        check,
        load,
        pack,
        plan,
        plan_buckets,
        save_plan,
        save_report,
    )
else:
    # Loaded on first use, since every process under `memstow run` imports this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'memstow' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module("memstow._planner_api"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ArgumentError",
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
    "Op",
    "Packing",
    "Plan",
    "PlanError",
    "Stats",
    "StepStats",
    "Trace",
    "__version__",
    "check",
    "explain",
    "install",
    "load",
    "memory_info",
    "pack",
    "plan",
    "plan_buckets",
    "release",
    "reset_peak",
    "save_plan",
    "save_report",
    "static",
    "stats",
]
