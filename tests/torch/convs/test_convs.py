"""Tuned convolutions give PyTorch's results, within their limit, wherever PyTorch's would run."""

import copy
import os
import pickle
import random
import subprocess
import sys
import sysconfig
import warnings
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import memstow
from harness import measured
from memstow.torch._convs import algorithms
from memstow.torch._hooks.build import compiler_flags, find_torch
from memstow.tune import _trials
from processes import KiB, MiB, python, succeed

pytestmark = pytest.mark.hooked

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
TOLERANCES = {torch.float64: 1e-10, torch.float32: 3e-5, torch.bfloat16: 5e-2, torch.float16: 6e-3}


@pytest.fixture(autouse=True)
def quick_trials(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(_trials, "_MOST_ROUNDS", 0)
    monkeypatch.setattr("memstow.runtime._device_interface.release", lambda _: None)


def tuned(model, *settings, **options):
    return memstow.tune_convs(
        copy.deepcopy(model), *settings, registry=memstow.Registry(), **options
    )


def results_of(model, source, call=lambda model, source: model(source)):
    source = source.detach().requires_grad_()
    torch.manual_seed(1)
    output = call(model, source)
    slope = torch.linspace(0, 15, output.numel()).sin().view(output.shape).to(output.dtype)
    return [output, *torch.autograd.grad(output, [source, *model.parameters()], slope)]


def assert_near(actual, expected, tolerance=3e-5):
    for index, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        # A parameter's gradient is a long sum, whose terms may cancel.
        scale = max(wanted.abs().max().item(), 1 if index < 2 else 10)
        assert_close(found, wanted, rtol=0, atol=tolerance * scale, check_dtype=False)


def random_case(chance):
    rank, groups, is_transposed = (
        chance.choice([1, 2, 2]),
        chance.choice([1, 1, 2, 3]),
        chance.random() < 0.35,
    )

    def each(*choices):
        return tuple(chance.choice(choices) for _ in range(rank))

    kernel, stride, dilation, padding = (
        each(1, 1, 2, 3, 5),
        each(1, 1, 2, 3),
        each(1, 1, 2),
        each(0, 0, 1, 3),
    )
    if chance.random() < 0.15:
        kernel, padding = each(1), each(0)
    if is_transposed:
        extra = {
            "output_padding": [chance.randrange(max(p)) for p in zip(stride, dilation, strict=True)]
        }
    else:
        extra = {
            "padding_mode": chance.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
        }
        padding = chance.choice([padding, "same", "valid"]) if max(stride) == 1 else padding
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    channels = [groups * chance.choice([1, 2, 5]) for _ in range(2)]
    settings = {"dilation": dilation, "groups": groups, "bias": chance.random() < 0.6, **extra}
    dtype = chance.choice([torch.float32, *TOLERANCES])
    layer = kind(*channels, kernel, stride, padding, **settings).to(dtype)
    source = torch.randn(chance.choice([1, 3]), 2 * channels[0], *each(20, 23, 27), dtype=dtype)
    if rank == 2 and chance.random() < 0.4:
        source = source.contiguous(memory_format=torch.channels_last)
    source = chance.choice([source[:, ::2], source[:, channels[0] :, 1::2], source[:, ::2].clone()])
    return layer, source


def check_every_algorithm(layer, source, limit, monkeypatch):
    """Each pass runs all its candidates, and compares them with the first."""
    candidates, tolerance, names = algorithms.candidates, TOLERANCES[source.dtype], Counter()

    def comparing(problem, *operands):
        found = candidates(problem, *operands)

        def run_all(*args):
            results = [each.run(*args) for each in found]
            assert len({(each.dtype, each.stride()) for each in results}) == 1
            for result in results:
                assert_near(
                    [result], results[:1], tolerance * (5 if problem.step == "weigh" else 1)
                )
            names.update(each.name for each in found)
            return results[0]

        return [memstow.Algorithm("all", run_all)]

    with monkeypatch.context() as patch:
        patch.setattr(algorithms, "candidates", lambda p, a, b, _: comparing(p, a, b, limit))
        actual = results_of(tuned(layer, None, "off"), source)
    assert_near(actual, results_of(copy.deepcopy(layer).double(), source.double()), tolerance)
    return names


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_algorithm_matches_pytorch(monkeypatch):
    chance, names = random.Random(0), Counter()
    for _ in range(60 * ROUNDS):
        limit = chance.choice([20, 60, 300]) * KiB
        names += check_every_algorithm(*random_case(chance), limit, monkeypatch)
    for kind, padding in ((nn.Conv2d, (1, 0)), (nn.Conv2d, 2), (nn.ConvTranspose2d, 0)):
        source = torch.randn(2, 64, 9, 6).contiguous(memory_format=torch.channels_last)
        names += check_every_algorithm(
            kind(64, 128, 3, padding=padding), source, 1280 * KiB, monkeypatch
        )
    slices = [
        f"{cut} slices, {kernel}"
        for cut in ("row", "batch")
        for kernel in ("default", "channels-last")
    ]
    assert min(names[name] for name in ("matmul", "im2col", "Winograd", *slices)) >= 5


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_tuned_layer_matches_with_batch_norm_after_it():
    chance = random.Random(1)
    for _ in range(25 * ROUNDS):
        layer, source = random_case(chance)
        norm = (nn.BatchNorm1d if source.dim() == 3 else nn.BatchNorm2d)(layer.out_channels)
        model = nn.Sequential(layer, norm, nn.Tanh()).float()
        actual = results_of(tuned(model, chance.choice(["48KiB", "64MiB"])), source.float())
        assert_near(actual, results_of(model.double(), source.double()), 2e-3)


@pytest.mark.parametrize("limit", [200 * KiB, 3 * MiB])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(16, 32, 3, padding=1, padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(16, 8, 4, 2, 1),
        lambda: nn.Conv2d(16, 32, 1).bfloat16(),
    ],
)
def test_scratch_never_passes_the_limit_even_while_tuning(make, limit):
    layer = tuned(make(), limit)
    source = torch.randn(4, 16, 96, 96).to(layer.weight.dtype).requires_grad_()
    for _ in range(2):
        with measured() as forward:
            output = layer(source)
        assert output.nbytes <= forward.peak <= output.nbytes + limit
        slope = torch.ones_like(output)
        with measured() as backward:
            gradients = torch.autograd.grad(output, [source, layer.weight], slope)
        assert backward.peak <= sum(each.nbytes for each in gradients) + limit
    assert all(choice.scratch_bytes <= limit for choice in memstow.conv_choices(layer))


def test_the_least_limit_that_is_named_will_do():
    layer, source = nn.Conv2d(8, 8, 3), torch.randn(1, 8, 12, 12)
    with pytest.raises(memstow.TuningError, match="workspace limit of 100 bytes") as caught:
        tuned(layer, 100)(source)
    assert_near([tuned(layer, caught.value.least_bytes)(source)], [layer(source)])


def test_a_large_layer_runs_on_ten_shrinking_sizes_under_a_limit():
    layer = tuned(nn.Conv2d(3, 256, 3), mode="fastest").requires_grad_(False)
    memstow.install(limit=5 * 256 * 158 * 158 * 4)
    for side in range(160, 60, -10):
        assert layer(torch.ones(1, 3, side, side)).shape == (1, 256, side - 2, side - 2)
    assert len(memstow.conv_choices(layer)) == 10


def test_a_chosen_algorithm_that_runs_out_of_memory_is_stood_in_for():
    stock, source = nn.Conv2d(16, 64, 3).requires_grad_(False), torch.randn(8, 16, 130, 130)
    layer = tuned(stock, None, "off")
    expected = layer(source)
    memstow.release()
    memstow.install(limit=memstow.stats().reserved_bytes + expected.nbytes + 6 * MiB)
    actual = layer(source)
    memstow.install()
    assert_near([actual], [expected])
    assert "stood in when memory ran out" in str(memstow.conv_choices(layer))


class Net(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 8, 3)
        )
        self.last, self.ending = nn.Conv2d(8, 8, 3, padding=1), ending

    def forward(self, source):
        hidden = self.body(source).relu_()
        return ENDINGS[self.ending](self.last(hidden) + hidden)


def written_through_a_view(hidden):
    hidden.view(-1).mul_(2)
    return hidden.sum(1)


def written_through_older_and_newer_views(hidden):
    part = hidden[:, :4]
    flat, pixels = hidden.flatten(1), hidden.permute(0, 2, 3, 1).reshape(-1, 8)
    part.mul_(3), flat[:, :9].zero_(), pixels.relu_()
    return hidden.sum(1) + flat.mean() + pixels.mean()


def added_to_a_view(hidden):
    total = torch.zeros(len(hidden), 9, *hidden.shape[2:])
    total[:, 1:].add_(hidden).transpose(2, 3).mul_(2)
    return total.sum(1)


def test_a_view_that_a_result_is_added_to_stays_a_view(monkeypatch):
    monkeypatch.setitem(ENDINGS, "added", added_to_a_view)
    stock, source = Net("added"), torch.randn(2, 3, 12, 12)
    assert_near(results_of(tuned(stock), source), results_of(stock, source), 1e-3)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(_, hidden):
        return hidden / 2

    @staticmethod
    def backward(_, slope):
        return (slope.view(-1) / 2).view(slope.shape)


ENDINGS = {
    "aliases": written_through_older_and_newer_views,
    "noise": lambda hidden: (hidden * torch.empty_like(hidden).exponential_()).mean((2, 3)),
    "group norm": lambda hidden: functional.group_norm(hidden, 2).square().mean((2, 3)),
    "custom": lambda hidden: functional.conv2d(Halved.apply(hidden), torch.ones(1, 8, 1, 1)).sum(),
    "pool": lambda hidden: functional.adaptive_avg_pool2d(hidden, 1).flatten(1),
    "nothing": lambda hidden: hidden,
    "view": lambda hidden: hidden.view(len(hidden), -1).sum(1),
    "write": written_through_a_view,
    "dropout": lambda hidden: functional.dropout(hidden, 0.5).mean((2, 3)),
    "permute": lambda hidden: hidden.permute(0, 2, 3, 1).tanh().permute(0, 3, 1, 2).view(-1),
}


def layouts_of(model):
    """Of the results of its forward passes."""
    keys = [each.key for each in memstow.conv_choices(model) if each.key.startswith("forward")]
    return [key.partition(" to ")[2].partition(",")[0].endswith("c") for key in keys]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_channels_last_goes_as_far_as_nothing_can_tell(ending, is_compiled):
    stock, source = Net(ending), torch.randn(2, 3, 12, 12)
    model, expected = tuned(stock), results_of(stock, source)
    runner = torch.compile(model, backend="memstow", fullgraph=True) if is_compiled else model
    for _ in range(2):
        actual = results_of(runner, source)
        assert_near(actual, expected, 1e-3)
        assert actual[0].stride() == expected[0].stride()
    first, *_, last = layouts_of(model)
    assert (first, last) == (True, ending == "pool")
    assert model.body(source).is_contiguous()
    assert model.body[:3](source).is_contiguous()


@pytest.mark.parametrize("ending", ["aliases", "write", "dropout", "view"])
def test_a_branch_that_is_first_taken_in_a_later_call_is_right(ending):
    stock, source = Net("pool"), torch.randn(2, 3, 12, 12)
    model = tuned(stock)
    for _ in range(2):
        model(source)
    assert layouts_of(model)[-1]
    model.ending = stock.ending = ending
    assert_near(results_of(model, source), results_of(stock, source), 1e-3)


def flattened(hidden: torch.Tensor) -> torch.Tensor:
    return hidden.view(hidden.shape[0], -1)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("is_module", [False, True])
def test_torchscript_gets_pytorch_s_layout(monkeypatch, is_module):
    script = torch.jit.script(nn.Dropout() if is_module else flattened)
    monkeypatch.setitem(ENDINGS, "script", script)
    stock, source = Net("script"), torch.randn(2, 3, 12, 12)
    assert_near(results_of(tuned(stock), source), results_of(stock, source), 1e-3)


def test_an_export_has_pytorch_s_layout(monkeypatch):
    def exported(hidden):
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(hidden)).view(-1) + hidden.mean()

    monkeypatch.setitem(ENDINGS, "export", exported)
    stock, source = Net("export"), torch.randn(2, 3, 12, 12)
    assert_near(results_of(tuned(stock), source), results_of(stock, source), 1e-3)


EXTENSION = """
#include <torch/csrc/autograd/python_variable.h>
extern "C" float second_in_memory(PyObject* tensor) {
  return THPVariable_Check(tensor) ? THPVariable_Unpack(tensor).const_data_ptr<float>()[1] : 0;
}
"""
BESIDE_AN_EXTENSION = """
import ctypes, sys, memstow, torch
model = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 3) for _ in range(2)))
source, seen = torch.randn(2, 3, 9, 9), []
expected = model[0](source).flatten()[1].item()
memstow.tune_convs(model, mode="off", registry=memstow.Registry())(source)
read = ctypes.PyDLL(sys.argv[1]).second_in_memory
read.argtypes, read.restype = [ctypes.py_object], ctypes.c_float
model[0].register_forward_hook(lambda _, __, output: seen.append(read(output)))
model(source)
assert abs(seen[0] - expected) < 1e-5
"""


def test_a_cpp_extension_gets_pytorch_s_layout(tmp_path):
    flags = *compiler_flags(find_torch()), "-O0", "-fvisibility=default", "-ltorch_python"
    python_headers, library = sysconfig.get_path("include"), tmp_path / "extension.so"
    command = ["c++", "-x", "c++", "-", *flags, "-I", python_headers, "-o", library]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    python("-c", BESIDE_AN_EXTENSION, str(library))


@pytest.mark.parametrize("has_gradients", [False, True])
def test_an_activation_that_a_hook_keeps_has_pytorch_s_layout(has_gradients):
    model, source, kept = tuned(Net("pool")), torch.randn(2, 3, 12, 12), []
    with torch.set_grad_enabled(has_gradients):
        model(source)
        assert all(layouts_of(model))
        model.body[0].register_forward_hook(lambda _, __, output: kept.append(output))
        model(source)
    assert kept[0].is_contiguous()


def test_a_layer_that_is_called_alone_has_pytorch_s_layout_for_one_image_too():
    model = tuned(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)))
    assert model[0](torch.randn(1, 3, 12, 12)).is_contiguous()


def test_an_output_in_any_object_has_pytorch_s_layout(monkeypatch):
    monkeypatch.setitem(
        ENDINGS, "object", lambda hidden: torch.distributions.Normal(hidden, 1, False)
    )
    monkeypatch.setitem(ENDINGS, "fields", lambda hidden: SimpleNamespace(loc=hidden))
    for ending in ("object", "fields"):
        assert tuned(Net(ending))(torch.randn(2, 3, 12, 12)).loc.is_contiguous()


def test_a_checkpoint_inside_the_model_recomputes_in_the_same_layout(monkeypatch):
    stock, source = Net("pool"), torch.randn(2, 3, 12, 12)
    stock.head = nn.Linear(8, 2)

    def forward(model, source):
        def region(hidden):
            return model.head(model.last(hidden).flatten(2).transpose(1, 2))

        return torch.utils.checkpoint.checkpoint(region, model.body(source), use_reentrant=False)

    monkeypatch.setattr(Net, "forward", forward)
    model = tuned(stock)
    for _ in range(2):
        assert_near(results_of(model, source), results_of(stock, source), 1e-3)


def test_odd_layers_that_pytorch_accepts():
    one_tap, short = nn.Conv2d(4, 4, 1, 2, 1, (1, 2)), nn.Conv2d(4, 4, 1, padding=(1,))
    short.stride = 2
    for layer in (one_tap, short):
        source = torch.randn(2, 4, 8, 1)
        assert_near(results_of(tuned(layer), source), results_of(layer, source))


def test_the_layout_can_be_decided():
    source = torch.randn(2, 3, 12, 12)
    assert not tuned(Net("nothing"), channels_last=True)(source).is_contiguous()
    model = tuned(Net("pool"), channels_last=False)
    model(source)
    assert layouts_of(model) == [False] * 3


class Doubled(nn.Conv2d):
    def forward(self, source):
        return 2 * super().forward(source)


def test_the_model_stays_what_it_was():
    stock = nn.Sequential(
        Doubled(3, 4, 3), nn.LazyConv2d(5, 1), nn.ConvTranspose2d(5, 2, 2), nn.Conv3d(2, 2, 1)
    )
    source, model = torch.randn(2, 3, 8, 8), tuned(stock)
    expected = stock(source)
    model.load_state_dict(stock.state_dict())
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near([twin(source)], [expected])
        assert (len(memstow.conv_choices(twin)), repr(twin[0])) == (3, repr(stock[0]))
        assert_close(twin.state_dict(), stock.state_dict(), rtol=0, atol=0, check_stride=True)
    model[0].stride = stock[0].stride = (2, 2)
    assert_near([model[2](model[:2](source)[0], (4, 4))], [stock[2](stock[:2](source)[0], (4, 4))])
    assert memstow.untune_convs(model) is model
    assert [*map(type, model), model._forward_hooks] == [*map(type, stock), {}]
    assert torch.equal(model(source), stock(source))


def test_a_parametrized_layer():
    layer, source = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), torch.randn(1, 2, 9)
    expected = results_of(layer, source)
    assert_near(
        results_of(memstow.tune_convs(layer, registry=memstow.Registry()), source), expected
    )
    memstow.untune_convs(tuned(layer))
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert_near([layer(source)], expected[:1])
    assert len(memstow.conv_choices(layer)) == 3


def with_gradient_penalty(model, source):
    [slope] = torch.autograd.grad(model(source).square().sum(), source, create_graph=True)
    return slope.square()


def under_autocast(model, source):
    with torch.autocast("cpu"):
        return model(source)


@pytest.mark.parametrize(
    "call",
    [
        with_gradient_penalty,
        lambda model, x: (
            model(x) + torch.autograd.functional.jacobian(model, x, vectorize=True).mean()
        ),
        under_autocast,
        lambda model, source: torch.vmap(model)(source),
        lambda model, source: torch.func.jvp(model, (source,), (source,))[1],
        lambda model, source: torch.utils.checkpoint.checkpoint(model, source, use_reentrant=False),
        lambda model, source: torch.compile(model, backend="aot_eager", dynamic=True)(source),
        lambda model, source: torch.export.export(model, (source,)).module()(source),
    ],
)
def test_pytorch_s_other_features(call):
    stock = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular"),
        nn.Tanh(),
        nn.ConvTranspose2d(4, 2, 3, 2, bias=False),
    )
    source = torch.randn(2, 3, 6, 6)
    actual, expected = results_of(tuned(stock), source, call), results_of(stock, source, call)
    assert actual[0].dtype == expected[0].dtype
    assert_near(actual, expected, TOLERANCES[expected[0].dtype])


@pytest.mark.parametrize(
    "source",
    [
        torch.ones(1, 2, 8, 8),
        torch.ones(1, 3, 2, 2),
        torch.ones(3),
        torch.ones(1, 3, 8, 8).double(),
    ],
)
def test_bad_input_gets_pytorch_s_own_error(source):
    stock = nn.Conv2d(3, 4, 3)
    with pytest.raises(RuntimeError) as expected:
        stock(source)
    with pytest.raises(RuntimeError) as actual:
        tuned(stock)(source)
    assert str(actual.value) == str(expected.value)


def test_a_static_step_plans_nothing_from_a_call_that_tuned():
    stock, source = Net("pool"), torch.randn(4, 3, 64, 64)
    model = tuned(stock)
    step = memstow.static(lambda: results_of(model, source))
    assert_near(step(), results_of(stock, source), 1e-3)
    assert (step.stats().plans, "tuned" in step.stats().state) == (0, True)
    assert_close(step(), step(), rtol=0, atol=0)
    assert (step.stats().plans, step.stats().hit_rate) == (1, 1)


def test_the_backend_works_in_place_on_a_tuned_result_and_holds_its_budget():
    layers = nn.Conv2d(4, 64, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 1, 1)
    model, source = tuned(nn.Sequential(*layers).eval(), "1MiB"), torch.randn(4, 4, 128, 128)
    runner = torch.compile(model, backend="memstow", options={"budget": "18MiB"})
    with torch.no_grad():
        runner(source)
        with measured() as result:
            runner(source)
    assert 16 * MiB < result.peak < 18 * MiB


def test_each_shape_is_tuned_once_and_endless_shapes_are_not(monkeypatch):
    registry = memstow.Registry()
    layer = memstow.tune_convs(nn.Conv2d(2, 2, 3), registry=registry).requires_grad_(False)
    for batch in [1, 4, 8] * 100:
        layer(torch.ones(batch, 2, 8, 8))
    assert registry.tunings == 3
    registry._throttled_seconds = 1000
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for width in range(9, 60):
            source = torch.randn(1, 2, 8, width)
            assert_near([layer(source)], [functional.conv2d(source, layer.weight, layer.bias)])
    assert ([each.category for each in caught], registry.tunings) == ([memstow.TuningWarning], 16)


def test_a_second_process_tunes_nothing(tmp_path):
    model, source = Net("pool"), torch.randn(2, 3, 12, 12)
    registry = memstow.Registry(tmp_path / "tuning.json")
    expected = results_of(memstow.tune_convs(model, registry=registry), source)
    torch.save((model, source, expected, registry), tmp_path / "model.pt")
    program = """
import sys, torch, test_convs
model, source, expected, registry = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(test_convs.results_of(model, source), expected, rtol=0, atol=0)
print(registry.tunings, len(registry.choices()))
"""
    search_path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = succeed(sys.executable, "-c", program, tmp_path / "model.pt", env=search_path)
    assert (registry.tunings, result.stdout) == (9, "0 9\n")
