import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import memstow
from processes import succeed

# Tests run side by side, and OpenMP threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Inductor's pool of compilers would import torch once more, and find no free core.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# Importing torch makes so many objects that the default would spend seconds on collecting.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The hook is built afresh for each test run, and the user's cache is left alone."""
    if "PYTEST_PARENT" not in os.environ:
        os.environ["MEMSTOW_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


# These need a GPU, and have a make target of their own.
collect_ignore = ["gpu"]


def pytest_collection_finish():
    """The imported modules never become garbage, so later collections need not search them."""
    gc.freeze()


def pytest_pycollect_makemodule(module_path, parent):
    """A hook cannot be removed, so a file that is marked `hooked` gets a process to itself."""
    # The text is searched, since importing such a file may already change the process.
    is_hooked = "pytestmark = pytest.mark.hooked" in module_path.read_text()
    asked_for = {Path(argument.partition("::")[0]).resolve() for argument in parent.config.args}
    if is_hooked and asked_for != {module_path}:
        return HookedFile.from_parent(parent, path=module_path)
    return None


class HookedFile(pytest.File):
    def collect(self):
        def run_file():
            command = sys.executable, "-m", "pytest", "-q", self.path
            succeed(*command, env={"PYTEST_PARENT": "1"}, timeout=1200)

        yield pytest.Function.from_parent(self, name="in_its_own_process", callobj=run_file)


@pytest.fixture(autouse=True)
def hook_and_fresh_compiler(request, private_cache):
    if request.node.get_closest_marker("hooked"):
        import torch

        memstow.install()
        torch.compiler.reset()
