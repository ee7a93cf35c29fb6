"""The simulated device computes what the CPU does, and catches what would go wrong on a GPU."""

import threading

import pytest
import torch
import transformers

import sim_device
from bits import assert_same_bits
from processes import MiB
from training import collect_garbage, frozen

pytestmark = [pytest.mark.hooked, pytest.mark.devices("sim")]

SIZES = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def idle_device():
    yield
    torch.accelerator.synchronize()


@pytest.fixture
def side():
    return torch.Stream("sim")


def pinned(value):
    return torch.full((1000,), float(value)).pin_memory()


def language_model(kind, config):
    tokens = torch.randint(300, (2, 40))
    return kind(config), {"input_ids": tokens, "labels": tokens}


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}
    return transformers.ResNetForImageClassification(config), batch


MODELS = {
    "Llama": lambda: language_model(
        transformers.LlamaForCausalLM,
        transformers.LlamaConfig(**SIZES, intermediate_size=64, num_key_value_heads=2),
    ),
    "BERT": lambda: language_model(
        transformers.BertForMaskedLM,
        transformers.BertConfig(
            **SIZES, intermediate_size=64, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        ),
    ),
    "ResNet": resnet,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_to_the_cpu_s_own_bits(name):
    def train(device):
        torch.manual_seed(0)
        model, batch = MODELS[name]()
        optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
        for _ in range(3):
            model(**{key: each.to(device) for key, each in batch.items()}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return frozen(model.state_dict())

    sim_device.take_counters()
    assert_same_bits(train("sim"), train("cpu"))
    assert sim_device.take_counters().kernels > 300


@pytest.mark.parametrize("waits", [True, False])
def test_a_kernel_must_wait_for_a_copy(side, waits):
    source, arrived = pinned(3), torch.empty(1000, device="sim")
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        arrived.copy_(source, non_blocking=True)
    if waits:
        torch.accelerator.current_stream().wait_stream(side)
        assert arrived.sum().item() == 3000
    else:
        with pytest.raises(RuntimeError, match="sum on stream 0 did not wait for a copy"):
            arrived.sum()


def test_a_copy_must_wait_for_a_kernel(side):
    made = torch.ones(1000, device="sim")
    with side, pytest.raises(RuntimeError, match=r"a copy on stream \d+ did not wait for"):
        pinned(0).copy_(made, non_blocking=True)


@pytest.mark.parametrize("guard", ["wait", "record_stream", None])
def test_a_buffer_must_not_be_reused_while_another_stream_reads_it(side, guard):
    buffer, home = torch.ones(1000, device="sim"), pinned(0)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        home.copy_(buffer, non_blocking=True)
    if guard == "wait":
        torch.accelerator.current_stream().wait_stream(side)
    elif guard == "record_stream":
        buffer.record_stream(side)
    del buffer
    if guard:
        torch.zeros(1000, device="sim")
        side.synchronize()
        assert home.sum() == 1000
    else:
        with pytest.raises(RuntimeError, match=r"reuse of a freed block .* wait for a copy"):
            torch.zeros(1000, device="sim")


def test_the_host_sees_stale_bytes_until_it_waits():
    home = pinned(0)
    home.copy_(torch.ones(1000, device="sim"), non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    assert home.sum() == 0
    event.synchronize()
    assert home.sum() == 1000


def test_a_copy_reads_pinned_memory_late():
    source = pinned(1)
    arrived = source.to("sim", non_blocking=True)
    source.fill_(2)
    assert arrived.sum().item() == 2000


@pytest.mark.parametrize("other", ["cpu", "sim:1"])
def test_tensors_on_two_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match=f"found at least two devices, sim:0 and {other}"):
        torch.ones(3, device="sim") + torch.ones(3, device=other)
    assert (torch.ones(3, device=other).to("sim") + torch.tensor(2.0)).tolist() == [3, 3, 3]


def test_a_freed_block_is_filled_with_garbage_and_serves_its_own_stream_alone(side):
    address = torch.ones(7777, device="sim").data_ptr()
    with side:
        assert torch.empty(7777, device="sim").data_ptr() != address
    reused = torch.empty(7777, device="sim")
    assert reused.data_ptr() == address
    assert reused.isnan().all()


def test_the_capacity_and_the_statistics():
    collect_garbage()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    base = torch.accelerator.memory_allocated()
    with sim_device.capacity(base + 10 * MiB):
        kept = torch.ones(MiB, device="sim")
        torch.ones(MiB, device="sim")
        assert torch.accelerator.memory_allocated() == base + 4 * MiB
        assert torch.accelerator.max_memory_allocated() == base + 8 * MiB
        assert torch.accelerator.get_memory_info() == (2 * MiB, base + 10 * MiB)
        with pytest.raises(torch.OutOfMemoryError, match=f"Tried to allocate {8 * MiB} bytes"):
            torch.ones(2 * MiB, device="sim")
        # This fits only once the cached block has been given up.
        torch.ones(6 * MiB, dtype=torch.uint8, device="sim")
    assert kept.min() == 1


def test_the_generator_is_the_device_s_own_and_draws_as_the_cpu_s_does():
    torch.manual_seed(5)
    on_device = torch.randn(100, device="sim")
    assert torch.equal(on_device.cpu(), torch.randn(100))
    assert torch.equal(
        torch.randn(100, device="sim", generator=torch.Generator("sim").manual_seed(5)), on_device
    )
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(1, device="sim", generator=torch.Generator())


def test_backward_runs_on_a_thread_of_its_own():
    threads, leaf = [], torch.ones(3, device="sim", requires_grad=True)
    doubled = 2 * leaf
    doubled.register_hook(lambda _: threads.append(threading.get_ident()))
    doubled.sum().backward()
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


def test_the_counters():
    sim_device.take_counters()
    arrived = pinned(1).to("sim", non_blocking=True).mul_(2)
    counters = sim_device.take_counters()
    assert (counters.bytes_to_device, counters.synchronizations, counters.kernels) == (4000, 0, 1)
    arrived[:10].cpu()
    arrived[0].item()
    arrived.nonzero()
    counters = sim_device.take_counters()
    assert (counters.bytes_to_host, counters.synchronizations) == (40, 3)


def test_a_kernel_can_read_pinned_memory_across_the_bus():
    home = pinned(2)
    storage = torch._C._construct_storage_from_data_pointer(
        home.data_ptr(), torch.device("sim:0"), home.nbytes
    )
    sim_device.take_counters()
    assert torch.empty(0, device="sim").set_(storage).sum().item() == 2000
    assert sim_device.take_counters().bytes_across_bus == 4000
