"""Check that a plan is safe, and name the tensors that collide if it is not."""

import argparse
import dataclasses
import math
import sys

from memstow._errors import ArgumentError, PlanError
from memstow._sizes import format_size, parse_alignment, parse_size
from memstow.cli._options import add_source_options, parse_dims


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "memstow check [options] (SOLVED.csv | GRAPH PLAN)"
    parser.add_argument("file", help="a CSV file with offsets, or a graph or trace")
    parser.add_argument("plan", nargs="?", help="the plan for that graph or trace, JSON or CSV")
    add_source_options(parser, "a symbolic dimension; a JSON plan remembers its own")
    parser.add_argument("--bucket", help="which plan to take from a file of several")
    parser.add_argument("--alignment", default=1, metavar="N", help="require this alignment too")
    parser.add_argument("--capacity", metavar="SIZE", help="require that it fits in this too")


def execute(options: argparse.Namespace) -> int:
    from memstow.formats._load import load
    from memstow.formats._plan_reader import read_solved_table, select_plans
    from memstow.planning._graph import Graph
    from memstow.planning._trace import Trace
    from memstow.planning._validator import Layout, validate

    alignment = parse_alignment(options.alignment)
    capacity = None if options.capacity is None else parse_size(options.capacity, "capacity")
    values = parse_dims(options.dim)
    if any(len(each) > 1 for each in values.values()):
        raise ArgumentError("check takes one value for each --dim")
    dims = {name: each[0] for name, each in values.items()}

    cases: list[tuple[Graph | Trace, Layout]]
    if options.plan is None:
        cases = [read_solved_table(options.file)]
    else:
        cases = [
            (load(options.file, {**stored.dims, **dims}, device=options.device), stored.layout)
            for stored in select_plans(options.plan, options.bucket, options.file, dims)
        ]
    for source, layout in cases:
        limits = [limit for limit in (layout.arena_bytes, capacity) if limit is not None]
        required = dataclasses.replace(
            layout,
            arena_bytes=min(limits, default=None),
            alignment=math.lcm(layout.alignment, alignment),
        )
        try:
            height = validate(source, required)
        except PlanError as error:
            for problem in error.problems:
                print(f"{options.plan or options.file}: {problem}", file=sys.stderr)
            return 1
        print(f"valid: {len(layout.offsets):,} offsets in {format_size(height)} ({height:,} bytes)")
    return 0
