"""Views, exports, and plans bound to a block."""

import copy
import ctypes
import pickle
import sys

import numpy as np
import pytest
import torch

import memstow
from devices import every_kind, new_allocator
from memstow.runtime._layouts import DTYPES
from processes import ROOT, MiB, succeed

EXPORTS = {
    "np.from_dlpack": np.from_dlpack,
    "np.asarray": np.asarray,
    "np.frombuffer": lambda view: np.frombuffer(view, np.uint8),
    "np.ndarray": lambda view: np.ndarray(view.nbytes, np.uint8, view),
    "memoryview": memoryview,
    "PickleBuffer": lambda view: memoryview(pickle.PickleBuffer(view)),
    "ctypes": lambda view: (ctypes.c_uint8 * view.nbytes).from_buffer(view),
    "torch.from_dlpack": torch.from_dlpack,
    "torch, old capsule": lambda view: torch.from_dlpack(view.__dlpack__()),
    "torch.frombuffer": lambda view: torch.frombuffer(view, dtype=torch.uint8),
}


@pytest.fixture
def pool():
    pool = memstow.allocator("naive")
    yield pool
    assert pool.stats().live_bytes == 0


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_type_is_shared_without_a_copy(pool, name):
    tensor = pool.empty((2, 3), getattr(torch, name))
    shared = torch.from_dlpack(tensor)
    assert (tensor.dtype, tensor.shape, tensor.nbytes) == (name, (2, 3), shared.nbytes)
    assert (shared.dtype, shared.data_ptr()) == (getattr(torch, name), tensor.ptr)
    assert shared.stride() == (3, 1)
    if not hasattr(np, name):
        with pytest.raises(BufferError, match="DLPack"):
            memoryview(tensor)
        return
    for dtype in (name, getattr(np, name), np.dtype(name)):
        view = tensor.view(0, [3, 2], dtype)
        for array in (np.from_dlpack(view), np.asarray(view)):
            assert (array.dtype, array.shape, array.ctypes.data) == (name, (3, 2), tensor.ptr)
            assert array.flags.writeable


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), 5])
def test_scalars_and_empty_tensors(pool, shape):
    tensor, expected = pool.empty(shape, "int32"), np.empty(shape).shape
    assert np.from_dlpack(tensor).shape == np.asarray(tensor).shape == expected
    assert torch.from_dlpack(tensor).shape == expected


def test_a_view_of_a_view_adds_offsets(pool):
    block = pool.alloc(256)
    np.asarray(block)[:] = range(256)
    inner = block.view(64, (8, 4), "int32").view(16, (4,), "int16").view(2, 3, "uint8")
    assert (inner.offset, inner.ptr - block.ptr, inner.block) == (82, 82, block)
    del block
    assert bytes(inner) == bytes([82, 83, 84])


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((1, 32, "uint8"), "32 bytes at offset 1 does not fit in 32"),
        ((33, 0, "uint8"), "offset 33"),
        ((0, 1, "int64"), "byte 4 of the block, but int64 must be aligned to 8"),
        ((-1, 1, "uint8"), "-1"),
        ((0, (2, -2), "uint8"), "-2"),
        ((0, (1.5,), "uint8"), "1.5"),
        ((0, (2**32, 2**32), "uint8"), "overflows"),
        ((0, (0, 2**62, 4), "uint8"), "overflows"),
        ((0, (1,) * 65, "uint8"), "64"),
        ((0, 1, "float"), "float32"),
        ((0, 1, np.dtype(">i4")), ">i4"),
        ((0, 1, np.floating), "floating"),
    ],
)
def test_bad_views_are_named(pool, arguments, named):
    with pool.alloc(256) as block, pytest.raises(memstow.ArgumentError, match=named):
        block.view(4, 8, "float32").view(*arguments)


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_an_export_outlives_its_block(pool, export):
    block = pool.alloc(3 * MiB)
    exported = export(block.view(0, 3 * MiB, "uint8"))
    exported[-1] = 7
    assert memoryview(block)[-1] == 7
    block.free(direct=True)
    assert (pool.stats().live_bytes, exported[-1]) == (3 * MiB, 7)
    del exported
    assert pool.stats().reserved_bytes == 0


@every_kind
def test_a_freed_block_is_an_error(kind):
    block = memstow.allocator(kind).alloc(64)
    view = block.view(0, 64, "uint8")
    block.free()
    uses = [lambda it: it.ptr, lambda it: it.view(0, 1, "uint8"), np.asarray, np.from_dlpack]
    for use in (*uses, memoryview, torch.from_dlpack):
        for freed in (block, view):
            with pytest.raises(memstow.BlockError, match="freed"):
                use(freed)
    with pytest.raises(memstow.BlockError, match="freed already"):
        block.free()
    assert "freed" in repr(block)
    assert "freed" in repr(view)


def test_dlpack_s_options(pool):
    tensor = pool.empty(4, "int64")
    np.asarray(tensor)[:] = 1, 2, 3, 4
    assert '"dltensor"' in repr(tensor.__dlpack__(max_version=(0, 8)))
    assert '"dltensor_versioned"' in repr(tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0)))
    copied = np.from_dlpack(tensor, copy=True)
    assert (copied.tolist(), copied.ctypes.data != tensor.ptr) == ([1, 2, 3, 4], True)
    with pytest.raises(BufferError, match="cannot go"):
        tensor.__dlpack__(dl_device=(2, 0))
    with pytest.raises(memstow.ArgumentError, match="stream"):
        tensor.__dlpack__(stream=5)
    with pytest.raises(memstow.BlockError, match="copied"):
        copy.copy(tensor)


@pytest.mark.parametrize("export", [np.from_dlpack, np.asarray, memoryview, torch.from_dlpack])
def test_a_simulated_block_has_nothing_to_export(export):
    with pytest.raises(memstow.BlockError, match="no data"):
        export(new_allocator("heap").empty(4, "int32"))


def test_exports_are_valid_while_python_exits():
    program = """
import memstow, numpy as np
class Reader:
    def __del__(self):
        print(self.array[0], self.view[0])
reader, block = Reader(), memstow.allocator("pooled").alloc(2**22)
reader.array, reader.view = np.from_dlpack(block), memoryview(block)
reader.unused_capsule = block.__dlpack__()
reader.array[0] = 9
block.free()
memstow.release()
"""
    assert succeed(sys.executable, "-c", program).stdout == "9 9\n"


def chain(rows):
    names = "xabc"
    return memstow.Graph(
        tensors=dict.fromkeys(names, 16 * rows),
        inputs=["x"],
        outputs=["c"],
        ops=[memstow.Op(f"to {b}", "Add", [a], [b]) for a, b in zip(names, "abc", strict=False)],
        shapes=dict.fromkeys(names, (rows, 4)),
        dtypes=dict.fromkeys(names, "float32"),
    )


def test_buckets_run_in_one_block(pool):
    buckets = memstow.plan_buckets({rows: chain(rows) for rows in (10, 60)}, alignment=4096)
    bound = pool.bind(buckets)
    assert list(bound) == [10, 60]
    assert pool.stats().live_bytes == buckets.arena_bytes
    for rows, views in bound.items():
        assert {name: view.offset for name, view in views.items()} == buckets.plans[rows].offsets
        assert all(view.ptr % 4096 == 0 for view in views.values())
        value = np.zeros((rows, 4), np.float32)
        for name in "abc":
            value = np.add(value[::-1], 1, out=np.from_dlpack(views[name]))
        assert (value == 3).all()


def test_a_trace_s_views_are_bytes_and_a_wrong_plan_is_refused(pool):
    trace = memstow.load(ROOT / "tests/samples/buffers.csv")
    plan = memstow.plan(trace)
    with pool.alloc(plan.arena_bytes) as block:
        shapes = {name: view.shape for name, view in block.bind(plan).items()}
        assert shapes == {buffer.name: (buffer.size,) for buffer in trace.buffers}
        plan.offsets.update(dict.fromkeys(plan.offsets, 0))
        with pytest.raises(memstow.PlanError):
            block.bind(plan)
    with pool.alloc(1) as block, pytest.raises(ValueError, match=f"needs {plan.arena_bytes} bytes"):
        block.bind(plan)
    with pytest.raises(memstow.ArgumentError, match="plan_buckets"):
        pool.bind(trace)
