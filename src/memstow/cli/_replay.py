"""Run a trace through each allocator and a static plan, beside what PyTorch reserved."""

import argparse
import dataclasses
import json

from memstow._errors import ArgumentError
from memstow._sizes import parse_size
from memstow.cli._options import add_device_option, naming_input
from memstow.runtime._settings import KINDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace",
        metavar="TRACE",
        help="a PyTorch memory snapshot, profiler trace, saved trace or buffer CSV, gzipped or not",
    )
    parser.add_argument(
        "--allocator",
        action="append",
        choices=(*KINDS, "static"),
        metavar="KIND",
        help=f"{', '.join(KINDS)} or static; may be repeated (default: all)",
    )
    parser.add_argument("--capacity", metavar="SIZE", help="say what would fit a device this size")
    add_device_option(parser)
    parser.add_argument(
        "--timeout", type=float, default=0.5, metavar="S", help="for the static plan (default: 0.5)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def execute(options: argparse.Namespace) -> int:
    import memstow

    capacity = None if options.capacity is None else parse_size(options.capacity, "--capacity")
    trace = memstow.load(options.trace, device=options.device)
    if not isinstance(trace, memstow.Trace):
        raise ArgumentError(f"{options.trace}: it is a graph, not a trace; try `memstow plan`")
    kinds = options.allocator or (*KINDS, "static")
    with naming_input(options.trace):
        result = memstow.replay(trace, kinds, capacity, timeout=options.timeout)
    print(json.dumps(dataclasses.asdict(result)) if options.json else result)
    return 0
