"""The CUDA device, on a fake driver. None of this touches a GPU."""

import contextlib
import ctypes
import os
import random
import re
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import test_allocators as shared
import torch

import memstow
from devices import KINDS, every_kind, usage
from fake_cuda import driver as fake_driver
from fake_cuda import plug_in as torch_side
from processes import ROOT, GiB, MiB, run, succeed

# The fake driver cannot be unloaded.
pytestmark = pytest.mark.hooked(alone=True)

driver, STREAMS = None, []
OUT_OF_MEMORY, UNKNOWN_ERROR = 2, 999
REFUSALS = (MemoryError, RuntimeError)


@pytest.fixture(autouse=True)
def strict():
    global driver
    if driver is None:
        driver = fake_driver.load()
        STREAMS.extend([None, driver.stream(0), driver.stream(0), 2])
    yield
    driver.fail(0, 0)
    driver.set_capacity(0, 80 * GiB)
    for gpu in range(3):
        memstow.release(f"cuda:{gpu}")
        assert (driver.used(gpu), memstow.stats(f"cuda:{gpu}").reserved_bytes) == (0, 0)
    assert driver.context() == -1
    driver.require_no_violation()


@pytest.fixture(params=KINDS)
def pool(request):
    yield memstow.allocator(request.param, "cuda")
    memstow.allocator(request.param, "cuda", limit=None, idle_seconds=None)


@pytest.fixture
def streams(request):
    return STREAMS[: request.param]


@pytest.fixture
def plug_in():
    memstow._core.route_torch_cuda(memstow._core.Kind.heap)
    return torch_side.load()


# All of the shared suite that takes an allocator.
globals().update(
    (name, test)
    for name, test in vars(shared).items()
    if name.startswith("test_") and test.__code__.co_varnames[:1] == ("pool",)
)


def test_one_stream_needs_no_event_and_the_context_is_left_alone():
    driver.set_context(0)
    events, pool = driver.calls(b"cuEventRecord"), memstow.allocator("heap", "cuda:1")
    for mark in range(20):
        with pool.alloc(100 * (mark + 1) ** 4) as block:
            assert block.ptr % 512 == 0
            driver.write(None, block.ptr, block.nbytes, mark, gpu=1)
    assert memstow.memory_info("cuda:1") == (80 * GiB - driver.used(1), 80 * GiB)
    assert (driver.calls(b"cuEventRecord"), driver.used(0), driver.context()) == (events, 0, 0)
    driver.set_context(1)
    assert memstow.allocator("heap", "cuda") is pool
    driver.set_context(-1)
    with pool.alloc(MiB, stream=(stream := driver.stream(1))) as block:
        driver.write(stream, block.ptr, MiB, 0, gpu=1)


def test_opening_a_gpu_may_fail_at_any_call_and_opens_its_peer_s_pages_to_it():
    program = """
import contextlib, itertools, memstow
from fake_cuda.driver import load
driver, blocks = load(), []
for gpu in (0, 1):
    for call in itertools.count(1):
        driver.fail(call, 999)
        with contextlib.suppress(memstow.Error):
            blocks.append(memstow.allocator("heap", f"cuda:{gpu}").alloc(2**22))
            break
    driver.fail(0, 0)
for gpu, block in enumerate(blocks):
    driver.write(None, block.ptr, 2**22, 1, gpu=1 - gpu)
driver.require_no_violation()
print(driver.used(0), driver.used(1), driver.context())
"""
    result = succeed(
        sys.executable, "-c", program, env={"PYTHONPATH": str(ROOT / "tests" / "support")}
    )
    assert result.stdout == f"{4 * MiB} {4 * MiB} -1\n"


def test_the_fake_driver_catches_early_reuse_and_unmapping(pool):
    with pool.alloc(4 * MiB) as block:
        address = block.ptr
        driver.write(STREAMS[1], address, 4 * MiB, 1)
        driver.write(None, address, 8, 2)
        assert b"reused while" in driver.take_violations()
        driver.read(None, address, 4 * MiB, 1)
        assert b"lost what was written" in driver.take_violations()
    pool.release()
    driver.read(None, address, 8, 2)
    assert b"no access" in driver.take_violations()
    driver.finish(0, None)


class Program:
    """Makes, writes, shares, reads and frees blocks, as asynchronous code does."""

    def __init__(self, plug_in, streams, seed):
        self.plug_in, self.streams, self.chance = plug_in, streams, random.Random(seed)
        self.live, self.marks = {}, count()

    def make(self, key, nbytes, stream):
        address, mark = self.plug_in.alloc(nbytes, 0, stream), next(self.marks)
        assert address % 512 == 0
        driver.write(stream, address, nbytes, mark)
        self.live[key] = address, nbytes, mark, stream

    def share(self, key, other):
        address, nbytes, mark, stream = self.live[key]
        driver.order(0, other, stream)
        driver.read(other, address, nbytes, mark)
        self.plug_in.record_stream(address, other)

    def end(self, key):
        address, nbytes, mark, stream = self.live.pop(key)
        driver.read(stream, address, nbytes, mark)
        self.plug_in.free(address, nbytes, 0, stream)

    def wander(self, steps, bits=24, forgiven=()):
        chance = self.chance
        for _ in range(steps):
            luck, stream = chance.random(), chance.choice(self.streams)
            if luck < 0.45 or not self.live:
                with contextlib.suppress(*forgiven):
                    self.make(object(), int(2 ** chance.uniform(4, bits)), stream)
            elif luck < 0.85:
                self.end(chance.choice(list(self.live)))
            elif luck < 0.95:
                self.share(chance.choice(list(self.live)), stream)
            elif luck < 0.99:
                driver.finish(0, stream)
            else:
                self.plug_in.empty_cache()
        for key in list(self.live):
            self.end(key)


@every_kind
@pytest.mark.parametrize("streams", [1, 4], ids=["one", "several"], indirect=True)
def test_no_stream_meets_another_s_pending_work(plug_in, kind, streams):
    memstow._core.route_torch_cuda(memstow._core.Kind[kind])
    Program(plug_in, streams, 0).wander(3000)
    driver.set_capacity(0, 48 * MiB)
    with ThreadPoolExecutor(3) as threads:
        programs = [Program(plug_in, streams[:3], seed) for seed in range(3)]
        list(
            threads.map(lambda each: each.wander(700, forgiven=[torch.OutOfMemoryError]), programs)
        )
    assert driver.events() < 3000


class LendingProgram(Program):
    """Uses blocks on other streams without `record_stream`, as far as PyTorch's rule allows.

    The rule is that a block's own stream must wait for such uses before its next allocation.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.debts = {stream: set() for stream in self.streams}

    def make(self, key, nbytes, stream):
        while self.debts[stream]:
            driver.order(0, stream, self.debts[stream].pop())
        super().make(key, nbytes, stream)

    def end(self, key):
        address, nbytes, mark, stream = self.live[key]
        if (other := self.chance.choice(self.streams)) != stream:
            driver.order(0, other, stream)
            driver.read(other, address, nbytes, mark)
            self.debts[stream].add(other)
        super().end(key)


class StockAllocator:
    """PyTorch's rule at its plainest: a block waits in a list of its own stream, for good."""

    def __init__(self, plug_in):
        self.plug_in, self.cached, self.shared, self.all = plug_in, {}, set(), []
        self.autograd_thread = plug_in.autograd_thread

    def alloc(self, nbytes, _, stream):
        size = 1 << nbytes.bit_length()
        if not self.cached.get((size, stream)):
            self.all.append(self.plug_in.alloc(size, 0, stream))
            return self.all[-1]
        return self.cached[size, stream].pop()

    def free(self, address, nbytes, _, stream):
        if address not in self.shared:
            self.cached.setdefault((1 << nbytes.bit_length(), stream), []).append(address)

    def record_stream(self, address, _):
        self.shared.add(address)

    def empty_cache(self):
        pass


def lend_at_random(allocator, seed, wrap=lambda step: step):
    program, step = LendingProgram(allocator, STREAMS[:3], seed), wrap(random_step)
    for number in range(6):
        program.wander(100)
        for _ in range(3):
            step(program, seed + number % 2)
    for stream in STREAMS[:3]:
        driver.finish(0, stream)


@pytest.mark.parametrize("seed", range(4))
def test_what_is_safe_under_pytorch_s_rule_is_safe_here(plug_in, seed):
    lend_at_random(stock := StockAllocator(plug_in), seed)
    driver.require_no_violation()
    for address in stock.all:
        plug_in.free(address, 0, 0, None)
    memstow.release("cuda")
    for kind in KINDS:
        memstow._core.route_torch_cuda(memstow._core.Kind[kind])
        for capacity in (80 * GiB, 200 * MiB):
            driver.set_capacity(0, capacity)
            for wrap in (lambda step: step, memstow.static):
                lend_at_random(plug_in, seed, wrap)
                driver.require_no_violation()
            memstow.release("cuda")


@pytest.mark.parametrize("shortage", [None, "limit", "capacity"])
def test_the_heap_waits_for_the_gpu_only_when_it_is_short_of_room(shortage):
    driver.set_capacity(0, 26 * MiB if shortage == "capacity" else 80 * GiB)
    heap = memstow.allocator("heap", "cuda", limit=26 * MiB if shortage == "limit" else None)
    first, inbox = heap.alloc(8 * MiB), heap.alloc(8 * MiB)
    inbox.record_stream(receiver := driver.stream(0))
    driver.write(receiver, inbox.ptr, 8 * MiB, 1)
    first.free()
    with heap.alloc(16 * MiB), heap.alloc(8, stream=driver.stream(0)):
        assert driver.pending(0, receiver) == (shortage is None)
        assert heap.stats().reserved_bytes == (26 if shortage else 34) * MiB
    inbox.free()
    memstow.allocator("heap", "cuda", limit=None)


@pytest.mark.parametrize("quirk", ["NONE", "REFUSES_RDMA", "INTEGRATED"])
def test_rdma_is_asked_for_and_neither_it_nor_the_page_cache_can_refuse_a_block(quirk):
    program = """
import memstow
from fake_cuda.driver import load
driver = load()
block = memstow.allocator("heap", "cuda", limit="auto").alloc(2**24)
print(driver.used(0) >> 21, driver.calls(b"cuMemCreate for RDMA"))
"""
    environment = {"PYTHONPATH": str(ROOT / "tests" / "support"), f"FAKE_DRIVER_{quirk}": "1"}
    result = succeed(sys.executable, "-c", program, env=environment)
    assert result.stdout == ("8 1\n" if quirk == "REFUSES_RDMA" else "8 8\n")


def test_a_shared_block_is_held_back_and_no_stream_waits_for_it(plug_in):
    program, side = Program(plug_in, STREAMS, 0), STREAMS[1]
    program.make("shared", 8 * MiB, None)
    program.share("shared", side)
    program.end("shared")
    program.make("next", 8 * MiB, None)
    driver.finish(0, None)
    assert (driver.pending(0, side), memstow.stats("cuda").live_bytes) == (1, 16 * MiB)
    driver.finish(0, side)
    assert memstow.stats("cuda").live_bytes == 8 * MiB
    program.end("next")


def test_record_stream_takes_an_inner_address_and_another_gpu_s_stream(plug_in):
    memstow.stats("cuda:1")
    address, other = plug_in.alloc(4 * MiB), driver.stream(1)
    driver.write(other, address + 512, 8, 1, gpu=1)
    plug_in.record_stream(address + 512, other)
    plug_in.free(address, 4 * MiB, 0, None)
    assert memstow.release("cuda:0") == 0
    driver.finish(1, other)


def test_what_is_released_during_a_capture_goes_back_after_it(pool):
    block = pool.alloc(8 * MiB)
    with driver.capturing(STREAMS[1]):
        block.free()
        pool.release()
    assert driver.used(0) >= 8 * MiB
    pool.release()
    assert driver.used(0) == 0


def random_step(program, seed, scale=1):
    """The second half runs on autograd's thread, as a backward pass does."""
    chance = random.Random(seed)

    def half(first):
        for key in range(first, first + 15):
            program.make(
                key, int(2 ** chance.uniform(16, 23)) * scale, chance.choice(program.streams)
            )
            while len(program.live) > 1 and chance.random() < 0.45:
                program.end(chance.choice(list(program.live)))

    half(0)
    program.plug_in.autograd_thread.submit(half, 15).result()
    for key in list(program.live):
        program.end(key)


@pytest.mark.parametrize("streams", [1, 3], ids=["one", "several"], indirect=True)
def test_a_warm_step_plans_the_backward_thread_and_never_waits(plug_in, streams):
    program = Program(plug_in, streams, 0)
    for seed in range(8):
        step = memstow.static(random_step)
        for _ in range(5):
            before = driver.costly_calls()
            step(program, seed)
        assert (len(step.trace().buffers), step.stats().hit_rate, step.stats().calls) == (30, 1, 5)
        assert driver.costly_calls() == before


def test_any_stream_may_have_a_plan_of_much_of_the_gpu(plug_in):
    program = Program(plug_in, STREAMS[:2], 0)

    @memstow.static
    def step():
        for key, stream in enumerate(STREAMS[:2]):
            program.make(key, 12 * GiB, stream)
        for key in range(2):
            program.end(key)

    for _ in range(4):
        step()
    assert step.stats().hit_rate == 1


@pytest.mark.parametrize("streams", [1, 4], ids=["one", "several"], indirect=True)
def test_a_step_that_branches_grows_and_keeps_blocks_loses_no_byte(plug_in, streams):
    program, bystander, chance = (
        Program(plug_in, streams, 0),
        Program(plug_in, streams, 1),
        random.Random(2),
    )

    @memstow.static
    def step():
        if chance.random() < 0.2:
            bystander.make(object(), 3 * MiB, chance.choice(streams))
        random_step(program, chance.randrange(3), chance.choice([1, 1, 2]))

    for _ in range(60):
        step()
        bystander.wander(chance.choice([0, 0, 10]))
    assert step.stats().plans > 1


@every_kind
@pytest.mark.parametrize("error", [OUT_OF_MEMORY, UNKNOWN_ERROR])
def test_a_failure_at_any_driver_call_leaks_nothing(plug_in, kind, error):
    memstow._core.route_torch_cuda(memstow._core.Kind[kind])
    step = memstow.static(lambda: Program(plug_in, STREAMS[:3], 5).wander(100, 23, REFUSALS))
    for call in count(1):
        driver.fail(call, error)
        step()
        memstow.release("cuda:0")
        was_reached = driver.fail(0, 0) == 0
        Program(plug_in, STREAMS[:2], 1).wander(2)
        memstow.release("cuda:0")
        assert (driver.used(0), usage(memstow.allocator(kind, "cuda")), driver.context()) == (
            0,
            (0, 0),
            -1,
        )
        driver.require_no_violation()
        if not was_reached:
            break
    assert call > 300


def test_a_full_gpu_raises_pytorch_s_error_and_recovers(plug_in):
    from accelerate.utils.memory import should_reduce_batch_size
    from lightning.pytorch.utilities.memory import is_oom_error

    driver.set_capacity(0, 64 * MiB)
    program = Program(plug_in, STREAMS, 0)
    program.make("first", 40 * MiB, None)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"requested 40.0.*live 40.0.*24 MiB free"
    ) as caught:
        program.make("second", 40 * MiB, None)
    assert should_reduce_batch_size(caught.value)
    assert is_oom_error(caught.value)
    program.share("first", STREAMS[1])
    program.end("first")
    program.make("second", 64 * MiB, STREAMS[2])
    program.end("second")
    assert plug_in.alloc(0) is None
    plug_in.free(None, 0, 0, None)
    with pytest.raises(RuntimeError, match="no cuda:7; this process sees 3 GPUs"):
        plug_in.alloc(8, 7)


def test_a_capture_is_refused_and_a_free_within_one_is_safe(plug_in):
    program, stream = Program(plug_in, STREAMS, 0), STREAMS[1]
    with pytest.raises(RuntimeError, match="CUDA graphs"):
        plug_in.begin_pool()
    program.make("before", MiB, stream)
    with driver.capturing(stream):
        with pytest.raises(RuntimeError, match="graph is captured"):
            program.make("within", MiB, stream)
        program.end("before")
    program.make("after", MiB, None)
    program.end("after")


def test_a_gpu_without_virtual_memory_has_the_pools():
    with pytest.raises(memstow.OutOfMemoryError, match='Use the allocator "pooled"'):
        memstow.allocator("heap", "cuda:2").alloc(8)
    assert memstow.allocator("pooled", "cuda:2").alloc(8).ptr


def dlpack_header(capsule):
    """The address, the kind of device and its index."""
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_size_t.from_address(tensor).value, *(ctypes.c_int32 * 2).from_address(
        tensor + 8
    )


def test_dlpack_orders_the_consumer_and_its_work_delays_reuse(pool):
    own, consumer = driver.stream(0), driver.stream(0)
    tensor = pool.empty((1024, 256), "float32", stream=types.SimpleNamespace(cuda_stream=own))
    driver.write(own, address := tensor.ptr, MiB, 1)
    capsule = tensor.__dlpack__(stream=consumer)
    assert dlpack_header(capsule) == (address, *tensor.__dlpack_device__()) == (address, 2, 0)
    driver.read(consumer, address, MiB, 1)
    driver.set_stream(0, consumer, False, True)
    del tensor, capsule
    with pool.alloc(MiB, stream=own) as block:
        driver.write(own, block.ptr, MiB, 2)
        with pytest.raises(memstow.BlockError, match="DLPack"):
            memoryview(block)


def test_the_cuda_array_interface():
    tensor = memstow.allocator("naive", "cuda").empty((2, 3), "int16", stream=STREAMS[1])
    expected = {
        "shape": (2, 3),
        "typestr": "<i2",
        "data": (tensor.ptr, False),
        "stream": STREAMS[1],
    }
    assert tensor.__cuda_array_interface__ == {**expected, "version": 3, "strides": None}
    tensor.block.free()
    assert memstow.stats("cuda").live_bytes == 12
    assert not hasattr(memstow.allocator().empty(1, "int16"), "__cuda_array_interface__")


def test_each_stream_has_a_workspace_which_waits_for_its_other_users():
    addresses = []
    for stream, other in [STREAMS[1:3], STREAMS[2:0:-1]] * 2:
        with memstow.workspace(MiB, "cuda", stream=stream) as block:
            addresses.append(block.ptr)
            driver.write(stream, block.ptr, MiB, 1)
            block.__dlpack__(stream=other)
            driver.read(other, block.ptr, MiB, 1)
    assert addresses[0] == addresses[2] != addresses[1] == addresses[3]


class CupyStream:
    def __init__(self):
        self.ptr = driver.stream(0)

    def __del__(self):
        driver.set_stream(0, self.ptr, False, True)


def test_cupy_s_entry_points(monkeypatch):
    class OutOfMemoryError(MemoryError):
        def __init__(self, size, total, limit=0):
            super().__init__("CuPy's words")

    cuda = types.SimpleNamespace(
        PythonFunctionAllocator=lambda malloc_func, free_func: types.SimpleNamespace(
            malloc=(malloc_func, free_func)
        ),
        set_allocator=lambda allocator: setattr(cuda, "hook", allocator),
        get_current_stream=CupyStream,
        memory=types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    )
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
    memstow.cupy.install(allocator="rounded", limit="8MiB")
    malloc, free = cuda.hook
    with pytest.raises(memstow.LeakError, match="from CuPy"), memstow.no_leaks("cuda:0"):
        address = malloc(5 * MiB, 0)
    with pytest.raises(OutOfMemoryError, match=r"limit 8.0 MiB"):
        malloc(MiB, 0)
    free(address, 0)
    memstow.cupy.install(allocator="rounded", limit=None)


def test_pytorch_s_statistics_and_cudnn_s_benchmark(plug_in, monkeypatch):
    from memstow.torch._hooks.cuda_patches import patch_caching_allocator_api

    monkeypatch.setattr(torch.cuda.memory, "is_initialized", lambda: True)
    patch_caching_allocator_api(torch, lambda: "heap")
    torch.cuda.reset_peak_memory_stats(0)
    plug_in.free(plug_in.alloc(5 * MiB), 5 * MiB, 0, None)
    with memstow.allocator("heap", "cuda").alloc(MiB):
        assert (torch.cuda.memory_allocated(0), torch.cuda.max_memory_allocated(0)) == (
            MiB,
            5 * MiB,
        )
        assert torch.cuda.memory_reserved(0) == driver.used(0) == 8 * MiB
        assert "5120 KiB" in torch.cuda.memory_summary(0)
    with pytest.warns(memstow.HookWarning, match="tune_convs"):
        torch.backends.cudnn.benchmark = True
    assert not torch.backends.cudnn.benchmark
    with pytest.raises(memstow.HookError, match="CUDA graphs"):
        torch.cuda.CUDAGraph.capture_begin(None)
    with pytest.raises(memstow.HookError, match="memstow replay"):
        torch.cuda.memory_snapshot()
    with pytest.raises(memstow.HookError, match="memstow replay"):
        torch.cuda.memory._record_memory_history()
    for off in (None, False):
        torch.cuda.memory._record_memory_history(enabled=off)
    header = Path(torch.__file__).parent / "include/c10/core/CachingDeviceAllocator.h"
    fields = re.search(r"struct DeviceStats \{(.*?)\n\};", header.read_text(), re.DOTALL)[1]
    names = re.findall(r"(\w+)(?: = \d+)?;$", re.sub("//.*", "", fields), re.MULTILINE)
    assert {"num_ooms", *names} <= torch.cuda.memory_stats_as_nested_dict(0).keys()
    with pytest.raises(memstow.DeviceError, match="built without CUDA"):
        memstow.install("cuda")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_makes_no_driver_call(pool):
    block = pool.alloc(4 * MiB, stream=STREAMS[1])
    pool.alloc(8 * MiB).free()
    calls = driver.calls(b"")
    if (child := os.fork()) == 0:
        try:
            block.free()
            pool.release()
            pool.alloc(8)
        except memstow.DeviceError as error:
            os._exit(0 if "spawn" in str(error) and driver.calls(b"") == calls else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    block.free()


@pytest.mark.parametrize("has_driver", [False, True])
def test_with_no_driver_or_no_gpu_the_error_says_so(has_driver, tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    folder = fake_driver.FOLDER if has_driver else tmp_path
    environment = {"LD_LIBRARY_PATH": str(folder), "FAKE_DRIVER_WITHOUT_GPUS": "1"}
    result = run(
        sys.executable, "-c", "import memstow; memstow.memory_info('cuda')", env=environment
    )
    cause = "no usable GPU: CUDA_ERROR_NO_DEVICE" if has_driver else "found no NVIDIA driver"
    assert "DeviceError" in result.stderr.splitlines()[-1]
    assert cause in result.stderr.splitlines()[-1]
