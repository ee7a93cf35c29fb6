"""CUDA memory snapshots and profiler traces."""

import gzip
import json
import os
import pickle

import pytest

import memstow
from example_files import chrome_trace, event, snapshot


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recording"


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_truncated_snapshot(path, protocol):
    path.write_bytes(gzip.compress(pickle.dumps(snapshot(), protocol)))
    trace = memstow.load(path)
    assert sorted(buffer.size for buffer in trace.buffers) == [20, 50, 100, 300, 700]
    assert (trace.peak_live_bytes, trace.initial_live_bytes) == (1150, 150)
    assert trace.peak_reserved_bytes == 3048
    text = str(memstow.plan(trace))
    for part in ("(model.py:41)", "truncated: 150 B", "also has 'cuda:0'"):
        assert part in text
    assert memstow.load(path, device="cuda:0").peak_live_bytes == 7
    with pytest.raises(memstow.FormatError, match="no device 'cuda:5'"):
        memstow.load(path, device="cuda:5")


def test_a_history_that_leaves_out_completed_frees(path):
    data = snapshot()
    data["device_traces"][1] = [
        e for e in data["device_traces"][1] if e["action"] != "free_completed"
    ]
    path.write_bytes(pickle.dumps(data))
    assert memstow.load(path).peak_live_bytes == 820


def test_a_run_that_died_is_read_at_its_refused_request(path):
    data = snapshot()
    data["device_traces"][0] = [event("alloc", 0, 6 * 2**30), {"action": "oom", "size": 4 * 2**30}]
    path.write_bytes(pickle.dumps(data))
    trace = memstow.load(path)
    assert (trace.peak_live_bytes, trace.buffers[trace.refused].size) == (10 * 2**30, 4 * 2**30)
    replayed = memstow.replay(trace, capacity="8GiB")
    assert [result.fits for result in replayed.allocators.values()] == [False] * 5
    for part in ("this is cuda:0", "ran out of memory at a request for 4.0"):
        assert part in str(replayed)
    assert memstow.replay(trace, "heap", capacity="11GiB").allocators["heap"].fits


@pytest.mark.parametrize("has_history", [True, False])
def test_the_pool_of_a_cuda_graph_stays_live(path, has_history):
    def life(address):
        actions = "segment_alloc", "alloc", "free_requested", "free_completed"
        return [event(action, address, 4096) for action in actions]

    segments = [
        {"address": address, "total_size": 4096, "segment_pool_id": pool, "blocks": []}
        for address, pool in ((0, (1, 0)), (8192, (0, 0)))
    ]
    history = life(0) * has_history + life(8192)
    path.write_bytes(pickle.dumps({"segments": segments, "device_traces": [history]}))
    trace = memstow.load(path)
    assert trace.peak_live_bytes == 8192
    assert "CUDA graphs keep 4.0 KiB" in trace.notes[0]


def test_a_pickle_s_code_never_runs(path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    for protocol in range(6):
        path.write_bytes(pickle.dumps({"segments": [Payload()]}, protocol))
        with pytest.raises(
            memstow.FormatError, match="run code" if protocol >= 2 else "header|not buffer CSV"
        ):
            memstow.load(path)
    assert not path.with_name("ran").exists()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "damaged"),
        (b"\x80\x04B\xff\xff\xff\x7f.", "cut off"),
        (b"\x80\x04})" + b"\x85" * 500_000 + b"Ns.", "container as a key"),
        (pickle.dumps(snapshot())[:-20], "cut off"),
        (b"\x80\x04\x95\x02" + bytes(7) + b"J\0\0\0\0.", "damaged"),
        (pickle.dumps([1, 2]), "not a PyTorch memory snapshot"),
        (pickle.dumps({"segments": [], "device_traces": [[]]}), "_record_memory_history"),
        (pickle.dumps({"device_traces": [[event("alloc", 0, -1)]]}), "event 0: size cannot be -1"),
        (pickle.dumps({"device_traces": [[{}] * 9000] * 9000}), "repeat"),
        (b'{"traceEvents": [{"name": "aten::add"}]}', "profile_memory=True"),
        (json.dumps(chrome_trace()).replace("Addr", "Other").encode(), r"no addresses \(Addr\)"),
        (b"[[1, 2], [[0, 64], [0, 128]]]", "memory.timeline"),
        (b"[[1, 1, 64, 0], [2, 4, -64, 0]]", "memory.timeline"),
    ],
    ids=range(13),
)
def test_bad_recordings(path, content, named):
    path.write_bytes(content)
    with pytest.raises(memstow.FormatError, match=named):
        memstow.load(path)


def test_a_truncated_chrome_trace_out_of_order(path):
    path.write_text(json.dumps(chrome_trace()))
    trace = memstow.load(path)
    assert (trace.peak_live_bytes, trace.initial_live_bytes) == (3584, 2560)
    assert trace.peak_reserved_bytes == 9000
    assert memstow.load(path, device="cpu").peak_live_bytes == 64


def test_a_cpu_profile_s_running_total_is_not_believed(path):
    data = chrome_trace()
    data["traceEvents"][-1]["args"]["Total Allocated"] += 2**30
    path.write_text(json.dumps(data))
    trace = memstow.load(path, device="cpu")
    assert (trace.peak_live_bytes, trace.initial_live_bytes) == (64, 0)


def test_a_trace_from_the_real_profiler(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8))
    with torch.profiler.profile(profile_memory=True) as profile:
        model(torch.ones(100, 64)).sum().backward()
        model.zero_grad()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    peak = max(e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]")
    assert memstow.load(tmp_path / "trace.json").peak_live_bytes == peak > 2 * 100 * 256 * 4


def test_a_snapshot_s_stacks_give_categories(tmp_path):
    def made(address, *stack):
        frames = [{"filename": file, "line": 7, "name": name} for file, name in stack]
        return {"action": "alloc", "addr": address, "size": address, "frames": frames}

    def freed(*addresses):
        return [{"action": "free_completed", "addr": each, "size": each} for each in addresses]

    own = "/home/me/train.py", "main"
    forward = ("/x/site-packages/transformers/bert.py", "forward"), own
    update = ("/x/site-packages/torch/optim/adam.py", "_init_group"), own
    history = [
        made(1, ("/x/site-packages/torch/nn/modules/module.py", "_apply"), own),
        made(2, own),
        made(3, *forward),
        made(4),
        made(5),
        *freed(3, 4),
        made(6, *update),
        made(7, *update),
        *freed(7, 5),
        made(8, *forward),
    ]
    (tmp_path / "file").write_bytes(pickle.dumps({"device_traces": [history]}))
    trace = memstow.load(tmp_path / "file")
    kinds = (
        "weights,other,activations,temporaries,gradients,optimizer state,temporaries,activations"
    )
    assert trace.categories == tuple(kinds.split(","))
    assert [phase for _, phase in trace.phases] == ["forward", "backward", "update", "forward"]
    assert trace.origins[2] == "train.py:7"
