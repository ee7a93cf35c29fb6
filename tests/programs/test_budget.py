"""`memstow run --budget` and an explicit `fit`, under real frameworks, launchers and containers."""

import contextlib
import json
import re
import signal
import sys
from pathlib import Path

import pytest

from benchmarks.cgroups import inside, memory_cgroup
from processes import IMPORT_PATH, MEMSTOW, MiB, run, succeed

HERE = Path(__file__).parent
BUDGET = 62 * MiB
WAYS = (
    "trainer",
    "bf16",
    "lora",
    "accelerate",
    "lightning",
    "distillation",
    "inductor",
    "backend",
    "whole",
)
STRICT = {"PYTHONPATH": IMPORT_PATH, "OMP_NUM_THREADS": "1"}


def results_of(result):
    assert "passes a budget" not in result.stderr
    return json.loads(re.search(r"^results (.*)", result.stdout, re.MULTILINE)[1])


def test_frameworks_train_to_the_same_bits_within_the_budget(tmp_path):
    def train(prefix, fit, folder, *ways, check=succeed):
        return check(
            *prefix, HERE / "frameworks.py", fit, tmp_path / folder, *ways, env=STRICT, timeout=900
        )

    under_run = MEMSTOW, "run", "--budget", BUDGET
    plain = results_of(train([sys.executable], "plain", "plain", *WAYS))
    assert train(under_run, "plain", "resumed", "killed", check=run).returncode == -signal.SIGKILL
    unchanged = train(under_run, "plain", "resumed", "resumed", *WAYS)
    explicit = train([sys.executable], f"{BUDGET}B", "explicit", *WAYS)
    for results in map(results_of, (unchanged, explicit)):
        for way, result in results.items():
            expected = plain["trainer" if way == "resumed" else way]
            assert result["digest"] == expected["digest"], way
            assert result["peak"] <= BUDGET, way
            assert way == "whole" or (expected["peak"] > BUDGET and result["evicted"]), way
    assert re.search(
        r"budget of 62.0 MiB on cpu: peak .*\n.*last step: .*\n.*cost: ", unchanged.stderr
    )


def test_two_ranks_keep_their_bits_and_their_budgets():
    def train(*prefix):
        launcher = (
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--standalone",
            "--local-addr=127.0.0.1",
        )
        result = succeed(*prefix, *launcher, HERE / "fitted_ranks.py", env=STRICT)
        return dict(map(json.loads, result.stdout.splitlines())), result.stderr

    (plain, _), (fitted, summary) = (
        train(sys.executable),
        train(MEMSTOW, "run", "--budget", "17MiB"),
    )
    assert len(fitted) == 4
    for name, result in fitted.items():
        assert result["digest"] == plain[name]["digest"], name
        assert result["peak"] <= 17 * MiB < plain[name]["peak"], name
    for wrapper in ("DDP", "FSDP2"):
        assert fitted[f"{wrapper} 0"]["evicted"] < fitted[f"{wrapper} 1"]["evicted"]
    assert all(f"rank {rank}: budget of 17.0 MiB" in summary for rank in (0, 1))
    assert "nothing to act on" not in summary


TRAINING = """
import sys, torch
from torch import nn
torch.manual_seed(0)
torch.ones(1).sqrt()
blocks = (nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Tanh()) for _ in range(32))
model = nn.Sequential(*blocks)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(2):
    model(torch.randn(int(sys.argv[1]), 1024)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print("trained")
"""


def test_auto_fits_a_container_that_kills_the_plain_script_and_refuses_what_cannot_fit():
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(memory_cgroup(800 * MiB))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")
        assert (
            run(*inside(folder, [sys.executable, "-c", TRAINING, "1024"])).returncode
            == -signal.SIGKILL
        )
        command = [MEMSTOW, "run", "--budget", "auto", "-c", TRAINING]
        result = succeed(*inside(folder, [*command, "1024"]))
        assert result.stdout == "trained\n"
        assert re.search("offloaded: .* optimizer state", result.stderr)
        command[2:2] = "--offload", "none"
        refused = run(*inside(folder, [*command, "40000"]))
        assert refused.returncode == 1
        assert re.search(r"BudgetError: .*what the device has room for", refused.stderr)


WIDE = "import torch; model = torch.nn.Sequential(*(torch.nn.Linear(999, 999) for _ in range(3)))\n"


@pytest.mark.parametrize(
    ("budget", "rows", "words"),
    [("8MiB", [1], "refused"), ("16MiB", [1, 4000, 1], "the peak passed the budget by")],
)
def test_the_summary_agrees_with_what_happened(budget, rows, words):
    program = WIDE + f"with torch.no_grad(): [model(torch.ones(n, 999)).sum() for n in {rows}]"
    said = run(MEMSTOW, "run", "--budget", budget, "--offload", "none", "-c", program).stderr
    assert re.search(f"^memstow: .*{words}", said, re.MULTILINE)
    assert not re.search("nothing to act on|it fitted", said)


SMALL = "from torch import nn, ones; nn.Sequential(nn.Linear(9, 9))(ones(9)).sum().backward()"


def test_variables_reach_a_child_whose_job_is_in_the_summary(tmp_path):
    parent = f"""
import os, subprocess, sys
subprocess.run([sys.executable, "-c", {SMALL!r}])
print(os.environ["MEMSTOW_OFFLOAD"])
"""
    result = succeed(
        MEMSTOW,
        "run",
        "--inexact",
        "--offload",
        "none",
        "-c",
        parent,
        env={"MEMSTOW_BUDGET": "1GiB"},
    )
    assert result.stdout == "none\n"
    assert "budget of 1.00 GiB on cpu" in result.stderr
    assert "nothing was recomputed or moved" in result.stderr


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "expandable_segments:True None"),
        (
            {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"},
            "max_split_size_mb:64,expandable_segments:True None",
        ),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, "None expandable_segments:False"),
    ],
)
def test_expandable_segments_and_a_budget_with_nothing_to_act_on(given, expected):
    program = (
        "import os; print(*map(os.environ.get, ['PYTORCH_CUDA_ALLOC_CONF', 'PYTORCH_ALLOC_CONF']))"
    )
    result = succeed(MEMSTOW, "run", "--budget", "auto", "-c", program, env=given)
    assert result.stdout.strip() == expected
    assert "the budget found nothing to act on" in result.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--budget", "lots"], '"auto" or "min"'),
        (["--budget="], "--budget is empty"),
        (["--inexact"], "need a budget"),
        (["--budget", "min", "--offload", "/dev/shm"], "in memory"),
        (["--budget", "min", "--offload", "nowhere"], "does not exist"),
    ],
)
def test_bad_options_exit_with_one_line(options, words):
    result = run(MEMSTOW, "run", *options, "-c", "print('ran')")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr
