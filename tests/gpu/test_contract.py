"""The device interface's contract on a GPU, real or simulated.

On CUDA, TEST_ALLOCATOR=memstow replaces PyTorch's allocator. That needs a process of its own.
"""

import os
from types import SimpleNamespace

import pytest
import torch

import memstow
from memstow.torch._device import interface_for
from training import DEVICE, IS_GPU

pytest.register_assert_rewrite("device_contract")
from device_contract import *  # noqa: E402, F403

pytestmark = [
    pytest.mark.hooked,
    pytest.mark.devices("sim"),
    pytest.mark.skipif(not IS_GPU, reason="it needs a GPU"),
]


@pytest.fixture
def device():
    if os.environ.get("TEST_ALLOCATOR") == "memstow":
        memstow.install("cuda")
    return interface_for(torch.device(DEVICE))


@pytest.fixture
def user_peak(device):
    counters = torch.cuda if DEVICE == "cuda" else torch.accelerator
    return SimpleNamespace(
        read=counters.max_memory_allocated,
        reset=counters.reset_peak_memory_stats,
        reserved=counters.memory_reserved,
    )
