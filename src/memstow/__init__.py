"""Run tensor programs in the least memory they can have, as fast as the fastest malloc.

Importing memstow changes nothing and imports no framework.
"""

from memstow._errors import (
    ArgumentError,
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
from memstow.formats._load import load
from memstow.formats._plan_reader import check
from memstow.formats._plan_writer import save_plan
from memstow.planning._graph import Graph, Op
from memstow.planning._pack import Packing, pack
from memstow.planning._plan import BucketPlan, Plan
from memstow.planning._planner import plan, plan_buckets
from memstow.planning._trace import Buffer, Trace
from memstow.runtime._heap import memory_info, release, reset_peak, stats
from memstow.runtime._stats import Stats
from memstow.torch._install import install

__all__ = [
    "ArgumentError",
    "BucketPlan",
    "Buffer",
    "DeviceError",
    "Error",
    "FileError",
    "FormatError",
    "Graph",
    "GraphError",
    "HookError",
    "HookWarning",
    "InputWarning",
    "Op",
    "Packing",
    "Plan",
    "PlanError",
    "Stats",
    "Trace",
    "__version__",
    "check",
    "install",
    "load",
    "memory_info",
    "pack",
    "plan",
    "plan_buckets",
    "release",
    "reset_peak",
    "save_plan",
    "stats",
]
