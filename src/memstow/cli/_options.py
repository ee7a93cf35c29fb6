"""Options that several commands share."""

import argparse
import contextlib
import os
from collections.abc import Iterator

from memstow._errors import ArgumentError
from memstow._text import quoted

FILE_KINDS = (
    "a saved trace, buffer CSV, graph JSON, ONNX, a torch.export archive, a PyTorch memory "
    "snapshot or a profiler trace, gzipped or not"
)


def add_source_options(parser: argparse.ArgumentParser, dim_help: str) -> None:
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=N", help=dim_help)
    add_device_option(parser)


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="which device of a recording to read, such as cuda:1 (default: the busiest)",
    )


def parse_dims(settings: list[str]) -> dict[str, list[int]]:
    """Each name's values, from any number of NAME=N or NAME=N,M."""
    dims: dict[str, list[int]] = {}
    for setting in settings:
        name, _, values = setting.rpartition("=")
        words = [word.strip() for word in values.split(",")]
        if not name or not all(word.isdecimal() and len(word) < 30 for word in words):
            raise ArgumentError(f"--dim takes NAME=N, such as batch_size=32; got {quoted(setting)}")
        dims[name] = list(dict.fromkeys([*dims.get(name, []), *map(int, words)]))
    return dims


def check_output(output: str, inputs: list[str]) -> None:
    """Raises if the output path is unusable or is an input. Call it before any long work."""
    if not os.path.isdir(os.path.dirname(output) or "."):
        raise ArgumentError(f"{output}: its folder does not exist")
    if os.path.isdir(output) or not output:
        raise ArgumentError(f"{quoted(output)} is a folder or empty; give a file's name")
    if os.path.exists(output) and any(
        os.path.exists(p) and os.path.samefile(p, output) for p in inputs
    ):
        raise ArgumentError(f"{output}: that would overwrite the input; choose another name")


@contextlib.contextmanager
def naming_input(name: str) -> Iterator[None]:
    """Puts the name of the input file in front of an ArgumentError that the body raises."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
