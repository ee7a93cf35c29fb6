"""What the processes of one `memstow run` share, and what they do at a framework's import and exit.

Children leave their counters in a nameless file that the first process holds. So their own output
stays as it was, and a killed run leaves nothing behind.
"""

import atexit
import contextlib
import dataclasses
import fcntl
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from memstow import _core
from memstow import cupy as cupy_hook
from memstow import numpy as numpy_hook
from memstow._errors import Error
from memstow.cli._budget import BUDGET_VARIABLE, apply_budget, read_budget
from memstow.cli._recording import REPORT_VARIABLE, Recording, Request, Written
from memstow.report._run_summary import NOTHING_FITTED, describe_budget, describe_run
from memstow.runtime._devices import stats
from memstow.runtime._settings import KIND_VARIABLE, LIMIT_VARIABLE
from memstow.runtime._stats import Stats
from memstow.torch._hooks import install as torch_hook

# The startup files read this one too.
_PID_VARIABLE = "MEMSTOW_RUN_PID"
_DEVICE_VARIABLE = "MEMSTOW_RUN_DEVICE"
_LEDGER_VARIABLE = "MEMSTOW_RUN_LEDGER"
_RANK_PID_VARIABLE = "MEMSTOW_RUN_RANK_PID"

_refused = False
_is_watching = False
_recording: Recording | None = None
_written: Written | None = None


def open_session(
    limit: str | None, kind: str | None, device: str, report: Request | None
) -> dict[str, str]:
    """The environment for the program that this process is about to become."""
    environment = {**os.environ, _PID_VARIABLE: str(os.getpid()), _DEVICE_VARIABLE: device}
    if limit is not None:
        environment[LIMIT_VARIABLE] = limit
    if kind is not None:
        environment[KIND_VARIABLE] = kind
    environment.pop(REPORT_VARIABLE, None)
    environment.pop(_RANK_PID_VARIABLE, None)
    if report is not None:
        environment[REPORT_VARIABLE] = json.dumps(report)
    with contextlib.suppress(OSError, AttributeError):
        name = f"memstow-{os.urandom(8).hex()}"
        # Descriptors below 3 are avoided, or this could be mistaken for a closed standard stream.
        descriptor = fcntl.fcntl(os.memfd_create(name), fcntl.F_DUPFD, 3)
        environment[_LEDGER_VARIABLE] = f"{descriptor} {name}"
    return environment


def on_import(framework: str) -> None:
    global _refused, _is_watching
    if (install := _hook_for(framework)) is None:
        return
    try:
        install()
        _record(framework)
        if framework == "torch":
            apply_budget()
    except Error as error:
        # Going on would silently drop the limit and the savings that the user asked for.
        print(f"memstow: {error}", file=sys.stderr, flush=True)
        if threading.current_thread() is not threading.main_thread():
            os._exit(2)  # SystemExit would end this thread alone
        _refused = True
        raise SystemExit(2) from None
    if _is_watching:
        return
    _is_watching = True
    if os.environ.get("RANK", "").isdecimal():
        # A rank's own children, such as its data loader's workers, inherit RANK too.
        os.environ.setdefault(_RANK_PID_VARIABLE, f"{os.getpid()} {int(os.environ['RANK'])}")
    atexit.register(_print_rank_s_summary)
    atexit.register(_report_to_first_process)
    # Workers that multiprocessing forks leave through os._exit, which skips atexit.
    from multiprocessing import util

    _report_when_worker_ends(None)
    util.register_after_fork(on_import, _report_when_worker_ends)


def _record(framework: str) -> None:
    """Starts recording for a report, in any process but a worker of multiprocessing's."""
    global _recording
    is_worker = "--multiprocessing-fork" in sys.orig_argv and not os.environ.get("RANK")
    if REPORT_VARIABLE in os.environ and not is_worker:
        _recording = _recording or Recording()
        if framework == "torch":
            _recording.watch_torch(has_budget=read_budget(os.environ) is not None)


def _finish_recording(suffix: str, *, if_above: int) -> Written | None:
    global _recording
    recording, _recording = _recording, None
    is_own = recording is not None and recording.pid == os.getpid()
    return recording.finish(suffix, if_above=if_above) if recording and is_own else None


def _hook_for(framework: str) -> Callable[[], None] | None:
    hooks: dict[str, Callable[[], None]] = {
        "cpu torch": torch_hook.install_if_absent,
        "cpu numpy": numpy_hook._install_if_absent,
        "cuda torch": lambda: torch_hook.install("cuda"),
        "cuda cupy": cupy_hook.install,
    }
    return hooks.get(f"{os.environ.get(_DEVICE_VARIABLE, 'cpu')} {framework}")


def _counters() -> Stats:
    """This process's memory counters. On CUDA, they are those of the fullest GPU."""
    is_cuda = os.environ.get(_DEVICE_VARIABLE) == "cuda"
    gpus = [stats(f"cuda:{index}") for index in _core.open_cuda_indices() if is_cuda]
    return max(gpus, key=lambda each: each.peak_reserved_bytes, default=None) or stats()


class _Child(NamedTuple):
    """What a child process leaves in the ledger."""

    counters: dict[str, int]
    jobs: list[str]
    rank: str
    report: Written | None


def _children() -> list[_Child]:
    if (ledger := _open_ledger(os.O_RDONLY)) is None:
        return []
    with open(ledger) as lines:
        # A worker may report twice; its last line counts.
        entries = dict(map(json.loads, lines)).values()
    return [
        _Child(counters, jobs, rank, report and Written(*report))
        for counters, jobs, rank, report in entries
    ]


def _largest_report(children: list[_Child]) -> Written:
    return max((child.report for child in children if child.report), default=Written(0, []))


def print_summary() -> None:
    if not _refused:
        _print_summary(_children())


def _print_rank_s_summary() -> None:
    if _own_rank() and not _is_first_process():
        _print_summary([])


def _own_rank() -> str:
    """This process's rank in a distributed job, as text. It is empty if there is none."""
    pid, _, rank = os.environ.get(_RANK_PID_VARIABLE, "").partition(" ")
    return rank if pid == str(os.getpid()) else ""


def _print_summary(children: list[_Child]) -> None:
    rank, have_ranks_spoken = _own_rank(), any(child.rank for child in children)
    lines = describe_run(
        _counters() if _is_watching else None, [Stats(**child.counters) for child in children]
    )
    jobs = describe_budget() + [job for c in children if not c.rank for job in c.jobs]
    has_budget = os.environ.get(BUDGET_VARIABLE, "").strip()
    lines += jobs or ([NOTHING_FITTED] if has_budget and not have_ranks_spoken else [])
    if REPORT_VARIABLE in os.environ:
        # Under a launcher, the page is that of the process which took the most.
        theirs = _largest_report(children)
        own = _finish_recording(rank and f".rank{rank}", if_above=theirs.peak_bytes or -1)
        lines += (own or theirs).lines or ["no report: this process imported no framework"]
    summary = "".join(f"memstow: {rank and f'rank {rank}: '}{line}\n" for line in lines)
    # The program may have closed or replaced either stream.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        if sys.__stderr__ is not None:
            sys.__stderr__.write(summary)
            sys.__stderr__.flush()


def _is_first_process() -> bool:
    return os.environ.get(_PID_VARIABLE) == str(os.getpid())


def _report_when_worker_ends(_: object) -> None:
    from multiprocessing import util

    util.Finalize(None, _report_to_first_process, exitpriority=0)


def _report_to_first_process() -> None:
    global _written
    if _is_first_process():
        return
    if (ledger := _open_ledger(os.O_WRONLY | os.O_APPEND)) is not None:
        with contextlib.suppress(OSError), open(ledger, "a") as lines:
            counters, rank = dataclasses.asdict(_counters()), _own_rank()
            # A rank has a page of its own.
            is_wanted = _recording is not None and not os.environ.get(_RANK_PID_VARIABLE)
            to_beat = _largest_report(_children()).peak_bytes if is_wanted else 0
            _written = _written or (_finish_recording("", if_above=to_beat) if is_wanted else None)
            entry = _Child(counters, describe_budget(), rank, _written)
            lines.write(json.dumps([os.getpid(), entry]) + "\n")


def _open_ledger(flags: int) -> int | None:
    """Opens the file in which children leave their counters.

    It returns None if the first process has ended, or has reused the file's descriptor.
    """
    descriptor, _, name = os.environ.get(_LEDGER_VARIABLE, "").partition(" ")
    path = f"/proc/{os.environ.get(_PID_VARIABLE)}/fd/{descriptor}"
    with contextlib.suppress(OSError):
        # O_PATH pins the file without opening it, so that it cannot change after the check.
        pinned = os.open(path, os.O_PATH)
        try:
            if name and os.readlink(f"/proc/self/fd/{pinned}").startswith(f"/memfd:{name}"):
                return os.open(f"/proc/self/fd/{pinned}", flags)
        finally:
            os.close(pinned)
    return None
