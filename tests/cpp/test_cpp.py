"""Builds the C++ tests with warnings as errors, and runs them plain and under sanitizers."""

import os
import platform
import sys
from pathlib import Path

import pytest

from processes import ROOT, run, succeed

TOOLS = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
LONG_AND_ON_ONE_THREAD = "heap_matches_the_model*|every_kind_zeroes*"


@pytest.mark.parametrize("sanitizers", ["", "address,undefined", "thread"])
def test_core(sanitizers):
    folder = ROOT / "build" / f"tests-{sanitizers.partition(',')[0] or 'plain'}"
    succeed(
        *("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DMEMSTOW_WERROR=ON"),
        f"-DMEMSTOW_SANITIZE={sanitizers}",
        f"-DCMAKE_BUILD_TYPE={'' if sanitizers else 'Release'}",
        # Most of the time would go on reading the standard headers again for each file.
        *("-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"),
        env=TOOLS,
    )
    succeed("cmake", "--build", folder, env=TOOLS, timeout=900)
    # Older sanitizers cannot start under a recent kernel's address randomisation.
    fixed_layout = ["setarch", platform.machine(), "-R"]
    prefix = fixed_layout if sanitizers and run(*fixed_layout, "true").returncode == 0 else []
    chosen = f"!({LONG_AND_ON_ONE_THREAD})" if sanitizers == "thread" else "*"
    result = succeed(*prefix, folder / "tests" / "cpp" / "core_tests", chosen, timeout=900)
    assert "threads_share_blocks" in result.stdout
    assert ("heap_matches_the_model" in result.stdout) == (sanitizers != "thread")
