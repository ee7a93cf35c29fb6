"""The device interface's contract on a real GPU, under PyTorch's allocator or memstow's.

TEST_ALLOCATOR=memstow chooses the second. Each needs a process of its own.
"""

import os
from types import SimpleNamespace

import pytest
import torch

import memstow
from memstow.torch._device import interface_for

pytest.register_assert_rewrite("device_contract")
from device_contract import *  # noqa: E402, F403

pytestmark = pytest.mark.skipif(os.environ.get("TEST_DEVICE") == "cpu", reason="it needs a GPU")


@pytest.fixture
def device():
    if os.environ.get("TEST_ALLOCATOR") == "memstow":
        memstow.install("cuda")
    return interface_for(torch.device("cuda"))


@pytest.fixture
def user_peak(device):
    return SimpleNamespace(
        read=torch.cuda.max_memory_allocated,
        reset=torch.cuda.reset_peak_memory_stats,
        reserved=torch.cuda.memory_reserved,
    )
