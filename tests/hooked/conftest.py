import pytest
import torch

import memstow


@pytest.fixture(autouse=True)
def fresh_compiler():
    memstow.install()
    torch.compiler.reset()
