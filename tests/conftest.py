import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import browser_notice
import hooked_tests
import memstow
import quick_tests
from memstow.torch._hooks import install as torch_hook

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


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only a quick part of each folder")


def pytest_configure(config):
    for plugin in (browser_notice, hooked_tests, quick_tests):
        config.pluginmanager.register(plugin)
    # A run has a cache of its own, so the user's is left alone.
    if not hasattr(config, "workerinput") and not config.pluginmanager.has_plugin("hooked_server"):
        folder = tempfile.TemporaryDirectory(prefix="memstow-tests-")
        config.add_cleanup(folder.cleanup)
        cache = Path(folder.name, "cache")
        os.environ["MEMSTOW_CACHE_DIR"] = str(cache)
        # Compiled libraries are named by their sources' contents, so they can serve later runs.
        libraries = config.rootpath / "build" / "libraries"
        copy_libraries(libraries, cache)
        config.add_cleanup(lambda: copy_libraries(cache, libraries))


def copy_libraries(source, destination):
    destination.mkdir(parents=True, exist_ok=True)
    for library in source.glob("*.so"):
        shutil.copy(library, destination)


# These need CUDA's driver, and have a make target of their own.
collect_ignore = ["gpu/test_device.py"]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Every worker imports every file, so one that installs a hook would spoil the others."""
    was_hooked = is_hooked()
    report = yield
    if is_hooked() and not was_hooked:
        report.outcome, report.longrepr = "failed", "importing this file installs memstow's hook"
    return report


def is_hooked():
    return torch_hook.is_installed() or memstow.numpy._is_installed()


def pytest_collection_modifyitems(items):
    """These take up to minutes each, so at the end they would leave the other workers idle."""
    items.sort(key=lambda item: item.path.parent.name not in ("cpp", "programs", "report"))


def pytest_collection_finish():
    """The imported modules never become garbage, so later collections need not search them."""
    gc.freeze()


@pytest.fixture(autouse=True)
def hook_and_fresh_compiler(request):
    if hooked_tests.place_of(request.node):
        import torch

        memstow.install()
        torch.compiler.reset()
        # The process lives long. What earlier tests left must not be freed during a measurement,
        # nor be searched again by each collection.
        while gc.collect():
            pass
        gc.freeze()
