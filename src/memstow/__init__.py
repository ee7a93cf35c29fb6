"""Run tensor programs in the least memory they can have, as fast as the fastest malloc.

Importing memstow changes nothing and imports no framework.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from memstow import cupy as cupy
from memstow import executorch as executorch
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
    RecomputeError,
    TuningError,
    TuningWarning,
)
from memstow._frameworks import no_leaks, static
from memstow._version import __version__
from memstow.runtime._blocks import Block, Tensor
from memstow.runtime._devices import memory_info, release, reset_peak, stats
from memstow.runtime._manager import Allocator, allocator
from memstow.runtime._stats import Stats
from memstow.runtime._step_stats import StepStats
from memstow.runtime._workspace import workspace
from memstow.torch._explain import explain
from memstow.torch._explanation import Explanation, GraphReport, JobReport, SliceReport
from memstow.torch._hooks.install import install

if TYPE_CHECKING:
    from memstow._fit_api import fit, unfit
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
    from memstow._tuning_api import (
        Algorithm,
        Choice,
        Choices,
        Registry,
        Trial,
        conv_choices,
        tune_convs,
        untune_convs,
    )
else:
    # Loaded on first use, since every process under `memstow run` imports this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'memstow' has no attribute {name!r}")
        modules = map(
            _import_module, ("memstow._fit_api", "memstow._tuning_api", "memstow._lazy_api")
        )
        value = globals()[name] = next(
            getattr(each, name) for each in modules if name in each.__all__
        )
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Algorithm",
    "Allocator",
    "ArgumentError",
    "Block",
    "BlockError",
    "BucketPlan",
    "BudgetError",
    "BudgetWarning",
    "Buffer",
    "Choice",
    "Choices",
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
    "JobReport",
    "Leak",
    "LeakError",
    "Op",
    "OutOfMemoryError",
    "Packing",
    "Plan",
    "PlanError",
    "RecomputeError",
    "Registry",
    "Replay",
    "ReplayOutcome",
    "SliceReport",
    "Stats",
    "StepStats",
    "Tensor",
    "Trace",
    "Trial",
    "TuningError",
    "TuningWarning",
    "__version__",
    "allocator",
    "check",
    "conv_choices",
    "explain",
    "fit",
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
    "tune_convs",
    "unfit",
    "untune_convs",
    "workspace",
]
