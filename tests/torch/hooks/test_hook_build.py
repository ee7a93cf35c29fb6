"""Building and caching the hook, and what is said when that cannot be done."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from memstow.torch._hooks.build import RECORDER, build_hook, find_torch
from processes import MEMSTOW, run, succeed

USE = (
    "import memstow, torch; memstow.install(); x = torch.ones(5); print(memstow.stats().live_bytes)"
)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMSTOW_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture(scope="module")
def recorder():
    return build_hook(find_torch(), RECORDER)


@pytest.fixture
def cache_with_recorder(recorder, cache):
    """The recorder takes long to build, and one test of that is enough."""
    cache.mkdir()
    shutil.copy(recorder, cache)
    return cache


def test_a_built_cache_serves_an_image_with_no_compiler(cache, tmp_path):
    assert json.loads(succeed(MEMSTOW, "info", "--json").stdout)["hook"] is None
    built = succeed(MEMSTOW, "build")
    hook = Path(built.stdout.strip())
    assert hook.parent == cache
    assert "compiling the recorder" in built.stderr
    assert str(hook) in succeed(MEMSTOW, "info").stdout
    shutil.move(cache, tmp_path / "image")
    image = {"MEMSTOW_CACHE_DIR": str(tmp_path / "image"), "PATH": "", "CXX": ""}
    assert succeed(sys.executable, "-c", USE, env=image).stdout == "20\n"
    fitting = "import memstow, torch; memstow.fit(torch.nn.Linear(2, 2))(torch.ones(2))"
    assert "compiling" not in succeed(sys.executable, "-c", fitting, env=image).stderr


@pytest.mark.parametrize("command", [["build"], ["run", "-c", "import torch; print('ran')"]])
def test_no_compiler(cache, command):
    result = run(MEMSTOW, *command, env={"PATH": "", "CXX": ""})
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert "apt install g++" in line
    assert "memstow build" in line


def test_a_failing_compiler_is_quoted(cache):
    result = run(MEMSTOW, "build", env={"CXX": "c++ -include missing-header.h"})
    assert result.returncode == 2
    assert "missing-header.h" in result.stderr
    assert not list(cache.glob("*.so"))


def test_an_unwritable_cache(cache):
    cache.write_text("a file stands where the folder should be")
    refused = run(MEMSTOW, "build")
    assert refused.returncode == 2
    assert "set MEMSTOW_CACHE_DIR" in refused.stderr
    warned = succeed(sys.executable, "-c", USE)
    assert warned.stdout == "20\n"
    assert "set MEMSTOW_CACHE_DIR" in warned.stderr


def test_a_cut_off_hook_is_rebuilt(cache_with_recorder):
    hook = Path(succeed(MEMSTOW, "build").stdout.strip())
    hook.write_bytes(hook.read_bytes()[:5000])
    assert succeed(sys.executable, "-c", USE).stdout == "20\n"


def test_racing_processes_compile_once(cache_with_recorder, tmp_path, monkeypatch):
    compiler = tmp_path / "counting-compiler"
    compiler.write_text(f'#!/bin/sh\necho >> "{tmp_path}/count"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    racers = [subprocess.Popen([MEMSTOW, "build"], stdout=subprocess.DEVNULL) for _ in range(4)]
    assert [racer.wait() for racer in racers] == [0] * 4
    assert (tmp_path / "count").read_text() == "\n"


@pytest.mark.parametrize(
    ("version", "status", "advice"), [("2.1.0", 2, "too old"), ("3.0.0", 0, "untested")]
)
def test_other_torch_versions(cache, tmp_path, version, status, advice):
    relabelled = tmp_path / "torch"
    relabelled.mkdir()
    for name in ("__init__.py", "include", "lib"):
        (relabelled / name).symlink_to(find_torch().folder / name)
    (relabelled / "version.py").write_text(f"__version__ = '{version}'\n")
    result = run(MEMSTOW, "build", env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == status
    assert advice in result.stderr
    assert "install a torch from 2.5 to" in result.stderr


def test_without_torch():
    program = "import sys, memstow; sys.modules['torch'] = None; memstow.install()"
    assert "run `pip install torch`" in run(sys.executable, "-c", program).stderr
