"""The `memstow` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from memstow._errors import ArgumentError, Error
from memstow._text import printable
from memstow._version import __version__

__all__ = ["main"]

_OUT_OF_MEMORY = -1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    from memstow.cli import _build, _check, _info, _plan, _replay, _report, _run

    parser = _Parser(
        prog="memstow",
        description="Fit an unchanged PyTorch program in one number of bytes, with the same bits. "
        "Start with: memstow run --budget auto train.py",
    )
    parser.add_argument("--version", action="version", version=f"memstow {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (_run, _plan, _check, _replay, _report, _info, _build):
        name = command.__name__.rpartition("._")[2]
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status: 2 for bad input, 1 for a failed check."""
    from memstow.cli import _run

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Users' names may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        options = _parser().parse_args(_run.mark_program(words) if words else ["--help"])
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = options.execute(options)
        sys.stdout.flush()
    except Error as error:
        print(f"memstow: {printable(str(error))}", file=sys.stderr)
        return 2
    except MemoryError:
        status = _OUT_OF_MEMORY
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    # This waits until here because the traceback keeps all the memory that the command held.
    if status == _OUT_OF_MEMORY:
        print("memstow: ran out of memory; the input is too large", file=sys.stderr)
        return 2
    return status


def _show_warning(message: object, *_: object, **__: object) -> None:
    print(f"memstow: warning: {message}", file=sys.stderr)
