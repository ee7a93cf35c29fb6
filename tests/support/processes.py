"""A hook cannot be removed, so whatever installs one runs in a process of its own."""

import functools
import inspect
import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMPORT_PATH = f"{ROOT / 'tests' / 'support'}:{ROOT}"
MEMSTOW = str(Path(sys.executable).with_name("memstow"))
KiB, MiB, GiB = 2**10, 2**20, 2**30
# What `python` can preload. Each includes those before it; an optimizer imports Dynamo.
TORCH, DYNAMO, TRANSFORMERS = "torch", "torch._dynamo", "transformers.trainer"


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
    return _checked(run(*command, **options))


def _checked(result):
    assert result.returncode == 0, f"status {result.returncode}\n{result.stdout}{result.stderr}"
    return result


def python(*words, preload=None, env=None, cwd=None, timeout=300):
    """Runs `python script ...` or `python -c code ...`, which must succeed.

    With `preload`, the process is a fork of one that has imported that module, which saves
    seconds. That is unfaithful to a test of imports, of resident memory or of page faults.
    """
    if preload is None:
        return succeed(sys.executable, *words, env=env, cwd=cwd, timeout=timeout)
    words, environment = [str(word) for word in words], {**os.environ, **(env or {})}
    # Libraries read variables as they load, so a server is only good for those that it began with.
    settings = {(name, value) for name, value in (env or {}).items() if name != "PYTHONPATH"}
    connection, _ = _fork_server(preload, frozenset(settings))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        connection.send((words, environment, cwd or os.getcwd(), outputs, timeout))
        status = connection.recv()
        texts = [path.read_text() for path in outputs]
    return _checked(subprocess.CompletedProcess(words, status, *texts))


@functools.cache
def _fork_server(module, settings):
    """It ends when this process does, since its connection then closes."""
    connection, far_end = Pipe()
    script = Path(__file__).with_name("fork_server.py")
    with far_end:
        process = subprocess.Popen(
            [sys.executable, script, str(far_end.fileno()), module],
            env={**os.environ, **dict(settings)},
            stdin=subprocess.DEVNULL,
            pass_fds=[far_end.fileno()],
        )
    return connection, process


def call_in_new_process(function, *arguments, env=None, preload=None):
    """Calls a test module's function with arguments that survive repr(). Returns its output."""
    code = (
        f"import faulthandler, inspect, {function.__module__} as module; faulthandler.enable()\n"
        f"inspect.unwrap(module.{function.__name__})(*{arguments!r})"
    )
    folder = Path(inspect.getfile(inspect.unwrap(function))).parent
    environment = {"PYTHONPATH": f"{folder}:{IMPORT_PATH}", **(env or {})}
    return python("-c", code, env=environment, preload=preload).stdout


def isolated(test, preload=None):
    """Runs the test's body in a new process. A tmp_path arrives there as text."""

    @functools.wraps(test)
    def wrapper(**arguments):
        names = test.__code__.co_varnames[: test.__code__.co_argcount]
        values = [arguments[name] for name in names]
        values = [str(value) if isinstance(value, Path) else value for value in values]
        call_in_new_process(test, *values, preload=preload)

    return wrapper


def isolated_with_torch(test):
    """Like `isolated`, in a process that begins with torch imported."""
    return isolated(test, preload=TORCH)
