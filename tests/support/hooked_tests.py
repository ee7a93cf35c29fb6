"""A pytest plugin that runs each marked test in another, long-lived pytest process.

memstow's hook cannot be removed, so it must stay out of the process that runs the other tests.
"""

import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

import pytest
from xdist.workermanage import unserialize_warning_message

HUNG_AFTER_SECONDS = 1200


class Place(NamedTuple):
    """Tests with equal places share a process."""

    device: str
    own_file: Path | None


def place_of(item):
    """None for a test that needs no hook."""
    device = item.callspec.params.get("named_device", "cpu") if hasattr(item, "callspec") else "cpu"
    marks = list(item.iter_markers("hooked"))
    if device == "cpu" and not marks:
        return None
    return Place(device, item.path if any(mark.kwargs.get("alone") for mark in marks) else None)


@pytest.fixture(autouse=True)
def named_device():
    """Only here so that the `devices` marker has something to parametrize."""


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("devices"):
        metafunc.parametrize("named_device", mark.args, indirect=True)


def pytest_configure(config):
    # A debugger needs the terminal, so then the tests run here.
    is_debugging = config.getoption("usepdb") or config.getoption("trace")
    if not is_debugging and not config.pluginmanager.has_plugin("hooked_server"):
        config.pluginmanager.register(Dispatcher())


class ServerLostError(Exception):
    pass


class Server:
    """A pytest process that has collected some files, and runs their tests on request."""

    def __init__(self, config, device, files):
        self.folder = tempfile.TemporaryDirectory(prefix="hooked-")
        self.log = Path(self.folder.name, "log")
        self.connection, far_end = Pipe()
        options = ["-p", "hooked_server", "-p", "no:cacheprovider"]
        options += [f"--connection={far_end.fileno()}", f"--rootdir={config.rootpath}"]
        options += [f"--basetemp={self.folder.name}/tests", *_options_to_pass_on(config)]
        search_path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}
        environment |= {"PYTEST_ADDOPTS": ""} | ({} if device == "cpu" else {"TEST_DEVICE": device})
        with far_end, self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pytest", "-qq", *options, *files],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=None if config.option.capture == "no" else log,
                stderr=None if config.option.capture == "no" else log,
                pass_fds=[far_end.fileno()],
            )

    def run(self, nodeid, next_nodeid):
        """Yields the server's messages about one test."""
        deadline = time.monotonic() + HUNG_AFTER_SECONDS
        try:
            self.connection.send((nodeid, next_nodeid))
            while time.monotonic() < deadline:
                # A child that the test has forked can keep a dead server's end open.
                was_alive = self.process.poll() is None
                if self.connection.poll(0.5):
                    if (message := self.connection.recv()) is None:
                        return
                    yield message
                elif not was_alive:
                    break
            else:
                self.process.kill()
                raise ServerLostError(f"the test hung for {HUNG_AFTER_SECONDS} seconds")
        except (EOFError, ConnectionError):
            pass
        status, output = self.process.wait(), self.log.read_text(errors="replace")
        raise ServerLostError(f"the test's process ended with status {status}\n{output}")

    def stop(self):
        """Returns what went wrong, if the process does not exit cleanly."""
        self.connection.close()
        try:
            self.process.wait(timeout=60)
        except subprocess.TimeoutExpired:
            self.process.kill()
        status, output = self.process.wait(), self.log.read_text(errors="replace")
        self.folder.cleanup()
        return f"hooked tests' process exited with status {status}\n{output}" if status else None


def _options_to_pass_on(config):
    option = config.option
    yield from (f"--tb={option.tbstyle}", f"--capture={option.capture}")
    yield f"--override-ini=verbosity_assertions={option.verbose}"
    yield from (f"-W{rule}" for rule in option.pythonwarnings or ())
    flags = {"showlocals": "--showlocals", "fulltrace": "--full-trace", "runxfail": "--runxfail"}
    yield from (flag for name, flag in flags.items() if getattr(option, name))


class Dispatcher:
    def __init__(self):
        self.servers = {}

    def pytest_collection_finish(self, session):
        self.positions = {item: position for position, item in enumerate(session.items)}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        place = place_of(item)
        if place is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        follower = nextitem if self.follows(item, nextitem) else None
        teardown = self.run(item, place, follower)
        call = pytest.CallInfo.from_call(lambda: self.tidy_up(item, nextitem), "teardown")
        if call.excinfo and not teardown.failed:
            teardown = pytest.TestReport.from_item_and_call(item, call)
        item.ihook.pytest_runtest_logreport(report=teardown)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def run(self, item, place, follower):
        """Logs the test's reports, but for that of its teardown, which it returns."""
        config, phase, started, teardown = item.config, "setup", time.monotonic(), None
        try:
            server = self.server_for(item, place)
            for kind, data in server.run(item.nodeid, follower and follower.nodeid):
                if kind == "warning":
                    arguments = {"warning_message": unserialize_warning_message(data)}
                    arguments |= {"when": "runtest", "nodeid": item.nodeid, "location": None}
                    item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)
                    continue
                report = config.hook.pytest_report_from_serializable(config=config, data=data)
                if report.when == "teardown":
                    teardown = report
                    continue
                item.ihook.pytest_runtest_logreport(report=report)
                phase = "call" if report.when == "setup" and report.passed else "teardown"
                started = time.monotonic()
        except ServerLostError as error:
            self.servers.pop(place).stop()
            failure = _report(item, phase, str(error), time.monotonic() - started)
            if phase == "teardown":
                return failure
            item.ihook.pytest_runtest_logreport(report=failure)
        return teardown or _report(item, "teardown")

    def server_for(self, item, place):
        if place not in self.servers:
            files = dict.fromkeys(each.path for each in self.positions if place_of(each) == place)
            self.servers[place] = Server(item.config, place.device, files)
        return self.servers[place]

    def follows(self, item, nextitem):
        """Whether the next test runs in the same process."""
        place = place_of(item)
        if nextitem is None or place_of(nextitem) != place:
            return False
        # A file that runs alone may depend on the order of its tests, which xdist does not keep.
        return not place.own_file or self.positions[nextitem] > self.positions[item]

    def tidy_up(self, item, nextitem):
        # An earlier test may have left fixtures in this process that the next does not share.
        item.session._setupstate.teardown_exact(nextitem)
        if nextitem is None:
            self.stop(*self.servers)
        elif nextitem.path != item.path or self.positions[nextitem] < self.positions[item]:
            # A file's cases may alternate between devices, so each device's process stays till now.
            self.stop(*(place for place in self.servers if place.own_file))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, nextitem):
        yield
        if nextitem is None:
            self.stop(*self.servers)

    def stop(self, *places):
        """A crash at exit is the hook's fault too, so it fails the last test's teardown."""
        faults = [self.servers.pop(place).stop() for place in places if place in self.servers]
        if any(faults):
            pytest.fail("\n".join(filter(None, faults)), pytrace=False)

    def pytest_sessionfinish(self):
        """Servers are left only if the run was cut short."""
        for server in self.servers.values():
            server.process.kill()
            server.stop()


def _report(item, phase, failure=None, duration=0):
    outcome = "failed" if failure else "passed"
    keywords = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(
        item.nodeid, item.location, keywords, outcome, failure, phase, duration=duration
    )
