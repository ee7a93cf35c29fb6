"""What must hold on a real GPU. With TEST_DEVICE=cpu, the part that holds on any device.

These need nothing but PyTorch, CuPy and pytest.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import memstow
from benchmarks.gpu import CONTENDERS, SHAPES, measure_apart
from memstow.torch._hooks.build import compiler_flags, find_torch
from processes import ROOT, MiB, succeed

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
IS_GPU = DEVICE == "cuda"
KINDS = ("heap", "pooled", "rounded", "naive")
needs_gpu = pytest.mark.skipif(not IS_GPU, reason="it needs a GPU")


@pytest.fixture(autouse=True)
def installed():
    memstow.install(DEVICE)
    yield
    memstow.release(DEVICE)


@pytest.fixture(params=KINDS)
def kind(request):
    memstow.install(DEVICE, allocator=request.param)
    yield request.param
    memstow.install(DEVICE, allocator=request.param)


@needs_gpu
def test_training_gives_the_same_bits_under_every_allocator():
    """On the CPU, the benchmark's own run checks this."""
    runs = [measure_apart(name, DEVICE, SHAPES + 4) for name in CONTENDERS if "expand" not in name]
    assert len({tuple(result["digest"] for result in run.values()) for run in runs}) == 1


def test_a_static_step_plans_backward_and_then_calls_no_device():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).to(DEVICE)
    batch = torch.randn(2048, 512, device=DEVICE)

    @memstow.static
    def step():
        model(batch).square().mean().backward()
        model.zero_grad()

    for _ in range(6):
        calls = memstow.stats(DEVICE).device_calls
        step()
    assert (step.stats().hit_rate, memstow.stats(DEVICE).device_calls) == (1, calls)
    # The weights' gradients, which only backward makes.
    assert sum(buffer.size == MiB for buffer in step.trace().buffers) >= 4


def test_running_out_of_memory_loses_nothing(kind):
    memstow.release(DEVICE)
    limit = memstow.allocator(kind, DEVICE).stats().reserved_bytes + 128 * MiB
    memstow.install(DEVICE, allocator=kind, limit=limit)
    kept = torch.ones(20 * MiB, device=DEVICE)
    for nbytes in (64 * MiB, 2**44):
        with pytest.raises(torch.OutOfMemoryError, match=f"{nbytes} bytes"):
            torch.empty(nbytes, dtype=torch.uint8, device=DEVICE)
    assert kept.min() == kept.max() == 1
    del kept
    assert torch.ones(28 * MiB, device=DEVICE).min() == 1


def test_a_large_model_runs_on_ten_shrinking_sizes():
    """Its output starts at a fifth of what may be reserved."""
    limit = min(memstow.memory_info(DEVICE)[0], 16 * 2**30) if IS_GPU else 200 * MiB
    memstow.install(DEVICE, limit=limit)
    layer = memstow.tune_convs(nn.Conv2d(3, 256, 3).to(DEVICE), registry=memstow.Registry())
    largest = int((limit / 5 / 256 / 4) ** 0.5)
    for side in range(largest, largest - 100, -10):
        with torch.no_grad():
            corner = layer(torch.ones(1, 3, side, side, device=DEVICE))[0, :, -1, -1].clone()
            expected = layer.weight.sum((1, 2, 3)) + layer.bias
        torch.testing.assert_close(corner, expected, rtol=0, atol=1e-2)


def test_blocks_are_shared_with_pytorch(kind):
    with memstow.no_leaks(DEVICE), memstow.workspace(MiB, DEVICE) as scratch:
        for source in (scratch, memstow.allocator(kind, DEVICE).alloc(MiB)):
            tensor = torch.from_dlpack(source.view(256, (4, 4), "float32")).fill_(2)
            assert (tensor.data_ptr(), tensor.device.type) == (source.ptr + 256, DEVICE)
            assert tensor.sum().item() == 32
        del source, tensor


def stall(stream):
    """Keeps it busy for some tens of milliseconds, so that the program runs ahead of it."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)


@needs_gpu
@pytest.mark.parametrize("is_recorded", [False, True])
def test_no_stream_overwrites_what_another_has_yet_to_read(kind, is_recorded):
    main, side, sums = torch.cuda.current_stream(), torch.cuda.Stream(), []
    for value in range(1, 6):
        with torch.cuda.stream(main if is_recorded else side):
            data = torch.full((value * MiB,), value, device=DEVICE)
        side.wait_stream(main)
        stall(side)
        with torch.cuda.stream(side):
            sums.append(data.sum())
        if is_recorded:
            data.record_stream(side)
        del data
        torch.zeros(value * MiB, dtype=torch.int64, device=DEVICE)
    torch.cuda.synchronize()
    assert [total.item() for total in sums] == [value * value * MiB for value in range(1, 6)]


@needs_gpu
def test_what_training_code_asks_of_pytorch_s_allocator():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.ones(16 * MiB, device=DEVICE)
    assert torch.cuda.max_memory_allocated() == before + 64 * MiB
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
    assert memstow.memory_info(DEVICE)[1] == torch.cuda.mem_get_info()[1]
    with pytest.warns(memstow.HookWarning, match="tune_convs"):
        torch.backends.cudnn.benchmark = True
    with pytest.raises(RuntimeError, match="CUDA graphs"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert nn.Conv2d(1, 1, 1).cuda()(torch.randn(1, 1, 4, 4, device=DEVICE)).isfinite().all()


@needs_gpu
def test_a_copy_between_gpus(kind):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    assert torch.ones(4 * MiB, device="cuda:0").to("cuda:1").to("cuda:0").min() == 1


@needs_gpu
def test_cupy_shares_the_heap():
    import cupy

    memstow.cupy.install()
    before = memstow.stats(DEVICE).live_bytes
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.ones(MiB, "float32")
        assert (memstow.stats(DEVICE).live_bytes, float(array.sum())) == (before + 4 * MiB, MiB)
    del array
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="memstow"):
        cupy.empty(2**44, "uint8")
    tensor = memstow.allocator("heap", DEVICE).empty(8, "int32")
    cupy.asarray(tensor)[:] = 3
    assert int(cupy.from_dlpack(tensor).sum()) == 24


def test_run_reports_the_device_s_memory():
    program = f"import torch; torch.empty(25 * 2**20, device={DEVICE!r})"
    result = succeed(sys.executable, "-m", "memstow", "run", "--device", DEVICE, "-c", program)
    assert "peak 100.0 MiB live" in result.stderr


@pytest.mark.skipif(torch.version.cuda is None, reason="it needs a CUDA build's headers")
def test_the_hook_fits_pytorch_s_own_declarations():
    packages = Path(torch.__file__).parents[1]
    headers = [*packages.glob("nvidia/*/include"), Path("/usr/local/cuda/include")]
    headers.append(packages / "triton/backends/nvidia/include")
    command = ["c++", "-fsyntax-only", "-DWITH_CUDA_HEADERS", f"-I{ROOT}/csrc"]
    command += [f"-isystem{folder}" for folder in headers]
    subprocess.run(
        [*command, ROOT / "tests/support/fake_cuda/caller.cpp", *compiler_flags(find_torch())],
        check=True,
    )
