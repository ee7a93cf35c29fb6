import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import memstow
from devices import KINDS, new_allocator
from memstow import Buffer, Trace
from memstow.cli import main
from processes import ROOT, MiB

# One after another, and each a size that no pool has seen.
GROWING = Trace([Buffer(size * MiB, size, size + 1) for size in (40, 50, 60)], name="growing")

buffers = st.builds(
    lambda size, lower, length: Buffer(size, lower, lower + length),
    st.integers(0, 5000) | st.integers(0, 80 * MiB),
    st.integers(-5, 30),
    st.integers(1, 15),
)


@settings(max_examples=15)
@given(st.lists(buffers, max_size=30))
def test_it_counts_what_the_real_allocators_do(rows):
    trace = Trace(rows)
    result = memstow.replay(trace, timeout=0)
    assert result.peak_live_bytes == trace.peak_live_bytes
    assert result.allocators["static"].peak_reserved_bytes >= trace.peak_live_bytes
    events = [(b.upper, False, i) for i, b in enumerate(rows)]
    events += [(b.lower, True, i) for i, b in enumerate(rows)]
    for kind in KINDS:
        pool, blocks = new_allocator(kind), {}
        for _, is_birth, index in sorted(events):
            blocks[index] = pool.alloc(rows[index].size) if is_birth else None
        assert result.allocators[kind].peak_reserved_bytes == pool.stats().peak_reserved_bytes


def test_a_capacity_makes_pools_release_and_tells_who_fits():
    def outcomes(capacity):
        found = memstow.replay(GROWING, capacity=capacity).allocators
        return {kind: (each.peak_reserved_bytes // MiB, each.fits) for kind, each in found.items()}

    assert outcomes(None)["pooled"] == (110, None)
    fitting = dict.fromkeys(("naive", "pooled", "heap", "static"), (60, True))
    assert outcomes("60MiB") == {**fitting, "rounded": (112, False)}
    assert [fits for _, fits in outcomes(60 * MiB - 1).values()] == [False] * 5
    assert "does not fit: stops at buffer 1, 50.0 MiB" in str(
        memstow.replay(GROWING, "heap", 45 * MiB)
    )


def test_the_heap_s_waits_on_a_gpu_depend_on_its_room():
    trace = Trace(
        [memstow.Buffer(size * MiB, *life) for size, *life in [(40, 0, 2), (2, 1, 4), (50, 2, 4)]]
    )
    tight, roomy = (memstow.replay(trace, "heap", size) for size in ("52MiB", "1GiB"))
    found = [each.allocators["heap"] for each in (tight, roomy, memstow.replay(trace, "heap"))]
    assert [each.peak_reserved_bytes for each in found] == [52 * MiB] * 3
    assert [each.waits for each in found] == [1, 0, None]
    assert found[1].driver_calls == 92 + 3
    assert "fits, with 0 waits and 95 driver calls" in str(roomy)


def test_the_command_shows_pytorch_beside_the_rest_and_says_what_is_missing(tmp_path, capsys):
    path = tmp_path / "trace.json"
    Trace(
        GROWING.buffers,
        peak_reserved_bytes=150 * MiB,
        reserved=[(0, 40 * MiB), (50, 90 * MiB), (60, 150 * MiB)],
        initial_live_bytes=40 * MiB,
    ).save(path)
    assert main(["replay", str(path), "--capacity", "100MiB"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "PyTorch 150.0 MiB +150.0% 2 does not fit" in text
    assert "truncated" in text
    assert "upper limit" in text
    assert main(["replay", str(path), "--allocator", "heap", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["peak_live_bytes"], result["truncated"]) == (60 * MiB, True)
    assert {kind: each["peak_reserved_bytes"] for kind, each in result["allocators"].items()} == {
        "heap": 60 * MiB
    }


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["graph-v1.json"], "memstow plan"),
        (["buffers.csv", "--allocator", "slab"], "slab"),
        (["buffers.csv", "--capacity", "lots"], "lots"),
        (["missing.csv"], "missing.csv"),
    ],
)
def test_bad_input_gets_one_line(words, named, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "samples")
    assert main(["replay", *words]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert named in line


def test_sizes_too_large_to_simulate_are_refused():
    with pytest.raises(memstow.ArgumentError, match="4 TiB"):
        memstow.replay(Trace([Buffer(2**63 - 1, 0, 1)] * 3))
