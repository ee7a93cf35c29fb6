"""The scripts that `make` runs in full work, and so does the backend with no compiler."""

import re
import sys

from processes import DYNAMO, IMPORT_PATH, ROOT, TRANSFORMERS, python, run, succeed


def test_what_is_meant_for_a_gpu_still_runs_on_the_cpu():
    folder = ROOT / "tests" / "gpu"
    result = succeed(
        sys.executable, "-m", "pytest", "-q", "--noconftest", folder, env={"TEST_DEVICE": "cpu"}
    )
    # pytest also succeeds when it skips every test.
    assert re.search(r"\d+ passed", result.stdout)
    words = "--device", "cpu", "--steps", "2", "--rounds", "1"
    assert (
        "memstow, static"
        in succeed(sys.executable, "-m", "benchmarks.gpu", *words, cwd=ROOT).stdout
    )


def test_a_part_of_pytorch_s_own_samples():
    words = "--hook-every", 5, "--recorder-every", 5, "--backend-every", 25
    script = ROOT / "tests" / "programs" / "opinfo.py"
    output = python(script, *words, preload=DYNAMO, env={"PYTHONPATH": IMPORT_PATH}).stdout
    agreeing = dict(re.findall(r"samples under the (\w+): ([\d,]+) agree", output))
    # The exact counts depend on the version of torch.
    assert int(agreeing["hook"].replace(",", "")) >= 1000, output
    assert int(agreeing["recorder"].replace(",", "")) >= 800, output
    assert int(agreeing["backend"]) >= 20, output


def test_a_part_of_the_sweep_of_budgets():
    words = "--every", 50, "--families", "ResNet"
    script = ROOT / "tests" / "programs" / "sweep.py"
    output = python(script, *words, preload=TRANSFORMERS, env={"PYTHONPATH": IMPORT_PATH}).stdout
    kept = dict(re.findall(r"(\w+): .*?(\d+) keep their budget", output))
    assert int(kept["samples"]) >= 10, output
    assert int(kept["models"]) == 1, output


def test_with_no_import_and_no_compiler_only_a_budget_is_refused(tmp_path):
    program = """
import torch
x = torch.ones(3, requires_grad=True)
torch.compile(lambda x: x.mul(2).sum(), backend="memstow")(x).backward()
print(x.grad.tolist())
torch.compile(lambda x: x + 1, backend="memstow", options={"budget": "min"})(x)
"""
    environment = {"CXX": "/no/compiler", "MEMSTOW_CACHE_DIR": str(tmp_path)}
    result = run(sys.executable, "-c", program, env=environment)
    assert result.stdout == "[2.0, 2.0, 2.0]\n"
    assert "HookError" in result.stderr
