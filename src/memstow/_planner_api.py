"""The planner's public names, which the package loads on first use."""

from memstow.formats._load import load
from memstow.formats._plan_reader import check
from memstow.formats._plan_writer import save_plan
from memstow.planning._graph import Graph, Op
from memstow.planning._pack import Packing, pack
from memstow.planning._plan import BucketPlan, Plan
from memstow.planning._planner import plan, plan_buckets
from memstow.planning._trace import Buffer, Trace
from memstow.report._page import save_report

__all__ = [
    "BucketPlan",
    "Buffer",
    "Graph",
    "Op",
    "Packing",
    "Plan",
    "Trace",
    "check",
    "load",
    "pack",
    "plan",
    "plan_buckets",
    "save_plan",
    "save_report",
]
