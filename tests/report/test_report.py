"""The report, as headless Chromium shows it."""

import json
import os
import pickle
import random
import shutil

import pytest

import memstow
from example_files import chrome_trace, model_bytes, snapshot
from memstow import Buffer, Trace
from memstow.cli import main
from processes import MEMSTOW, ROOT, MiB, run, succeed

SAMPLES = ROOT / "tests" / "samples"
PAINTED_SHARE = """() => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((alpha, i) => i % 4 == 3 && alpha).length / (data.length / 4);
}"""


def place_on_map(page, across, up):
    box = page.locator("#buffers").bounding_box()
    return box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"]


def test_hovering_and_zooming_with_names_that_look_like_markup(tmp_path, show):
    name, origin = "</script><img src=x onerror=alert(1)>", "<b>{{ 7 }}</b> & co.py:1"
    buffers = [Buffer(4 * MiB, 0, 5, name), Buffer(MiB, 5, 10, "small")]
    trace = Trace(buffers, name=name, origins=[origin, ""], notes=[name])
    memstow.save_report(trace, tmp_path / "page.html")
    page = show(tmp_path / "page.html")
    assert page.inner_text("h1") == name
    assert f"{origin}\t1\t4.0 MiB" in page.inner_text("#peak")
    assert "at the bound" in page.inner_text("#totals")
    assert "\t1.0 MiB" in page.inner_text("#savings")
    assert page.evaluate(PAINTED_SHARE) == pytest.approx(0.625, abs=0.02)

    page.mouse.move(*place_on_map(page, 0.25, 0.5))
    assert page.inner_text("#tip").splitlines()[:3] == [name, origin, "4.0 MiB at offset 0"]
    page.mouse.move(*place_on_map(page, 0.75, 0.5))
    assert page.is_hidden("#tip")

    page.mouse.move(*place_on_map(page, 0.1, 0.2))
    page.mouse.down()
    page.mouse.move(*place_on_map(page, 0.4, 0.8), steps=3)
    page.mouse.up()
    page.wait_for_function(f"({PAINTED_SHARE})() > 0.98")
    page.mouse.move(*place_on_map(page, 0.75, 0.5))
    assert name in page.inner_text("#tip")
    page.mouse.dblclick(*place_on_map(page, 0.5, 0.5), delay=20)
    page.wait_for_function(f"({PAINTED_SHARE})() < 0.7")


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (lambda: (SAMPLES / "graph-v1.json").read_bytes(), "memstow plan"),
        (model_bytes, "Against a buffer of its own"),
        (lambda: pickle.dumps(snapshot()), "Reserved, as recorded"),
        (lambda: json.dumps(chrome_trace()).encode(), "rounded blocks"),
        (lambda: (SAMPLES / "trace-v1.json").read_bytes(), "model.py:11"),
        (lambda: (SAMPLES / "trace-v2.json").read_bytes(), "layers.* \N{MULTIPLICATION SIGN} 2"),
        (lambda: (SAMPLES / "buffers.csv").read_bytes(), "A planned arena"),
    ],
    ids=["graph", "onnx", "snapshot", "profile", "trace", "labelled trace", "table"],
)
def test_each_kind_of_file(tmp_path, show, content, shown):
    (tmp_path / "file").write_bytes(content())
    dims = ["--dim", "batch=2", "--dim", "length=3"] if content is model_bytes else []
    assert main(["report", str(tmp_path / "file"), *dims, "-o", str(tmp_path / "page.html")]) == 0
    page = show(tmp_path / "page.html")
    assert shown in page.inner_text("body")
    assert page.evaluate(PAINTED_SHARE) > 0.1


@pytest.mark.parametrize("count", [0, 100_000])
def test_none_and_very_many_buffers(tmp_path, show, count):
    chance = random.Random(0)
    buffers = [Buffer(chance.randint(1, MiB), i, i + chance.randint(1, 40)) for i in range(count)]
    memstow.save_report(Trace(buffers), tmp_path / "page.html", timeout=0)
    page = show(tmp_path / "page.html")
    assert (page.evaluate(PAINTED_SHARE) > 0.5) == (count > 0)
    assert page.locator("body *").count() < 1000


def test_a_run_that_fails_still_gets_its_report(tmp_path, show):
    (tmp_path / "train.py").write_text(
        "import os, torch\nos.chdir('/')\nweights = torch.ones(2**22)\n"
        "(weights.repeat(2) + 1).sum()\nraise SystemExit(3)"
    )
    result = run(MEMSTOW, "run", "--report", "page.html", "train.py", cwd=tmp_path)
    assert result.returncode == 3
    assert f"wrote {tmp_path / 'page.html'}" in result.stderr
    page = show(tmp_path / "page.html")
    assert "train.py:4\t2\t64.0 MiB\t\ntrain.py:3\t1\t16.0 MiB" in page.inner_text("#peak")
    assert "Process RSS" in page.inner_text("#run")


def test_a_run_with_no_torch_says_why_it_has_no_report(tmp_path):
    assert "no report" in succeed(MEMSTOW, "run", f"--report={tmp_path / 'a'}", "-c", "0").stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("report missing.csv", "missing.csv"),
        ("report buffers.csv -o buffers.csv", "overwrite the input"),
        ("report buffers.csv -o nowhere/page.html", "folder does not exist"),
        ("report buffers.csv -o .", "is a folder"),
        ("report buffers.csv --dim n=1,2", "one shape"),
        ("run --report a --trace a -c 0", "overwrite"),
        ("run --report a --device cuda -c 0", "leave out --device"),
        ("run --report buffers.csv buffers.csv", "overwrite the input"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLES / "buffers.csv", tmp_path)
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert os.listdir() == ["buffers.csv"]
