"""The manual is true: its examples run, its links lead somewhere, and no public name has gone."""

import ast
import pickle
import re
import shlex
import socket
import sys

import pytest

import memstow
import public_api
from example_files import model_bytes, snapshot
from memstow.cli import _parser
from memstow.cli._run import mark_program
from processes import DYNAMO, MEMSTOW, ROOT, TRANSFORMERS, python, succeed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OUR_WARNINGS = [name for name in memstow.__all__ if name.endswith("Warning")]
# Other libraries' warnings are their own affair, unless the example or memstow causes them.
STRICT = "import warnings; warnings.filterwarnings('error', module='__main__|memstow')\n"
TRAINING = """import torch
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    model(torch.randn(256, 256)).sum().backward()
    optimizer.step()
"""
MODEL = """
net (float[batch_size, sequence_length, 8] x) => (float[batch_size, sequence_length, 8] y) {
    a = Relu(x)
    y = Softmax(a)
}"""


def examples(*languages):
    pattern = re.compile(rf"```(?:{'|'.join(languages)})\n(.*?)```", re.DOTALL)
    return [
        pytest.param(text, id=page.name)
        for page in PAGES
        for text in pattern.findall(page.read_text())
    ]


def preload_for(program):
    """The README's example starts cold, as it does for a new user."""
    if "import torch" not in program or program in PAGES[0].read_text():
        return None
    return TRANSFORMERS if re.search("transformers|lightning", program) else DYNAMO


@pytest.mark.parametrize("program", examples("python"))
def test_python(program, tmp_path):
    result = python("-c", STRICT + program, preload=preload_for(program), cwd=tmp_path)
    assert result.stdout
    assert not re.search("|".join(OUR_WARNINGS), result.stderr), result.stderr


@pytest.mark.parametrize("content", examples("csv", "json"))
def test_files(content, tmp_path):
    (tmp_path / "example").write_text(content)
    assert memstow.plan(memstow.load(tmp_path / "example")).optimal


@pytest.mark.parametrize("program", examples("py"))
def test_an_example_for_a_gpu_at_least_parses_and_names_what_exists(program):
    assert "cuda" in program, "an example that needs no GPU must run: mark it as python"
    ast.parse(program)
    assert all(hasattr(memstow, name) for name in re.findall(r"\bmemstow\.(\w+)", program))


@pytest.mark.parametrize("script", examples("sh"))
def test_commands(script, tmp_path):
    (tmp_path / "train.py").write_text(STRICT + TRAINING)
    (tmp_path / "model.onnx").write_bytes(model_bytes(MODEL))
    (tmp_path / "snapshot.pickle").write_bytes(pickle.dumps(snapshot()))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for words in (shlex.split(line, comments=True) for line in script.splitlines()):
        if words[0] == "make":
            succeed("make", "--dry-run", words[1], cwd=ROOT)
        elif "cuda" in words:
            assert _parser().parse_args(mark_program(words[1:])).execute
        elif program := {"memstow": MEMSTOW, "python": sys.executable}.get(words[0]):
            # Several workers may be using torchrun's usual port.
            with socket.create_server(("127.0.0.1", 0)) as unused:
                port = {"PET_MASTER_PORT": str(unused.getsockname()[1])}
            said = succeed(program, *words[1:], cwd=tmp_path, env=port).stderr
            assert not re.search("|".join(OUR_WARNINGS), said), said


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert target.exists(), path
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
        ]


def test_all_that_was_ever_public_still_is():
    recorded, facts = set(public_api.RECORD.read_text().splitlines()), public_api.facts()
    assert not recorded - facts, "programs that rely on these would break"
    assert not public_api.shown_facts() - recorded, "run `make format`"


def test_the_reference_is_that_of_the_docstrings():
    assert public_api.REFERENCE.read_text() == public_api.reference(), "run `make format`"
