"""Give each tensor of a graph, or buffer of a trace, an offset in one arena."""

import argparse
import itertools
import sys

from memstow.cli._options import (
    FILE_KINDS,
    add_source_options,
    check_output,
    naming_input,
    parse_dims,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help=f"{FILE_KINDS}; several files share one arena",
    )
    add_source_options(parser, "a symbolic dimension; several values (N,M) share one arena")
    parser.add_argument("--reorder", action="store_true", help="search for a better order of ops")
    parser.add_argument(
        "--strategy",
        choices=("offsets", "slots"),
        default="offsets",
        help="slots shares only whole buffers",
    )
    parser.add_argument("--no-inplace", action="store_true", help="no op writes over its input")
    parser.add_argument(
        "--nest", action="store_true", help="parts of a concatenation or split lie inside the whole"
    )
    parser.add_argument("--alignment", metavar="N", help="default: 64 for graphs, 1 for the rest")
    parser.add_argument(
        "--timeout", type=float, default=10, metavar="S", help="default: 10 seconds"
    )
    parser.add_argument("-o", "--output", metavar="OUT", help="write the plan: .csv, or else JSON")
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")


def execute(options: argparse.Namespace) -> int:
    import memstow
    from memstow.formats._plan_writer import write_json

    if options.output:
        check_output(options.output, options.files)
    sources = {
        label: memstow.load(path, dims, device=options.device)
        for label, path, dims in _buckets(options.files, parse_dims(options.dim))
    }
    graphs = {key: each for key, each in sources.items() if isinstance(each, memstow.Graph)}
    if options.no_inplace:
        sources |= {key: graph.without_inplace() for key, graph in graphs.items()}
    arguments = options.reorder, options.strategy, options.alignment or (64 if graphs else 1)
    plan: memstow.Plan | memstow.BucketPlan
    with naming_input(", ".join(options.files)):
        if len(sources) == 1:
            [source] = sources.values()
            plan = memstow.plan(source, *arguments, timeout=options.timeout, nest=options.nest)
        else:
            plan = memstow.plan_buckets(
                sources, *arguments, timeout=options.timeout, nest=options.nest
            )
    if options.output:
        memstow.save_plan(plan, options.output)
    if options.json:
        write_json(plan, sys.stdout)
    else:
        print(plan)
    return 0


def _buckets(paths: list[str], dims: dict[str, list[int]]) -> list[tuple[str, str, dict[str, int]]]:
    """A label, a file and dimensions for each combination. The label has what varies."""
    buckets = []
    for path, values in itertools.product(paths, itertools.product(*dims.values())):
        chosen = dict(zip(dims, values, strict=True))
        varying = [f"{name}={value}" for name, value in chosen.items() if len(dims[name]) > 1]
        label = ",".join(varying if len(paths) == 1 else [path, *varying])
        buckets.append((label, path, chosen))
    return buckets
