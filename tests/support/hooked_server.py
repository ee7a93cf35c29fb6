"""The other end of `hooked_tests`: a pytest plugin that runs the tests that it is asked for."""

import os
from multiprocessing.connection import Connection

import pytest
from xdist.remote import serialize_warning_message


def pytest_addoption(parser):
    parser.addoption("--connection", type=int, help="the descriptor on which requests arrive")


def pytest_configure(config):
    os.set_inheritable(config.option.connection, False)
    config.pluginmanager.register(Responder(config))


class Responder:
    def __init__(self, config):
        self.config, self.connection = config, Connection(config.option.connection)
        self.uncollected = {}

    def pytest_collectreport(self, report):
        if not report.passed:
            self.uncollected[report.nodeid] = report

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        while True:
            try:
                nodeid, next_nodeid = self.connection.recv()
            except EOFError:
                # Failures have been reported, so the status is only for crashes.
                session.testsfailed = 0
                return True
            if item := items.get(nodeid):
                item.ihook.pytest_runtest_protocol(item=item, nextitem=items.get(next_nodeid))
            else:
                self.pytest_runtest_logreport(self.why_missing(nodeid))
            self.connection.send(None)

    def why_missing(self, nodeid):
        """A file can fail or skip at import here alone, since TEST_DEVICE may differ."""
        path = nodeid.partition("::")[0]
        outcome, reason = "failed", "this test has another id in the process that should run it"
        if report := self.uncollected.get(path):
            outcome, reason = report.outcome, report.longrepr
        return pytest.TestReport(nodeid, (path, None, nodeid), {}, outcome, reason, "setup")

    def pytest_runtest_logreport(self, report):
        data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        self.connection.send(("report", data))

    def pytest_warning_recorded(self, warning_message, when):
        if when == "runtest":
            self.connection.send(("warning", serialize_warning_message(warning_message)))
