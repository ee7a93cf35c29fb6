"""The examples in the manual run."""

import re
import sys

import pytest

import memstow
from processes import ROOT, succeed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(*languages):
    pattern = re.compile(rf"```(?:{'|'.join(languages)})\n(.*?)```", re.DOTALL)
    return [
        pytest.param(text, id=page.name)
        for page in PAGES
        for text in pattern.findall(page.read_text())
    ]


@pytest.mark.parametrize("program", examples("python"))
def test_python(program, tmp_path):
    assert succeed(sys.executable, "-c", program, cwd=tmp_path).stdout


@pytest.mark.parametrize("content", examples("csv", "json"))
def test_files(content, tmp_path):
    (tmp_path / "example").write_text(content)
    assert memstow.plan(memstow.load(tmp_path / "example")).optimal
