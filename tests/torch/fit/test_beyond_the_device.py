"""Models of four times an accelerator's memory run there with the same bits."""

import contextlib
import copy
import ctypes
import threading

import pytest
import torch
import transformers
from torch import nn

import memstow
import sim_device
from benchmarks import gpu_offload
from bits import assert_same_bits
from memstow.torch._device import interface_for
from memstow.torch._fit import device_paging
from memstow.torch._hooks.recorder_library import library
from memstow.torch._internals import address_of
from processes import IMPORT_PATH, MiB, python
from training import (
    DEVICE,
    HAS_WRITE_BARRIER,
    IS_GPU,
    collect_garbage,
    frozen,
    live_bytes,
    measured_device,
    peak_bytes,
    plain_step,
    randn,
    reset_peak,
    seed_everything,
)

pytestmark = [
    pytest.mark.hooked(alone=True),
    pytest.mark.devices("sim"),
    pytest.mark.skipif(not IS_GPU, reason="it needs an accelerator"),
]
__all__ = ["measured_device"]
MEASURES_PRICES = True
on_sim = pytest.mark.skipif(DEVICE != "sim", reason="it needs the simulated device")
with_barrier = pytest.mark.skipif(not HAS_WRITE_BARRIER, reason="it needs torch 2.13")


def llama(layers=16):
    sizes = {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=500, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config)


def layers(count=48, width=256):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)))


def weight_bytes(model):
    return sum(each.nbytes for each in model.parameters())


@contextlib.contextmanager
def small_device(nbytes):
    """A real GPU keeps its size, and is held to the number by the budget alone."""
    collect_garbage()
    nbytes += live_bytes()
    reset_peak()
    with sim_device.capacity(nbytes) if DEVICE == "sim" else contextlib.nullcontext():
        yield nbytes
    assert peak_bytes() <= nbytes


def compare(make, job):
    """Runs `job` on a model from the host, plainly and then on a quarter of its size."""
    seed_everything()
    expected = frozen(job(make()))
    seed_everything()
    model = make()
    with small_device(weight_bytes(model) // 4) as capacity:
        memstow.fit(model, budget=capacity)
        actual = frozen(job(model))
    assert_same_bits(actual, expected)
    return memstow.explain().jobs[-1]


def tokens(length):
    return torch.randint(500, (1, length)).to(DEVICE)


def fine_tune(model):
    trained = [each for each in model.to(DEVICE).parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    for _ in range(3):
        ids = tokens(32)
        model(ids, labels=ids).loss.backward()
        nn.utils.clip_grad_norm_(trained, 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return trained


def test_a_full_fine_tune_with_clipping():
    report = compare(llama, fine_tune)
    assert {"weights", "gradients", "optimizer state"} <= report.offloaded_by_category.keys()


def test_lora():
    peft = pytest.importorskip("peft")
    report = compare(lambda: peft.get_peft_model(llama(), peft.LoraConfig(r=4)), fine_tune)
    # Frozen weights keep their homes, and so are never copied out again.
    assert report.bytes_written < report.bytes_read / 8 or not HAS_WRITE_BARRIER


def test_generation_with_a_cache_that_is_larger_than_the_device():
    def generate(model):
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        output = model.to(DEVICE).generate(tokens(320), do_sample=False, **options)
        cache = output.past_key_values.layers
        assert sum(2 * each.keys.nbytes for each in cache) > weight_bytes(model) // 4
        return [output.sequences, *output.logits]

    compare(llama, generate)


def test_a_diffusion_pipeline_of_several_models():
    diffusers = pytest.importorskip("diffusers")

    def make():
        sizes = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 16}
        denoiser = diffusers.DiTTransformer2DModel(
            sample_size=8, out_channels=4, num_embeds_ada_norm=10, **sizes
        )
        decoder = diffusers.AutoencoderKL(block_out_channels=[32], sample_size=8)
        return nn.ModuleList([denoiser, decoder]).eval()

    def draw(models):
        pipeline = diffusers.DiTPipeline(*models, diffusers.DDIMScheduler()).to(DEVICE)
        pipeline.set_progress_bar_config(disable=True)
        images = pipeline([3], guidance_scale=1, num_inference_steps=3, output_type="np").images
        return torch.from_numpy(images)

    assert compare(make, draw).offloaded_by_category["weights"]


@pytest.mark.parametrize("way", ["device_map", "map_location"])
def test_loading_straight_onto_the_device(tmp_path, monkeypatch, way):
    # The library of kernels that transformers may use refuses a device that it does not know.
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda *_: None, False)
    seed_everything()
    model = llama()
    model.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    with small_device(weight_bytes(model) // 4) as capacity:
        keep = memstow.fit(nn.Linear(1, 1), budget=capacity)  # noqa: F841
        if way == "device_map":
            loaded = type(model).from_pretrained(tmp_path, device_map=f"{DEVICE}:0").state_dict()
        else:
            loaded = torch.load(tmp_path / "weights.pt", map_location=DEVICE)
        assert {each.device.type for each in loaded.values()} == {DEVICE}
        assert_same_bits(frozen(loaded), frozen(model.state_dict()))


UNEDITED = """
import sim_device, torch
sim_device.load()
from memstow.cli._budget import apply_budget
apply_budget()
with sim_device.capacity(4 * 2**20):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(64))).to("sim")
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8, 256, device="sim")).sum().backward()
    optimizer.step()
print("trained")
"""


@on_sim
def test_the_budget_of_memstow_run_holds_from_the_first_tensor():
    """`memstow run` makes that call when torch is imported, which is too early for this device."""
    environment = {"PYTHONPATH": IMPORT_PATH, "MEMSTOW_BUDGET": "auto"}
    assert python("-c", UNEDITED, env=environment).stdout == "trained\n"


@on_sim
def test_a_warm_step_never_waits_and_reads_nothing_across_the_bus():
    model = layers()
    with small_device(weight_bytes(model) // 4) as capacity:
        memstow.fit(model, budget=capacity).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        counts = []
        for _ in range(4):
            sim_device.take_counters()
            plain_step(model, optimizer, lambda: model(randn(16, 256)).square().mean())
            counts.append(sim_device.take_counters())
    assert counts[0].synchronizations < 50
    assert (counts[-1].synchronizations, counts[-1].bytes_across_bus) == (0, 0)
    # Weights come in for both passes and the update, gradients once, and Adam's two tensors once.
    # All four go out once. What the device holds between the phases is spared.
    whole = weight_bytes(model)
    room = whole // 4
    assert counts[-1].bytes_to_device <= 1.1 * (6 * whole - 3 * room)
    assert counts[-1].bytes_to_host <= 1.1 * (4 * whole - room)


@on_sim
@with_barrier
def test_inference_copies_hardly_more_than_the_weights_that_do_not_fit():
    model = layers(96)
    with small_device(weight_bytes(model) // 4) as capacity, torch.no_grad():
        memstow.fit(model, budget=capacity).to(DEVICE)
        for _ in range(4):
            sim_device.take_counters()
            model(randn(16, 256))
    counts, least = sim_device.take_counters(), 3 * weight_bytes(model) // 4
    assert weight_bytes(model) - capacity <= counts.bytes_to_device <= 1.1 * least
    assert (counts.bytes_to_host, counts.bytes_across_bus, counts.synchronizations) == (0, 0, 0)


@on_sim
@with_barrier
@pytest.mark.parametrize("gpu", sim_device.GPUS)
def test_on_a_simulated_clock_the_copies_hide_behind_longer_arithmetic(gpu):
    # What other tests have left on the device would be offloaded in place of the weights.
    code = "from sim_device.timing import *; sim_device.load()\n"
    code += f"print(prefill_ratio({gpu!r}, layers=192, width=128, arithmetic_share=1.3))"
    assert 1 <= float(python("-c", code, env={"PYTHONPATH": IMPORT_PATH}).stdout) + 1e-6 <= 1.1


def started(budget=2 * MiB):
    seed_everything()
    model = memstow.fit(layers(16), budget=live_bytes() + budget).to(DEVICE)
    with torch.no_grad():
        for _ in range(3):
            model(randn(4, 256))
    assert memstow.explain().jobs[-1].offloaded_bytes
    return model


@torch.no_grad()
def run_twice(model):
    return [model(torch.ones(4, 256, device=DEVICE)) for _ in range(2)]


@on_sim
@pytest.mark.parametrize("layer", [0, 7, 15])
def test_a_raw_write_is_kept_wherever_the_storage_is(layer):
    model = started()
    twin = copy.deepcopy(model).cpu()
    twin[layer][0].weight.data.fill_(0)
    weight = model[layer][0].weight
    # This is how a C++ extension gets it, with no word to Python.
    address = torch._C.TensorBase.data_ptr(weight)
    torch.accelerator.synchronize()
    ctypes.memset(address, 0, weight.nbytes)
    run_twice(model)
    assert_same_bits(frozen(model.state_dict()), frozen(twin.state_dict()))


def test_writes_by_other_threads_and_on_other_streams_are_kept():
    model, stream = started(3 * MiB), torch.Stream(DEVICE)
    expected = [each.detach().cpu() + 1 for each in model.parameters()]
    first, *others = (each.data for each in model.parameters())
    thread = threading.Thread(target=lambda: [each.add_(1) for each in others])
    thread.start()
    run_twice(model)
    thread.join()
    stream.wait_stream(torch.accelerator.current_stream())
    with stream:
        first.add_(1)
    torch.accelerator.current_stream().wait_stream(stream)
    address = address_of(first)
    run_twice(model)
    assert address_of(first) == address
    assert_same_bits(frozen(list(model.parameters())), frozen(expected))


@pytest.mark.parametrize("holder", ["export", "capture", "record_stream", "pointer"])
def test_a_storage_whose_address_is_held_stays(holder):
    model = started(3 * MiB)
    held = [each[0].weight.data for each in (model[0], model[8], model[15])]
    for weight in held:
        if holder == "export":
            # PyTorch's DLPack does not know the simulated device, but the request is what counts.
            with contextlib.suppress(BufferError, RuntimeError, ValueError):
                torch.utils.dlpack.to_dlpack(weight)
        elif holder == "capture":
            library().memstow_note_capture(1)
            weight.sum()
            library().memstow_note_capture(-1)
        elif holder == "pointer":
            weight.data_ptr()
        else:
            weight.record_stream(torch.Stream(DEVICE))
    addresses = list(map(address_of, held))
    for layer in [*model, *model]:
        run_twice(layer)
        assert list(map(address_of, held)) == addresses


@on_sim
@with_barrier
@pytest.mark.parametrize("is_extension", [False, True])
def test_a_pointer_that_an_extension_takes_stays_good_and_pytorch_s_own_holds_nothing(is_extension):
    model, pointer, pointers = started(3 * MiB), ctypes.c_void_p(), []
    weights = [each[0].weight for each in model[::3]]
    for weight in weights:
        eval("weight.data_ptr()", {"__name__": "triton", "weight": weight})
        if is_extension:
            sim_device.load().sim_take_pointer(
                ctypes.c_void_p(weight._cdata), ctypes.byref(pointer)
            )
        pointers.append(pointer.value or torch._C.TensorBase.data_ptr(weight))
    have_stayed = True
    for layer in [*model, *model]:
        run_twice(layer)
        have_stayed &= list(map(address_of, weights)) == pointers
    assert have_stayed == is_extension


@on_sim
def test_a_kernel_s_own_temporaries_stay_while_it_allocates_more():
    @torch.library.custom_op("beyond::three", mutates_args=())
    def three(x: torch.Tensor) -> torch.Tensor:
        first = torch.empty(MiB, dtype=torch.uint8, device=DEVICE)
        address, others = address_of(first), [x.new_empty(MiB // 4) for _ in range(3)]
        return x.new_full([len(others)], address_of(first) == address)

    model = started()  # noqa: F841
    assert three(randn(1)).all()


def test_a_second_stream_waits_for_the_fetch_that_holding_began():
    model, stream = started(3 * MiB), torch.Stream(DEVICE)
    for weight in (each[0].weight.data for each in model[10:13]):
        stream.wait_stream(torch.accelerator.current_stream())
        weight.record_stream(stream)
        with stream:
            doubled = weight * 2
        torch.accelerator.current_stream().wait_stream(stream)
        assert torch.equal(doubled, weight + weight)


def test_the_host_is_never_pinned_to_death(monkeypatch):
    monkeypatch.setattr(device_paging, "memory_info", lambda _: (1028 * MiB, 8192 * MiB))
    # Earlier tests may have left some pinned memory, which is used first.
    model = layers(24, width=1024)
    with small_device(24 * MiB) if DEVICE == "sim" else contextlib.nullcontext():
        memstow.fit(model, budget=live_bytes() + 24 * MiB)
        with pytest.raises(RuntimeError, match="main memory is full too"):
            model.to(DEVICE)(randn(4, 1024)).sum().backward()


@pytest.mark.skipif(IS_GPU and torch.accelerator.device_count() < 2, reason="it needs two devices")
def test_a_model_on_two_devices_gets_the_budget_on_each():
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers(24), layers(24)

        def forward(self, x):
            return self.second(self.first(x).to(f"{DEVICE}:1"))

    def train(budget):
        seed_everything()
        model = memstow.fit(Halves(), budget=budget) if budget else Halves()
        model.first.to(f"{DEVICE}:0"), model.second.to(f"{DEVICE}:1")
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            plain_step(model, optimizer, lambda: model(randn(16, 256)).square().mean())
        return frozen(model.state_dict()), torch.accelerator.max_memory_allocated(1)

    expected, _ = train(None)
    collect_garbage()
    torch.accelerator.reset_peak_memory_stats(1)
    budget = max(map(torch.accelerator.memory_allocated, (0, 1))) + 4 * MiB
    actual, peak = train(budget)
    assert_same_bits(actual, expected)
    assert peak <= budget
    assert {job.device for job in memstow.explain().jobs[-2:]} == {f"{DEVICE}:0", f"{DEVICE}:1"}


@on_sim
def test_auto_heeds_the_fraction_that_the_user_has_allowed(monkeypatch):
    device = interface_for(torch.device(DEVICE))
    whole = device.room_for_tensors()
    monkeypatch.setattr(torch.sim, "memory_fraction", 0.25)
    assert device.room_for_tensors() < whole / 4


def test_a_step_that_is_being_captured_runs_whole(monkeypatch):
    model = started(3 * MiB)
    optimizer, calls = torch.optim.SGD(model.parameters(), momentum=0.9), []
    optimizer.register_step_post_hook(lambda each, *_: calls.append(each is optimizer))
    model(randn(4, 256)).sum().backward()
    steps = memstow.explain().jobs[-1].steps
    monkeypatch.setattr(interface_for(torch.device(DEVICE)), "is_capturing", lambda: True)
    optimizer.step()
    assert (calls, memstow.explain().jobs[-1].steps) == ([True], steps)


@pytest.mark.parametrize("mark", ["ds_id", "_hp_mapping"])
def test_deepspeed_s_zero_is_refused_by_name_before_the_first_step(mark):
    model = memstow.fit(layers(2)).to(DEVICE)
    setattr(model[1][0].weight, mark, None)
    with pytest.raises(memstow.ArgumentError, match="DeepSpeed"):
        model(randn(4, 256))


@pytest.mark.parametrize("job", ["training", "prefill", "diffusion"])
def test_the_benchmark_runs(job):
    rows = list(gpu_offload.rows_of(job, gpu_offload.Sizes(128, 12, 8), DEVICE))
    assert "DIFFER" not in {row[-1] for row in rows}
    assert rows[-1][1] == "memstow, a third of the weights"
