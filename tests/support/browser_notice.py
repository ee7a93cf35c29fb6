"""A pytest plugin that says, just above the totals, when the browser's tests were skipped."""

import pytest

NO_BROWSER = "needs Chromium"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NO_BROWSER in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"Browser tests skipped: {count}. To run them, install Chromium: apt install chromium",
            yellow=True,
        )
