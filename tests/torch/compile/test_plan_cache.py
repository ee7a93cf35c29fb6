import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from harness import compiled, last_report
from memstow.planning._schedule import Scheduler
from memstow.torch._compile.schedule import plan_cache
from memstow.torch._compile.schedule.profiler import KernelProfiler
from processes import succeed

pytestmark = pytest.mark.hooked

SAMPLE = Path(__file__).parents[2] / "samples/schedule-v1.json"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(plan_cache, "cache_folder", lambda: tmp_path)
    return tmp_path / "schedules"


@pytest.fixture
def work(monkeypatch):
    """The names of the costly steps that have run."""
    done = []
    for owner, name in ((KernelProfiler, "costs"), (Scheduler, "within"), (Scheduler, "reordered")):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, f=original: done.append(f.__name__) or f(*args)
        )
    return done


def train(budget="min", rows=256, activation=nn.GELU, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(16, 16), activation())))
    step = torch.compile(model, backend="memstow", options={"budget": budget, **options})
    step(torch.randn(rows, 16)).sum().backward()
    return last_report().peak_bytes, model[0].weight.grad.tolist()


@pytest.mark.parametrize("budget", [None, "min"])
def test_only_the_same_graph_and_shape_skip_measuring_and_searching(folder, work, budget):
    first = train(budget)
    assert len(work) == 2
    assert train(budget) == first
    assert len(work) == 2
    train(budget, rows=255)
    train(budget, activation=nn.SiLU)
    assert len(work) == 6
    assert len(list(folder.iterdir())) == 3
    train(budget, cache=False)
    assert len(work) == 8


def test_another_process_finds_the_same_file(tmp_path):
    script = (
        "import torch, memstow.torch._compile.schedule.plan_cache as cache, pathlib;"
        f"cache.cache_folder = lambda: pathlib.Path({str(tmp_path)!r});"
        "torch.compile(lambda x: x.sin().flatten()[1:].sum(), backend='memstow', dynamic=True,"
        "options={'budget': 'min'})(torch.ones(5, 7, requires_grad=True))"
    )
    for seed in "12":
        succeed(sys.executable, "-c", script, env={"PYTHONHASHSEED": seed})
    assert len(list((tmp_path / "schedules").iterdir())) == 1


def test_a_damaged_file_costs_only_time(folder, work):
    expected = train()
    (path,) = folder.iterdir()
    good = json.loads(path.read_text())
    changes = [{"steps": good["steps"][::-1]}, {"steps": []}, {"version": 2}, {"costs": [[1]]}]
    for data in (b"", b"\xff[", *(json.dumps(good | each).encode() for each in changes)):
        path.write_bytes(data)
        work.clear()
        assert train() == expected
        assert "within" in work


def test_a_folder_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file in the way")
    assert compiled(lambda x: x + 1, "min")(torch.ones(1)) == 2


def test_old_files_are_removed(folder, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MOST_FILES", 2)
    for size in (2, 3, 4):
        compiled(lambda x: x + 1, dynamic=False)(torch.ones(size))
    assert len(list(folder.iterdir())) == 1


def test_the_sample_of_version_1_is_read():
    costs, steps = plan_cache.parse(SAMPLE.read_text())
    assert costs["sin"].result_bytes == (140,)
    assert (steps[0], steps[-1]) == ("sin", "<end>")
