import gc
import os
import sys
import tempfile

import pytest
from hypothesis import settings

import hooked_tests
import memstow

# Tests run side by side, and OpenMP threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Inductor's pool of compilers would import torch once more, and find no free core.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# With no cached bytecode, each process that a test starts would compile torch's sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Importing torch makes so many objects that the default would spend seconds on collecting.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(hooked_tests)
    # The hook is built afresh, once for all of a run's processes. The user's cache is left alone.
    if not hasattr(config, "workerinput") and not config.pluginmanager.has_plugin("hooked_server"):
        folder = tempfile.TemporaryDirectory(prefix="memstow-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["MEMSTOW_CACHE_DIR"] = f"{folder.name}/cache"


# These need a GPU, and have a make target of their own.
collect_ignore = ["gpu"]


def pytest_collection_finish():
    """The imported modules never become garbage, so later collections need not search them."""
    gc.freeze()


@pytest.fixture(autouse=True)
def hook_and_fresh_compiler(request):
    if hooked_tests.place_of(request.node):
        import torch

        memstow.install()
        torch.compiler.reset()
