"""`memstow run` stands in for `python`."""

import re
import signal
import subprocess
import sys

import pytest

from processes import MEMSTOW, run, succeed

SHOW = """
import sys
print(sys.argv, sys.path, __name__, sys.flags, sorted(globals()), sys.stdin.read())
"""


def program_s_own(stderr):
    """Without the summary, and with one name for python, python3 and so on."""
    lines = re.sub(r"/python[\d.]*:", "/python:", stderr).splitlines()
    return [line for line in lines if not line.startswith("memstow: ")]


@pytest.mark.parametrize(
    "words",
    [
        ["show.py", "--limit", "3", "--", "-h", "", "a b"],
        ["show.py", "--", "x"],
        ["-m", "show", "--help", "--limit"],
        ["-mshow"],
        ["-u", "-W", "error", "show.py"],
        ["-c", SHOW, "x"],
        ["-c", "raise SystemExit(7)"],
        ["-c", "raise SystemExit('a reason')"],
        ["-c", "import os; os._exit(3)"],
        ["-c", "import sys; sys.stdout.close(); sys.stderr.close()"],
        ["fail.py"],
        ["missing.py"],
        ["-m", "missing"],
    ],
)
def test_it_behaves_as_python_does(tmp_path, words):
    (tmp_path / "show.py").write_text(SHOW)
    (tmp_path / "fail.py").write_text("def inner():\n    1 / 0\ninner()\n")
    expected = run(sys.executable, *words, cwd=tmp_path, input="typed")
    actual = run(MEMSTOW, "run", "--limit", "1GiB", *words, cwd=tmp_path, input="typed")
    assert (actual.returncode, actual.stdout) == (expected.returncode, expected.stdout)
    assert program_s_own(actual.stderr) == program_s_own(expected.stderr)


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signals_reach_the_program(sent):
    program = "import time; print('ready', flush=True); time.sleep(60)"
    with subprocess.Popen(
        [MEMSTOW, "run", "-c", program],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(sent)
        assert process.wait() == -sent
        assert (b"KeyboardInterrupt" in process.stderr.read()) == (sent == signal.SIGINT)


def test_the_summary_comes_last_on_standard_error():
    program = """
import importlib.util
assert importlib.util.find_spec("torch")
import torch
x = torch.ones(25 * 2**20)
print(type(torch.__loader__).__name__)
raise ValueError("late")
"""
    result = run(MEMSTOW, "run", "-c", program)
    assert (result.returncode, result.stdout) == (1, "SourceFileLoader\n")
    *_, error, summary = result.stderr.splitlines()
    assert error == "ValueError: late"
    assert summary.startswith("memstow: peak 100.0 MiB live, 10")


def test_the_limit_outlasts_the_program_s_own_install():
    program = "import memstow; memstow.install(); import torch; torch.ones(2**25)"
    result = run(MEMSTOW, "run", "--limit=64MiB", "-c", program)
    assert result.returncode == 1
    assert "torch.OutOfMemoryError: memstow: out of memory: requested 128.0 MiB" in result.stderr


CHILDREN = """
import multiprocessing, subprocess, sys

def work():
    import torch
    tensor = torch.ones(2**20)
    try:
        torch.ones(2**26)
    except torch.OutOfMemoryError:
        print("limited", flush=True)

if __name__ == "__main__":
    method = sys.argv[1]
    if method == "work":
        work()
    elif method == "isolated":
        command = [sys.executable, "-I", __file__, "work"]
        assert subprocess.run(command, stderr=subprocess.PIPE).stderr == b""
    else:
        child = multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "isolated"])
def test_it_reaches_children(tmp_path, method):
    (tmp_path / "parent.py").write_text(CHILDREN)
    result = succeed(MEMSTOW, "run", "--limit", "64MiB", tmp_path / "parent.py", method)
    assert result.stdout == "limited\n"
    assert result.stderr.startswith("memstow: 1 child process: peak 4.0 MiB live")


def test_it_reaches_torchrun_ranks(tmp_path):
    (tmp_path / "rank.py").write_text(CHILDREN)
    result = succeed(
        *(MEMSTOW, "run", "--limit", "64MiB", "--report", tmp_path / "run.html"),
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(tmp_path / "rank.py", "work"),
    )
    assert result.stdout.count("limited") == 2
    assert "largest of 2 child processes: peak 4.0 MiB live" in result.stderr.splitlines()[-2]
    for rank in (0, 1):
        assert f"memstow: rank {rank}: peak 4.0 MiB live" in result.stderr
        assert "rank.py" in (tmp_path / f"run.rank{rank}.html").read_text()


def test_a_child_without_torch_loads_one_small_module():
    # An editable install finds any of its modules through these two.
    child = [
        sys.executable,
        "-c",
        "import importlib.machinery, importlib.util, sys; print(*sys.modules)",
    ]
    plain = set(succeed(*child).stdout.split())
    under = succeed(MEMSTOW, "run", "-c", f"import subprocess; subprocess.run({child!r})")
    assert set(under.stdout.split()) - plain == {"_memstow_startup"}
    assert "did not import torch or NumPy" in under.stderr


def test_a_closed_standard_output():
    result = succeed("sh", "-c", f"{MEMSTOW} run -c 'print(1)' >&-")
    assert program_s_own(result.stderr) == []


def test_children_never_write_into_the_program_s_own_files(tmp_path):
    program = """
import os, subprocess, sys
os.closerange(3, 100)
files = [open(f"file{i}", "w") for i in range(8)]
subprocess.run([sys.executable, "-c", "import torch"], check=True)
"""
    succeed(MEMSTOW, "run", "-c", program, cwd=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [""] * 8


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["run"], "nothing to run"),
        (["run", "--limit", "lots", "x.py"], "lots"),
        (["run", "--limit"], "--limit"),
        (["run", "--limt", "1GiB", "x.py"], "--limt"),
        (["run", "python", "x.py"], "leave out"),
        (["run", "-uS", "x.py"], "-S"),
        (["walk"], "walk"),
    ],
)
def test_bad_input_gets_one_line(words, named):
    result = run(MEMSTOW, *words)
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert named in line


def test_an_installed_command_runs_unless_a_file_has_its_name(tmp_path):
    assert "pytest " in succeed(MEMSTOW, "run", "pytest", "--version", cwd=tmp_path).stdout
    (tmp_path / "pytest").write_text("print('my own')")
    assert succeed(MEMSTOW, "run", "pytest", cwd=tmp_path).stdout == "my own\n"
    assert "can't open file" in run(MEMSTOW, "run", "ruff", cwd=tmp_path).stderr
