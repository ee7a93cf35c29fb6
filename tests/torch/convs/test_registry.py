import itertools
import json
import multiprocessing
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import memstow
from memstow import Algorithm, Registry
from memstow.tune import _registry
from processes import ROOT, MiB

# Tuning a NumPy function hooks NumPy for good.
pytestmark = pytest.mark.hooked(alone=True)

SAMPLE = ROOT / "tests" / "samples" / "tuning-v1.json"


class Op:
    """Three algorithms: the more scratch, the faster."""

    def __init__(self, declares=False, allocate=lambda nbytes: np.empty(nbytes, np.uint8)):
        self.runs, self.allocate = Counter(), allocate
        needs = {"slow": (0, 0.06), "middling": (8 * MiB, 0.02), "fast": (512 * MiB, 0)}
        self.candidates = [
            Algorithm(name, self.runner(name, *need), need[0] if declares else None)
            for name, need in needs.items()
        ]

    def runner(self, name, nbytes, seconds):
        def run(*args):
            if nbytes:
                self.allocate(nbytes)
            self.runs[name] += 1
            time.sleep(seconds)
            return name, *args

        return run


def from_workspace(nbytes):
    with memstow.workspace(nbytes):
        pass


@pytest.mark.parametrize(
    "op",
    [
        Op(),
        Op(declares=True),
        Op(allocate=lambda n: torch.empty(n // 4)),
        Op(allocate=from_workspace),
    ],
    ids=["numpy", "declared", "torch", "workspace"],
)
def test_an_algorithm_over_the_limit_never_gets_its_scratch(op):
    registry = Registry()
    memstow.release()
    memstow.reset_peak()
    choice = registry.find_or_register("op", op.candidates, "8MiB")
    assert (choice.name, choice.scratch_bytes, choice(1)) == ("middling", 8 * MiB, ("middling", 1))
    assert (op.runs["fast"], memstow.stats().peak_live_bytes < 20 * MiB) == (0, True)
    assert "fast needs 512.0 MiB" in str(registry)


def test_modes():
    registry, op = Registry(), Op()
    off = registry.find_or_register("op", op.candidates[::-1], "16MiB", "off")
    assert (off(), off(), off.seconds) == (("middling",), ("middling",), None)
    assert (op.runs, registry.tunings) == ({"middling": 2}, 0)
    assert registry.find_or_register("op", op.candidates, "16MiB", "fastest").name == "fast"
    assert registry.find_or_register("op", op.candidates, 0).name == "slow"


def test_results_are_no_scratch_and_the_cache_is_released_first():
    np.ones(100 * MiB, np.uint8)
    reserved = []

    def make():
        reserved.append(memstow.stats().reserved_bytes)
        return np.empty(MiB)

    assert Registry().find_or_register(1, [make], 0, output_bytes="8MiB").scratch_bytes == 0
    assert reserved[0] < 50 * MiB


@pytest.mark.parametrize(("declares", "ending"), [(True, r"\. Tried"), (False, " or more")])
def test_with_none_left_the_error_names_the_limit_and_the_least(declares, ending):
    registry, op = Registry(), Op(declares)
    candidates = [Algorithm("broken", lambda: 1 / 0), *op.candidates[1:]]
    expected = (
        rf"limit of 1.0 MiB.*would do is 8.0 MiB \(8388608 bytes\){ending}.*ZeroDivisionError"
    )
    with pytest.raises(memstow.TuningError, match=expected) as caught:
        registry.find_or_register("op", candidates, "1MiB")
    assert not registry.choices()
    assert registry.find_or_register("op", candidates, caught.value.least_bytes).name == "middling"


def test_running_out_of_memory_later_falls_back_and_other_errors_do_not():
    choice = Registry().find_or_register("op", Op().candidates, mode="fastest")
    memstow.install(limit="256MiB")
    assert (choice.name, choice(), choice()) == ("fast", ("middling",), ("middling",))
    with pytest.raises(TypeError):
        choice(wrong=1)
    with pytest.raises(MemoryError):
        Registry().find_or_register("op", Op().candidates[2:])


def test_racing_threads_tune_a_key_once_and_block_no_other():
    registry, started, finished, tuners = Registry(), threading.Event(), threading.Event(), set()

    def wait():
        tuners.add(threading.get_ident())
        started.set()
        assert finished.wait(60)

    with ThreadPoolExecutor(6) as threads:
        racers = [threads.submit(registry.find_or_register, "a", [wait], 0) for _ in range(6)]
        assert started.wait(60)
        # Neither the first key's lock nor its cap reaches this thread.
        assert registry.find_or_register("b", Op().candidates, "8MiB").name == "middling"
        finished.set()
    assert ({racer.result().name for racer in racers}, len(tuners), registry.tunings) == (
        {"wait"},
        1,
        2,
    )


def test_a_stored_choice_holds_for_one_hardware_and_thread_count(tmp_path, monkeypatch):
    def tunings():
        registry = Registry(tmp_path / "new" / "tuning.json")
        registry.find_or_register(("op", torch.float32), {"only": lambda: None})
        return registry.tunings

    assert [tunings(), tunings()] == [1, 0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    assert [tunings(), tunings()] == [1, 0]
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert tunings() == 1
    monkeypatch.setattr(_registry, "processor", lambda: "another")
    assert tunings() == 1


def register_ten(path, first):
    for key in range(first, first + 10):
        Registry(path).find_or_register(key, [int])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_a_file(tmp_path):
    path, context = tmp_path / "tuning.json", multiprocessing.get_context("fork")
    processes = [context.Process(target=register_ten, args=(path, 10 * i)) for i in range(3)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    assert {int(each["key"]) for each in json.loads(path.read_text())["choices"]} == set(range(30))


def test_the_first_version_of_the_file_opens_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(_registry, "processor", lambda: "x86_64 6 106 Sample")
    monkeypatch.setattr(Registry, "_software", lambda _: (2, "2.13.0+cpu"))
    registry, op = Registry(shutil.copy(SAMPLE, tmp_path)), Op()
    choice = registry.find_or_register("op", op.candidates, "8MiB")
    assert (choice.name, choice.seconds, len(choice.trials), op.runs) == ("middling", 0.02, 3, {})
    registry.find_or_register("new", [int])
    [earlier, _] = json.loads(registry.path.read_text())["choices"]
    assert [earlier] == json.loads(SAMPLE.read_text())["choices"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:90],
        lambda text: "\0" * 50,
        lambda text: text.replace("0.02", "NaN"),
        lambda _: "[]",
    ],
)
def test_a_damaged_file_is_set_aside(tmp_path, damage):
    path, text = tmp_path / "tuning.json", damage(SAMPLE.read_text())
    for aside in ("tuning.json.damaged", "tuning.json.damaged-1"):
        path.write_text(text)
        with pytest.warns(memstow.InputWarning, match=f"set aside as .*{aside}"):
            Registry(path).find_or_register("op", [int])
        assert (tmp_path / aside).read_text() == text
        assert len(json.loads(path.read_text())["choices"]) == 1


@pytest.mark.parametrize("change", [('"version": 1', '"version": 2'), ("-tuning", "-plan")])
def test_a_file_of_another_kind_or_a_later_version_is_left_alone(tmp_path, change):
    path, text = tmp_path / "tuning.json", SAMPLE.read_text().replace(*change)
    path.write_text(text)
    with pytest.warns(memstow.InputWarning, match="will not be saved") as caught:
        assert Registry(path).find_or_register("op", [int]).name == "int"
    assert (path.read_text(), len(caught)) == (text, 1)


def test_the_progress_bar(capsys):
    Registry().find_or_register("quiet", [int])
    Registry(progress=True).find_or_register("shown", [int, float])
    error = capsys.readouterr().err
    assert ("0/2 shown" in error, "quiet" in error) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (([],), "no candidates"),
        (([int, int],), "two"),
        (([5],), "5"),
        (([int], "lots"), "lots"),
        (([int], None, "best"), "best"),
    ],
)
def test_bad_arguments_are_named(arguments, named):
    with pytest.raises(memstow.ArgumentError, match=named):
        Registry().find_or_register("op", *arguments)


@pytest.mark.parametrize(
    ("usual", "winner"),
    [([1.03], "usual"), ([1.1], "other"), ([2.0, 2.0, 0.9], "usual")],
    ids=["a tie", "a loss", "a noisy start"],
)
def test_the_first_listed_keeps_its_place_unless_it_is_really_beaten(monkeypatch, usual, winner):
    now, durations = [0.0], itertools.chain(usual, itertools.repeat(usual[-1]))
    clock = SimpleNamespace(perf_counter=lambda: now[0])
    monkeypatch.setattr("memstow.runtime._device_interface.time", clock)

    def take(milliseconds):
        now[0] += milliseconds / 1000

    candidates = {"usual": lambda: take(next(durations)), "other": lambda: take(1)}
    assert Registry().find_or_register("key", candidates).name == winner
