"""`memstow plan` and `memstow check`, and the files that they write."""

import csv
import gzip
import json
import random
import shutil

import pytest

import memstow
from example_files import model_bytes
from graphs import chain, random_graph
from memstow import Buffer
from memstow.cli import main
from processes import MEMSTOW, ROOT, run, succeed

SAMPLES = ROOT / "tests" / "samples"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a copy of the samples, and returns the status and the two streams."""
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "heads.onnx").write_bytes(model_bytes())
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_a_file_that_does_not_fit_in_memory_gets_one_line(tmp_path):
    events = b'{"name":"aten::add","ph":"X","ts":1,"args":{}},' * 1_500_000
    (tmp_path / "big").write_bytes(gzip.compress(b'{"traceEvents":[' + events + b"{}]}", 1))
    result = run("bash", "-c", 'ulimit -v 400000; exec "$0" plan "$1"', MEMSTOW, tmp_path / "big")
    [line] = result.stderr.splitlines()
    assert (result.returncode, "out of memory" in line) == (2, True)


def test_json_on_standard_output():
    result = json.loads(succeed(MEMSTOW, "plan", SAMPLES / "buffers.csv", "--json").stdout)
    assert result["arena_bytes"] == result["lower_bound"] == 16684


@pytest.mark.parametrize("output", ["out.json", "out.csv"])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("buffers.csv", "--alignment 256"),
        ("graph-v1.json", "--reorder"),
        ("graph-v1.json", "--strategy slots --no-inplace"),
        ("heads.onnx --dim batch=2 --dim length=9", ""),
        ("heads.onnx --dim batch=2 --dim length=9", "--nest"),
    ],
)
def test_what_plan_writes_check_accepts(command, source, options, output):
    status, text, _ = command(f"plan {source} {options} -o {output}")
    assert status == 0
    assert "Without sharing" in text
    file, _, dims = source.partition(" ")
    assert command(f"check {file} {output} {dims}")[0] == 0
    # Nested parts overlap their wholes, which only the graph can justify.
    if output.endswith(".csv") and "--nest" not in options:
        assert command(f"check {output}")[0] == 0
        assert command(f"check {output} --capacity 100")[0] == 1


@pytest.mark.parametrize(
    ("source", "option", "field"),
    [
        ("buffers.csv", "--alignment 256", "arena_bytes"),
        ("graph-v1.json", "--reorder", "order"),
        ("graph-v1.json", "--strategy slots", "slots"),
        ("graph-v1.json", "--no-inplace", "offsets"),
        ("heads.onnx --dim batch=2 --dim length=9", "--nest", "offsets"),
    ],
)
def test_each_option_changes_the_plan(command, source, option, field):
    plain, changed = (json.loads(command(f"plan {source} --json {o}")[1]) for o in ("", option))
    assert changed[field] != plain.get(field)


def test_several_values_or_files_share_an_arena(command):
    _, text, _ = command(
        "plan heads.onnx --dim batch=1,4 --dim batch=2 --dim length=8 --json -o b.json"
    )
    result = json.loads(text)
    assert list(result["plans"]) == ["batch=1", "batch=4", "batch=2"]
    assert result["arena_bytes"] == result["plans"]["batch=4"]["arena_bytes"] == 2048
    assert command("check heads.onnx b.json")[1].count("valid") == 3
    assert command("check heads.onnx b.json --bucket batch=2")[1].count("valid") == 1

    for output in ("both.json", "both.csv"):
        assert (
            "One arena for 2 buckets" in command(f"plan graph-v1.json buffers.csv -o {output}")[1]
        )
        for source, count in (("buffers.csv", 4), ("graph-v1.json", 5)):
            status, text, _ = command(f"check {source} {output}")
            assert (status, text[:16]) == (0, f"valid: {count} offsets")
    assert command("check both.csv")[0] == 0


def test_check_names_the_colliding_tensors(command, tmp_path):
    (tmp_path / "bad.csv").write_text("id;lower;upper;size;offset\nkeys;0;5;64;0\nvalues;4;9;64;32")
    status, _, problems = command("check bad.csv")
    assert status == 1
    assert "'keys' (bytes 0 to 64) and 'values' (bytes 32 to 96) collide at time 4" in problems


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("plan nothing.csv", "nothing.csv: No such file"),
        ("plan .", "Is a directory"),
        ("plan heads.onnx", "'batch'"),
        ("plan heads.onnx --dim batch", "NAME=N"),
        ("plan buffers.csv --alignment 0", "alignment"),
        ("plan buffers.csv --timeout -1", "timeout"),
        ("plan buffers.csv -o buffers.csv", "overwrite the input"),
        ("plan buffers.csv -o no/folder.csv", "folder does not exist"),
        ("plan plan-v1.json", "it is a plan"),
        ("check buffers.csv", "no offset column"),
        ("check plan-v1.json", "GRAPH PLAN"),
        ("check plan-v1.json graph-v1.json", "not a plan"),
    ],
)
def test_bad_input_exits_2_with_one_line(command, line, named):
    status, text, errors = command(line)
    assert (status, text) == (2, "")
    [error] = errors.splitlines()
    assert named in error


@pytest.mark.parametrize("name", ["plan-v1.json", "bucket-plan-v1.json", "plan.csv"])
def test_stored_plans_of_every_version_still_open(command, name):
    status, text, _ = command(f"check graph-v1.json {name}")
    assert (status, text[:16]) == (0, "valid: 5 offsets")


@pytest.mark.parametrize("name", ["plan.json", "plan.csv"])
def test_random_plans_survive_a_file(tmp_path, name):
    chance = random.Random(7)
    for _ in range(60):
        graph = random_graph(chance, chance.randint(0, 15))
        plan = memstow.plan(graph, chance.random() < 0.5, chance.choice(("offsets", "slots")))
        memstow.save_plan(plan, tmp_path / name)
        memstow.check(graph, tmp_path / name)


def test_names_stay_text_and_sizes_stay_exact(tmp_path):
    names = ["=SUM(A1)", "'=quoted", "@a", 'a,"b"', "größe", "#1", "id"]
    sizes = [2**31 + 1, 2**32 + 64, 2**53 + 1, 1, 1, 1, 1]
    trace = memstow.Trace(
        [Buffer(size, 0, 1, name) for size, name in zip(sizes, names, strict=True)]
    )
    plan = memstow.plan(trace, alignment=1)
    memstow.save_plan(plan, tmp_path / "plan.csv")
    with (tmp_path / "plan.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert not any(row["id"].startswith(("=", "@")) for row in rows)
    assert [int(row["offset"]) for row in rows] == list(plan.offsets.values())
    assert memstow.load(tmp_path / "plan.csv").buffers == trace.buffers


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "plan.json").write_text("old")
    clashing = memstow.plan_buckets({1: chain([8]), "1": chain([16])})
    with pytest.raises(memstow.ArgumentError):
        memstow.save_plan(clashing, tmp_path / "plan.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("plan.json", "old")]
