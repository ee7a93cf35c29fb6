"""A test that runs in another process is selected and reported like any other."""

import sys
from xml.etree import ElementTree

import pytest

from processes import IMPORT_PATH, run

PREAMBLE = """
import os, signal, warnings, pytest
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
def note(): print(os.getpid(), DEVICE)
"""


@pytest.fixture
def run_files(tmp_path):
    """Returns the summary, and for each test its outcome, its message and what it printed."""

    def run_them(*options, **files):
        (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n hooked\n devices")
        (tmp_path / "conftest.py").write_text("pytest_plugins = 'hooked_tests'")
        for name, text in files.items():
            (tmp_path / f"test_{name}.py").write_text(PREAMBLE + text)
        command = sys.executable, "-m", "pytest", "--junitxml=out.xml", "-ojunit_logging=system-out"
        environment = {"PYTHONPATH": IMPORT_PATH, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        result = run(*command, "-pxdist", *options, cwd=tmp_path, env=environment)
        outcomes = {}
        for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase"):
            verdict = next((each for each in case if each.tag != "system-out"), None)
            printed = case.findtext("system-out", "").strip().splitlines()[1:]
            outcome = ("passed", "") if verdict is None else (verdict.tag, verdict.text)
            outcomes[case.get("name")] = *outcome, "".join(printed).split()
        return result.stdout, outcomes

    return run_them


OUTCOMES = """
pytestmark = pytest.mark.hooked
def test_first(): note()
def test_fails(): assert 6 * 7 == 41
def test_skips(): pytest.skip("no moon")
def test_warns(): note(); warnings.warn("thin ice")
def test_crashes(): os.kill(os.getpid(), signal.SIGSEGV)
def test_last(): note()
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_each_outcome_is_reported_against_its_test(run_files, workers):
    summary, tests = run_files(f"-n{workers}", a=OUTCOMES)
    outcomes = [outcome for outcome, _, _ in tests.values()]
    assert outcomes == ["passed", "failure", "skipped", "passed", "failure", "passed"]
    assert "assert (6 * 7) == 41" in tests["test_fails"][1]
    assert "no moon" in tests["test_skips"][1]
    assert "status -11" in tests["test_crashes"][1]
    assert "in test_crashes" in tests["test_crashes"][1]
    assert "UserWarning: thin ice" in summary
    assert tests["test_first"][2] == tests["test_warns"][2] != tests["test_last"][2]


def test_only_the_chosen_tests_run(run_files):
    assert list(run_files("-k", "first or last", a=OUTCOMES)[1]) == ["test_first", "test_last"]
    assert list(run_files("test_a.py::test_skips")[1]) == ["test_skips"]


def test_who_shares_a_process(run_files):
    alone = "pytestmark = pytest.mark.hooked(alone=True)\n"
    _, tests = run_files(
        a="def test_plain(): note()\n@pytest.mark.hooked\ndef test_a(): note()",
        b=alone + "def test_b(): note()\ndef test_b_too(): note()",
        c=alone + "def test_c(): note()",
        d="@pytest.mark.hooked\ndef test_d(): note()\ndef test_plain_too(): note()",
    )
    processes = [printed[0] for _, _, printed in tests.values()]
    assert [processes.index(each) for each in processes] == [0, 1, 2, 2, 4, 1, 0]


def test_a_device_has_its_own_process_which_decides_on_skips(run_files):
    on_both = """
pytestmark = [pytest.mark.hooked, pytest.mark.devices("cpu", "sim")]
def test_both(): note()
@pytest.mark.devices("sim")
def test_nearest(): note()
@pytest.mark.skipif(DEVICE == "sim", reason="only a CPU")
def test_skip(): note()
"""
    broken = "assert DEVICE == 'cpu', 'no sim'\n@pytest.mark.devices('sim')\ndef test_b(): note()"
    _, tests = run_files(a=on_both, b=broken)
    assert {name: (outcome, printed[1:]) for name, (outcome, _, printed) in tests.items()} == {
        "test_both[cpu]": ("passed", ["cpu"]),
        "test_both[sim]": ("passed", ["sim"]),
        "test_nearest[sim]": ("passed", ["sim"]),
        "test_skip[cpu]": ("passed", ["cpu"]),
        "test_skip[sim]": ("skipped", []),
        "test_b[sim]": ("error", []),
    }
    assert "no sim" in tests["test_b[sim]"][1]


@pytest.mark.parametrize("last", ["", "def test_plain(): note()"], ids=["hooked", "plain"])
def test_a_crash_at_exit_fails_the_run(run_files, last):
    text = "import atexit\n@pytest.mark.hooked\ndef test_a(): atexit.register(os.abort)\n"
    summary, _ = run_files(a=text + last)
    assert "exited with status -6" in summary
    assert "passed, 1 error" in summary
