"""The public names that need the planner, which the package loads on first use."""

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

__all__ = [
    "BucketPlan",
    "Buffer",
    "Graph",
    "Op",
    "Packing",
    "Plan",
    "Replay",
    "ReplayOutcome",
    "Trace",
    "check",
    "load",
    "pack",
    "plan",
    "plan_buckets",
    "replay",
    "save_plan",
    "save_report",
]
