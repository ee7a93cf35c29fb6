"""Write one offline web page on where a trace's or graph's memory goes, and what would save it."""

import argparse

from memstow._errors import ArgumentError
from memstow._text import printable, quoted
from memstow.cli._options import (
    FILE_KINDS,
    add_source_options,
    check_output,
    naming_input,
    parse_dims,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=FILE_KINDS)
    add_source_options(parser, "a symbolic dimension")
    parser.add_argument("--timeout", type=float, default=3, metavar="S", help="default: 3 seconds")
    parser.add_argument("-o", "--output", metavar="OUT", default="report.html", help="the page")


def execute(options: argparse.Namespace) -> int:
    import memstow

    check_output(options.output, [options.file])
    dims = {}
    for name, (value, *others) in parse_dims(options.dim).items():
        if others:
            raise ArgumentError(f"a report is for one shape, but {quoted(name)} has several values")
        dims[name] = value
    source = memstow.load(options.file, dims, device=options.device)
    with naming_input(options.file):
        memstow.save_report(source, options.output, timeout=options.timeout)
    print(f"wrote {printable(options.output)}")
    return 0
