"""The device interface's contract on the CPU. tests/gpu/test_contract.py has it for a GPU."""

from types import SimpleNamespace

import pytest
import torch

import memstow
from memstow.torch._device import interface_for

pytest.register_assert_rewrite("device_contract")
from device_contract import *  # noqa: E402, F403

pytestmark = pytest.mark.hooked


@pytest.fixture(params=["heap", "pooled"])
def device(request):
    settings = {"max_cached": None} if request.param == "pooled" else {}
    memstow.install(allocator=request.param, **settings)
    return interface_for(torch.device("cpu"))


@pytest.fixture
def user_peak(device):
    return SimpleNamespace(
        read=lambda: memstow.stats().peak_live_bytes,
        reset=memstow.reset_peak,
        reserved=lambda: memstow.stats().reserved_bytes,
    )
