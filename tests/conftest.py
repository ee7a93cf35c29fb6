import gc
import os

import pytest
from hypothesis import settings

# Tests run side by side, and OpenMP threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Importing torch makes so many objects that the default would spend seconds on collecting.
gc.set_threshold(20_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The hook is built afresh for each test run, and the user's cache is left alone."""
    if "PYTEST_PARENT" not in os.environ:
        os.environ["MEMSTOW_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


# These install the hook, so test_hooked.py starts them in processes of their own.
collect_ignore = ["hooked", "gpu"]
