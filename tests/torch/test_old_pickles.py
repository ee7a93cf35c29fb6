"""Models that an earlier release pickled still load and run.

A pickle names functions, classes and attributes, so a test that only saves and loads again would
survive any rename. Never make these samples again: add new ones beside them. Those of version 1
name a class `Habit`, and v1b names it `LayoutState`.
"""

import io
import pickle
import pickletools
import sys
import zipfile
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

import memstow
from memstow import _pickles
from processes import ROOT, succeed

pytestmark = pytest.mark.hooked(alone=True)

SAMPLES = ROOT / "tests" / "samples"
TUNED = [f"tuned-model-{version}.pt" for version in ("v1", "v1b", "v2")]
STATIC = [f"static-module-{version}.pt" for version in ("v1", "v2")]


def load(name):
    return torch.load(SAMPLES / name, weights_only=False)


def names_in(file):
    """The (module, name) of each function and class of memstow's that a saved model names."""
    with zipfile.ZipFile(file) as archive:
        [data] = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    named = (text for op, text, _ in pickletools.genops(data) if op.name == "GLOBAL")
    return {tuple(text.split()) for text in named if text.startswith("memstow")}


@pytest.mark.parametrize("sample", TUNED)
def test_tuned_models(sample):
    models = load(sample)
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ConvTranspose2d(4, 2, 2)
    stock = nn.Sequential(*layers, nn.Flatten(2), nn.Conv1d(2, 2, 3))
    image = torch.randn(1, 2, 8, 8)
    assert list(models) == ["shared registry", "own registry"]
    for model in models.values():
        stock.load_state_dict(model.state_dict())
        torch.testing.assert_close(model(image), stock(image))
        assert len(memstow.conv_choices(model)) == 4
    assert all("tuning is off" in c.reason for c in memstow.conv_choices(models["own registry"]))


@pytest.mark.parametrize("sample", TUNED)
def test_a_tuned_model_remembers_the_layouts_that_it_had_learned(sample):
    model = load(sample)["shared registry"]
    fresh = memstow.tune_convs(nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)))
    assert vars(model[0]).keys() == vars(fresh[0]).keys()
    assert model[0]._memstow_tuning.settings[0] is fresh[0]._memstow_tuning.settings[0]
    old, new = model[0]._memstow_layout_state, fresh[0]._memstow_layout_state
    assert type(old) is type(new)
    assert vars(old) == {"wish": None, "was_in_model": True}
    assert all(hasattr(new, name) for name in vars(old))
    assert model._forward_hooks
    assert not memstow.untune_convs(model)._forward_hooks


@pytest.mark.parametrize("sample", STATIC)
def test_a_static_module_a_static_function_and_an_allocator(sample):
    saved = load(sample)
    module, batch = saved["module"], torch.randn(8192, 4)
    with torch.no_grad():
        for _ in range(4):
            assert module(batch).equal(module[2](module[1](module[0](batch))))
    assert module.stats().hit_rate == 1
    assert (saved["function"](3), saved["function"].stats().calls) == (-3, 1)
    assert saved["allocator"] is memstow.allocator("pooled")


@pytest.mark.parametrize("sample", ["backend-v1.pickle", "backend-v2.pickle"])
def test_memstow_s_parts_of_a_compiled_model(sample):
    """The rest of such a model is Dynamo's, and would tie the sample to one PyTorch."""
    saved = pickle.loads((SAMPLES / sample).read_bytes())
    assert saved["backend"] is torch._dynamo.lookup_backend("memstow")
    assert vars(saved["calls"]) == {"_has_warned": True}


def test_a_program_that_never_imports_memstow_opens_them():
    program = """
import sys, torch
tuned, static = (torch.load(path, weights_only=False) for path in sys.argv[1:])
print(*tuned["own registry"](torch.ones(1, 2, 8, 8)).shape, static["function"](3))
"""
    result = succeed(sys.executable, "-c", program, SAMPLES / TUNED[0], SAMPLES / STATIC[0])
    assert result.stdout == "1 2 23 -3\n"


@pytest.mark.parametrize("sample", TUNED + STATIC)
def test_what_is_saved_again_names_only_the_entry_point(sample):
    file = io.BytesIO()
    torch.save(load(sample), file)
    assert names_in(file) == {("memstow._pickles", "restore")}


def test_every_old_name_leads_to_its_maker():
    listed = {
        (module, name): kind
        for module, names in _pickles.OLD_NAMES.items()
        if module not in _pickles.MAKERS
        for name, kind in names.items()
    }
    named = set().union(*(names_in(SAMPLES / name) for name in TUNED + STATIC if "v1" in name))
    assert named | {("memstow.torch._compile.coverage", "BudgetedCalls")} == listed.keys()
    for (module, name), kind in listed.items():
        # If this fails, that module must call `answer_to_old_names`.
        found = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert found is resolve_name(_pickles.MAKERS[kind])
        assert not hasattr(sys.modules[module], "no_such_name")


class Independent(nn.Conv2d):
    def __setstate__(self, state):
        vars(self).update(state, was_restored=True)


def test_old_attributes_are_renamed_under_a_subclass_s_own_setstate():
    layer = memstow.tune_convs(Independent(1, 1, 1), channels_last=True)
    vars(layer)["_memstow_habit"] = vars(layer).pop("_memstow_layout_state")
    loaded = pickle.loads(pickle.dumps(layer))
    assert (loaded.was_restored, loaded._memstow_layout_state.wish) == (True, True)
    assert not hasattr(loaded, "_memstow_habit")


def test_a_layout_state_s_attribute_can_be_renamed(monkeypatch):
    monkeypatch.setitem(_pickles.OLD_NAMES, "layout state", {"was_in_model": "renamed"})
    state = load(TUNED[0])["shared registry"][0]._memstow_layout_state
    assert vars(state) == {"wish": None, "feeds_a_neighbour": True, "renamed": True}


@pytest.mark.parametrize(("old", "new"), [(b"K\x02", b"K\x03"), (b"allocator", b"alligator")])
def test_a_later_version_or_kind_is_refused(old, new):
    data = pickle.dumps(memstow.allocator("pooled"))
    assert data.count(old) == 1
    with pytest.raises(memstow.FormatError, match="needs a newer memstow"):
        pickle.loads(data.replace(old, new))
