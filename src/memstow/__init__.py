"""Fit an unchanged PyTorch program in one number of bytes, with the same bits.

Importing memstow changes nothing and imports no framework.
"""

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
from memstow.torch._explanation import Explanation, GraphReport, JobReport, SliceReport
from memstow.torch._hooks.install import install

if TYPE_CHECKING:
    from memstow._fit_api import fit, unfit
    from memstow._tuning_api import Registry, conv_choices, tune_convs, untune_convs
    from memstow.formats._load import load
    from memstow.formats._plan_reader import check
    from memstow.formats._plan_writer import save_plan
    from memstow.planning._graph import Graph, Op
    from memstow.planning._pack import Packing, pack
    from memstow.planning._plan import BucketPlan, Plan
    from memstow.planning._planner import plan, plan_buckets
    from memstow.planning._trace import Buffer, Trace
    from memstow.report._page import save_report
    from memstow.runtime._replay import Replay, ReplayOutcome, replay
    from memstow.runtime._workspace import workspace
    from memstow.torch._explain import explain
    from memstow.tune._algorithms import Algorithm, Trial
    from memstow.tune._choice import Choice, Choices
else:
    from lazy_loader import attach as _attach

    # Loaded on first use, since every process under `memstow run` imports this package.
    __getattr__ = _attach(
        __name__,
        submod_attrs={
            "_fit_api": ["fit", "unfit"],
            "_tuning_api": ["Registry", "conv_choices", "tune_convs", "untune_convs"],
            "formats._load": ["load"],
            "formats._plan_reader": ["check"],
            "formats._plan_writer": ["save_plan"],
            "planning._graph": ["Graph", "Op"],
            "planning._pack": ["Packing", "pack"],
            "planning._plan": ["BucketPlan", "Plan"],
            "planning._planner": ["plan", "plan_buckets"],
            "planning._trace": ["Buffer", "Trace"],
            "report._page": ["save_report"],
            "runtime._replay": ["Replay", "ReplayOutcome", "replay"],
            "runtime._workspace": ["workspace"],
            "torch._explain": ["explain"],
            "tune._algorithms": ["Algorithm", "Trial"],
            "tune._choice": ["Choice", "Choices"],
        },
    )[0]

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
