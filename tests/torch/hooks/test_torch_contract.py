"""What PyTorch expects of its CPU allocator."""

import os
import pickle
import sys

import pytest

import memstow
from processes import (
    TRANSFORMERS,
    GiB,
    MiB,
    call_in_new_process,
    isolated,
    isolated_with_torch,
    succeed,
)


@isolated_with_torch
def test_counters_follow_tensors():
    import torch

    memstow.install()
    sizes = (1, 1000, 70_000, 5 * MiB + 3)
    tensors = [torch.empty(size, dtype=torch.uint8) for size in sizes]
    assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors)
    assert torch.empty(0).data_ptr() == 0
    stats = memstow.stats(torch.device("cpu"))
    assert (stats.live_bytes, stats.allocations) == (sum(sizes), 4)
    assert stats.live_bytes <= stats.reserved_bytes == stats.peak_reserved_bytes
    assert stats.device_calls > 0
    assert "process RSS" in str(stats)

    del tensors[1:]
    assert (memstow.stats().live_bytes, memstow.stats().peak_live_bytes) == (1, sum(sizes))
    memstow.release()
    memstow.reset_peak()
    assert memstow.stats().peak_live_bytes == 1
    assert memstow.stats().peak_reserved_bytes < MiB


@isolated_with_torch
def test_tensors_made_before_install():
    import torch

    early = torch.arange(100_000.0)
    convolution, image = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 64, 64)
    expected = convolution(image)
    # oneDNN frees this through whichever allocator is current by then.
    opaque = [image.to_mkldnn() for _ in range(3)]
    memstow.install()
    assert torch.equal(opaque[0].to_dense(), image)
    del opaque
    early.resize_(1_000_000)
    assert torch.equal(early[:100_000], torch.arange(100_000.0))
    assert torch.equal(convolution(image), expected)
    del early, expected
    assert memstow.stats().live_bytes == 0


@isolated_with_torch
def test_resize_share_and_copy_on_write():
    import torch

    memstow.install()
    tensor = torch.arange(10, dtype=torch.int32)
    for length in (100_000, 3_000_000):
        tensor.resize_(length)
        assert tensor[:10].tolist() == list(range(10))
        assert memstow.stats().live_bytes == 4 * length

    lazy = torch._lazy_clone(tensor)
    assert memstow.stats().live_bytes == tensor.nbytes
    lazy[0] = 7
    assert (tensor[:2].tolist(), lazy[:2].tolist()) == ([0, 1], [7, 1])
    assert torch.equal(pickle.loads(pickle.dumps(lazy)), lazy)
    del lazy

    tensor.share_memory_()
    assert tensor[:10].tolist() == list(range(10))
    assert memstow.stats().live_bytes == 0


@pytest.mark.skipif(memstow.memory_info()[0] < 6 * GiB, reason="needs 6 GiB of free memory")
@isolated_with_torch
def test_a_tensor_past_4_gib():
    import torch

    memstow.install()
    big, after = torch.empty(4 * GiB + 64, dtype=torch.uint8), torch.zeros(MiB)
    assert memstow.stats().live_bytes == 4 * GiB + 64 + 4 * MiB
    big[:: 64 * MiB] = 3
    big[-64:] = 5
    assert big[:: 64 * MiB].tolist() == [3] * 64 + [5]
    assert not after.any()
    del big
    assert memstow.stats().live_bytes == 4 * MiB


@isolated_with_torch
def test_the_profiler_sees_allocations():
    import torch

    memstow.install()
    with torch.profiler.profile(profile_memory=True) as profile:
        tensors = [torch.empty(size, dtype=torch.uint8) for size in (1000, 3 * MiB)]
        del tensors
    usage = [event.cpu_memory_usage for event in profile.events()]
    assert sorted(filter(None, usage)) == [-3 * MiB, -1000, 1000, 3 * MiB]


@isolated
def test_kernel_caches_are_capped_unless_the_user_chose():
    os.environ.pop("ONEDNN_PRIMITIVE_CACHE_CAPACITY", None)
    os.environ["LRU_CACHE_CAPACITY"] = "777"
    memstow.install()
    assert 0 < int(os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"]) < 1024
    memstow.install(kernel_cache=5)
    assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "5"
    memstow.install(kernel_cache=None)
    assert "ONEDNN_PRIMITIVE_CACHE_CAPACITY" not in os.environ
    assert os.environ["LRU_CACHE_CAPACITY"] == "777"


def train_a_model_with_many_kernels(kernel_cache):
    import torch
    import transformers

    memstow.install(kernel_cache=kernel_cache)
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config())
    for _ in range(2):
        print("\nnext step", flush=True)
        model(torch.ones(2, 3, 64, 64)).pooler_output.sum().backward()


def test_the_cap_makes_a_fixed_shape_model_look_up_no_more_kernels():
    def lookups_when_warm(kernel_cache):
        verbose = {"ONEDNN_VERBOSE": "profile_create"}
        log = call_in_new_process(
            train_a_model_with_many_kernels, kernel_cache, env=verbose, preload=TRANSFORMERS
        )
        warm = log.rpartition("next step")[2]
        return warm.count("cache_miss"), warm.count("cache_hit")

    assert lookups_when_warm("auto") == lookups_when_warm(None)
    assert lookups_when_warm(8)[0] > 100


def test_tensors_stay_valid_through_interpreter_exit():
    program = """
import atexit, sys, memstow
atexit.register(lambda: print(int(view.sum()), int((view * 2).sum())))
memstow.install(idle_seconds=0)
import torch
output = torch.ones(3_000_000)
view = output[5:15]
class Late:
    def __init__(self): self.tensor, self.write = torch.ones(7), sys.stdout.write
    def __del__(self): self.write(f"{self.tensor.tolist()[0]}")
late = Late()
memstow.release()
del output
for name in [name for name in sys.modules if name.startswith("memstow")]:
    del sys.modules[name]
del memstow
"""
    assert succeed(sys.executable, "-c", program).stdout == "10 20\n1.0"
