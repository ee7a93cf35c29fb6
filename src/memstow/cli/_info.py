"""Show what memstow finds on this system: memory, huge pages, PyTorch and the hook."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(options: argparse.Namespace) -> int:
    from memstow.report._system import inspect_system, render_system

    system = inspect_system()
    print(json.dumps(system, indent=2) if options.json else render_system(system))
    return 0
