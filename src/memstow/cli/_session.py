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

from memstow import _core
from memstow import cupy as cupy_hook
from memstow import numpy as numpy_hook
from memstow._errors import Error
from memstow._text import printable
from memstow.cli._budget import BUDGET_VARIABLE, apply_budget
from memstow.report._run_summary import NOTHING_FITTED, describe_jobs, describe_run
from memstow.runtime._devices import stats
from memstow.runtime._history import finish_history, start_history
from memstow.runtime._settings import KIND_VARIABLE, LIMIT_VARIABLE
from memstow.runtime._stats import Stats
from memstow.torch._explain import explain
from memstow.torch._hooks import install as torch_hook

# The startup files read this one too.
_PID_VARIABLE = "MEMSTOW_RUN_PID"
_DEVICE_VARIABLE = "MEMSTOW_RUN_DEVICE"
_LEDGER_VARIABLE = "MEMSTOW_RUN_LEDGER"
_RANK_PID_VARIABLE = "MEMSTOW_RUN_RANK_PID"
_REPORT_VARIABLE = "MEMSTOW_RUN_REPORT"

_refused = False
_is_watching = False


def open_session(
    limit: str | None, kind: str | None, device: str, report: str | None
) -> dict[str, str]:
    """The environment for the program that this process is about to become."""
    environment = {**os.environ, _PID_VARIABLE: str(os.getpid()), _DEVICE_VARIABLE: device}
    if limit is not None:
        environment[LIMIT_VARIABLE] = limit
    if kind is not None:
        environment[KIND_VARIABLE] = kind
    environment.pop(_REPORT_VARIABLE, None)
    environment.pop(_RANK_PID_VARIABLE, None)
    if report is not None:
        # The program may change its folder.
        environment[_REPORT_VARIABLE] = os.path.abspath(report)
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
    if _REPORT_VARIABLE in os.environ and (_is_first_process() or _own_rank()):
        start_history()
    atexit.register(_print_rank_s_summary)
    atexit.register(_report_to_first_process)
    # Workers that multiprocessing forks leave through os._exit, which skips atexit.
    from multiprocessing import util

    _report_when_worker_ends(None)
    util.register_after_fork(on_import, _report_when_worker_ends)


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


def print_summary() -> None:
    if _refused:
        return
    children, have_ranks_spoken = [], False
    their_jobs: list[str] = []
    if (ledger := _open_ledger(os.O_RDONLY)) is not None:
        with open(ledger) as lines:
            # A worker may report twice; its last line counts.
            for counters, jobs, rank in dict(map(json.loads, lines)).values():
                children.append(Stats(**counters))
                their_jobs += [] if rank else jobs
                have_ranks_spoken |= bool(rank)
    _print_summary(children, their_jobs, have_ranks_spoken=have_ranks_spoken)


def _print_rank_s_summary() -> None:
    if _own_rank() and not _is_first_process():
        _print_summary([], [])


def _own_rank() -> str:
    """This process's rank in a distributed job, as text. It is empty if there is none."""
    pid, _, rank = os.environ.get(_RANK_PID_VARIABLE, "").partition(" ")
    return rank if pid == str(os.getpid()) else ""


def _print_summary(
    children: list[Stats], their_jobs: list[str], *, have_ranks_spoken: bool = False
) -> None:
    rank = _own_rank()
    lines = describe_run(_counters() if _is_watching else None, children)
    jobs = describe_jobs(explain().jobs) + their_jobs
    has_budget = os.environ.get(BUDGET_VARIABLE, "").strip()
    lines += jobs or ([NOTHING_FITTED] if has_budget and not have_ranks_spoken else [])
    if _REPORT_VARIABLE in os.environ:
        stem, extension = os.path.splitext(os.environ[_REPORT_VARIABLE])
        lines.append(_write_report(f"{stem}{rank and f'.rank{rank}'}{extension}"))
    summary = "".join(f"memstow: {rank and f'rank {rank}: '}{line}\n" for line in lines)
    # The program may have closed or replaced either stream.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        if sys.__stderr__ is not None:
            sys.__stderr__.write(summary)
            sys.__stderr__.flush()


def _write_report(path: str) -> str:
    """Writes the report's page, and returns the line that tells the user of it."""
    if not _is_watching:
        return "no report: this process imported no framework"
    run = finish_history(os.path.basename(sys.argv[0]) if sys.argv else "")
    from memstow.report._page import save_run_report

    try:
        save_run_report(run, path)
    except Error as error:
        return f"no report: {error}"
    return f"wrote {printable(path)}"


def _is_first_process() -> bool:
    return os.environ.get(_PID_VARIABLE) == str(os.getpid())


def _report_when_worker_ends(_: object) -> None:
    from multiprocessing import util

    util.Finalize(None, _report_to_first_process, exitpriority=0)


def _report_to_first_process() -> None:
    if _is_first_process():
        return
    if (ledger := _open_ledger(os.O_WRONLY | os.O_APPEND)) is not None:
        with contextlib.suppress(OSError), open(ledger, "a") as lines:
            entry = dataclasses.asdict(_counters()), describe_jobs(explain().jobs), _own_rank()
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
