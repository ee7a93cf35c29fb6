"""A hook cannot be removed, so whatever installs one runs in a process of its own."""

import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMPORT_PATH = f"{ROOT / 'tests' / 'support'}:{ROOT}"
MEMSTOW = str(Path(sys.executable).with_name("memstow"))
KiB, MiB, GiB = 2**10, 2**20, 2**30


def run(*command, env=None, timeout=300, **options):
    return subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, f"status {result.returncode}\n{result.stdout}{result.stderr}"
    return result


def call_in_new_process(function, *arguments, env=None):
    """Calls a test module's function with arguments that survive repr(). Returns its output."""
    code = (
        f"import faulthandler, inspect, {function.__module__} as module; faulthandler.enable()\n"
        f"inspect.unwrap(module.{function.__name__})(*{arguments!r})"
    )
    folder = Path(inspect.getfile(inspect.unwrap(function))).parent
    environment = {"PYTHONPATH": f"{folder}:{IMPORT_PATH}", **(env or {})}
    return succeed(sys.executable, "-c", code, env=environment).stdout


def isolated(test):
    """Runs the test's body in a new process. A tmp_path arrives there as text."""

    @functools.wraps(test)
    def wrapper(**arguments):
        names = test.__code__.co_varnames[: test.__code__.co_argcount]
        values = [arguments[name] for name in names]
        call_in_new_process(test, *(str(v) if isinstance(v, Path) else v for v in values))

    return wrapper
