"""A run without Chromium says what it left out."""

import sys

from processes import ROOT, run

ONE_TEST = ROOT / "tests" / "report" / "test_report.py::test_each_kind_of_file[table]"


def test_the_summary_says_how_to_get_the_skipped_tests():
    result = run(sys.executable, "-m", "pytest", ONE_TEST, env={"PATH": "", "CI": ""})
    *_, notice, totals = result.stdout.splitlines()
    assert notice.startswith("Browser tests skipped: 1.")
    assert "apt install chromium" in notice
    assert "1 skipped" in totals
