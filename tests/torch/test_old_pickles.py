"""Models that an earlier release pickled still load and run.

A pickle names functions, classes and attributes, so a test that only saves and loads again would
survive any rename. Never make these samples again: add new ones beside them.
"""

import pytest
import torch
from torch import nn

import memstow
from processes import ROOT

pytestmark = pytest.mark.hooked

SAMPLES = ROOT / "tests" / "samples"


def load(name):
    return torch.load(SAMPLES / name, weights_only=False)


def test_tuned_models():
    models = load("tuned-model-v1.pt")
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ConvTranspose2d(4, 2, 2)
    stock = nn.Sequential(*layers, nn.Flatten(2), nn.Conv1d(2, 2, 3))
    image = torch.randn(1, 2, 8, 8)
    assert list(models) == ["shared registry", "own registry"]
    for model in models.values():
        stock.load_state_dict(model.state_dict())
        torch.testing.assert_close(model(image), stock(image))
        assert len(memstow.conv_choices(model)) == 4
    assert all("tuning is off" in c.reason for c in memstow.conv_choices(models["own registry"]))


def test_a_tuned_model_remembers_the_layouts_that_it_had_learned():
    model = load("tuned-model-v1.pt")["shared registry"]
    fresh = memstow.tune_convs(nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)))
    old, new = model[0]._memstow_habit, fresh[0]._memstow_habit
    assert type(old) is type(new)
    assert vars(old) == {"wish": None, "feeds_a_neighbour": True, "was_in_model": True}
    assert all(hasattr(new, name) for name in vars(old))
    assert not memstow.untune_convs(model)._forward_hooks


def test_a_static_module_a_static_function_and_an_allocator():
    saved = load("static-module-v1.pt")
    module, batch = saved["module"], torch.randn(8192, 4)
    with torch.no_grad():
        for _ in range(4):
            assert module(batch).equal(module[2](module[1](module[0](batch))))
    assert module.stats().hit_rate == 1
    assert saved["function"](3) == -3
    assert saved["allocator"] is memstow.allocator("pooled")
