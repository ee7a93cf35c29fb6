"""Run a Python program and its Python children on memstow's heap, and within a budget."""

import argparse
import os
import re
import site
import sys
import sysconfig
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from memstow import _core
from memstow._errors import ArgumentError, HookError
from memstow._text import words
from memstow.cli._budget import budget_variables, build_ahead, read_budget
from memstow.cli._options import check_output
from memstow.cli._recording import Request
from memstow.cli._session import open_session
from memstow.runtime._settings import KINDS, default, parse_kind, resolve

_OPTIONS_WITH_VALUE = words("--allocator --budget --device --limit --offload --report --trace")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "memstow run [--budget SIZE|auto|min] [--inexact] [--offload FOLDER|none]\n"
        "                   [--limit SIZE] [--report OUT] [--trace OUT] [--allocator KIND]\n"
        "                   [--device cuda]\n"
        "                   (script.py | command | -m module | -c code) [args ...]"
    )
    parser.add_argument(
        "--budget",
        metavar="SIZE",
        help="hold the program to this many bytes of live tensors (such as 2GiB), with "
        "'auto' to what the container or GPU has room for, or with 'min' to the least that "
        "costs little time",
    )
    parser.add_argument(
        "--inexact", action="store_true", help="let the budget change the rounding of results"
    )
    parser.add_argument(
        "--offload",
        metavar="FOLDER",
        help="where the budget may offload tensors, or 'none' to keep them all on the device",
    )
    parser.add_argument(
        "--limit",
        metavar="SIZE",
        help="raise an out-of-memory error past this many reserved bytes in a process (such as "
        "4GiB), or with 'auto' when the container or machine has no more",
    )
    parser.add_argument(
        "--report", metavar="OUT", help="at the end, write a web page on where the memory went"
    )
    parser.add_argument("--trace", metavar="OUT", help="save what --report records, as a trace")
    parser.add_argument(
        "--allocator", choices=KINDS, metavar="KIND", help=f"{', '.join(KINDS)} (the default)"
    )
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help="with cuda, PyTorch's and CuPy's GPU memory in place of main memory",
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="whatever would follow `python`, or a Python command such as torchrun",
    )


def mark_program(given: list[str]) -> list[str]:
    """Puts "--" where memstow's options end, so that all the rest is left for python."""
    if given[0] != "run":
        return given
    end = 1
    while end < len(given) and given[end] != "--" and given[end].startswith(("--", "-h")):
        end += 2 if given[end] in _OPTIONS_WITH_VALUE else 1
    if end >= len(given) or given[end] == "--":
        return given
    return [*given[:end], "--", *given[end:]]


def execute(options: argparse.Namespace) -> NoReturn:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise ArgumentError("nothing to run; try `memstow run train.py` or `memstow run -m module`")
    if program[0] in ("python", "python3") and not os.path.exists(program[0]):
        raise ArgumentError(f"leave out `{program[0]}`: `memstow run` stands in its place")
    for word in takewhile(lambda word: re.fullmatch(r"-[bBdEiIOPqsSuvx]+", word), program):
        if "S" in word:
            raise ArgumentError("python's -S skips the start-up file that memstow needs; drop it")
    # Settings are checked now, or a bad one would show only when the program imports a framework.
    kind = parse_kind(options.allocator or default("heap"))
    resolve(kind, {} if options.limit is None else {"limit": options.limit})
    report = _request(options, program)
    if options.device == "cuda":
        _core.load_cuda_driver()
    budget = budget_variables(options.budget, options.inexact, options.offload, options.device)
    _require_startup_file()
    if read_budget({**os.environ, **budget}) or (report and report.page):
        build_ahead()
    # Becoming python, in the same process, leaves signals, exit status and tracebacks its own.
    environment = open_session(options.limit, options.allocator, options.device, report)
    command = [sys.executable, _find_script(program[0]), *program[1:]]
    os.execve(sys.executable, command, environment | budget)


def _request(options: argparse.Namespace, program: list[str]) -> Request | None:
    paths = options.report, options.trace
    if paths == (None, None):
        return None
    if options.device == "cuda":
        raise ArgumentError("a GPU is recorded by PyTorch's own allocator, so leave out --device")
    for path in paths:
        if path is not None:
            check_output(path, program)
    kept = {"--limit": options.limit, "--allocator": options.allocator}
    settings = [word for option in kept.items() if option[1] is not None for word in option]
    # The program may change its folder.
    page, trace = (path and os.path.abspath(path) for path in paths)
    if page == trace:
        raise ArgumentError("the trace would overwrite the report; choose another name")
    return Request(page, trace, [*settings, *program])


def _find_script(word: str) -> str:
    """A command such as torchrun is a script beside this Python, unless a file has that name."""
    if "/" in word or os.path.exists(word):
        return word
    path = Path(sysconfig.get_path("scripts"), word)
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except OSError:
        return word
    return str(path) if start.startswith(b"#!") and b"python" in start else word


def _require_startup_file() -> None:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    if not any(os.path.exists(os.path.join(folder, "memstow.pth")) for folder in folders):
        raise HookError(
            "`memstow run` needs memstow installed in this Python's site-packages, not through "
            "--target or PYTHONPATH; install it there, or call memstow.install() in the program"
        )
