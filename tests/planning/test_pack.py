import itertools
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import memstow
from memstow import Buffer


def meet(a, b):
    return a.lower < b.upper and b.lower < a.upper


def assert_sound(buffers, packing, alignment=1):
    placed = list(zip(buffers, packing.offsets, strict=True))
    assert all(at % alignment == 0 and 0 <= at <= packing.height - b.size for b, at in placed)
    for (a, a_at), (b, b_at) in itertools.combinations(placed, 2):
        assert not (meet(a, b) and max(a_at, b_at) < min(a_at + a.size, b_at + b.size))


def fits(buffers, capacity, placed=()):
    """Tries every offset for every buffer."""
    if not buffers:
        return True
    first = buffers[0]
    return any(
        fits(buffers[1:], capacity, (*placed, (first, at)))
        for at in range(capacity - first.size + 1)
        if not any(
            meet(first, b) and at < b_at + b.size and b_at < at + first.size for b, b_at in placed
        )
    )


def full_to_the_brim(chance, load, steps):
    """Every step has the same load, which leaves no slack and often no packing at the bound."""
    live, done = [], []
    for step in range(steps):
        while (room := load - sum(size for size, _ in live)) > 0:
            live.append((chance.randint(1, min(room, max(3, load // 6))), step))
        chance.shuffle(live)
        ending = len(live) if step == steps - 1 else chance.randint(1, 2)
        done += [Buffer(size, lower, step + 1) for size, lower in live[:ending]]
        del live[:ending]
    return done


def hard_instance():
    return full_to_the_brim(random.Random(0), 100_000, 300)


def test_tiny_inputs_equal_brute_force():
    chance, above_bound = random.Random(0), 0
    for _ in range(8000):
        buffers = full_to_the_brim(chance, chance.randint(4, 6), chance.randint(6, 9))
        packing = memstow.pack(buffers, timeout=None)
        assert_sound(buffers, packing)
        assert packing.optimal
        if packing.height > packing.lower_bound:
            above_bound += 1
            assert not fits(buffers, packing.height - 1)
    assert above_bound >= 10


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(-5, 20), st.integers(1, 9)), max_size=30),
    st.sampled_from([1, 3, 64]),
)
def test_any_input_is_packed_soundly(rows, alignment):
    buffers = [Buffer(size, lower, lower + length) for size, lower, length in rows]
    packing = memstow.pack(buffers, alignment, timeout=0.1)
    assert_sound(buffers, packing, alignment)
    assert (
        packing.height
        >= packing.lower_bound
        == max(
            sum(-(-b.size // alignment) * alignment for b in buffers if b.lower <= time < b.upper)
            for time in range(-5, 30)
        )
    )


def cut_rectangle(seed, pieces):
    """Pieces of one rectangle, so that a perfect packing exists."""
    chance, parts = random.Random(seed), [Buffer(1000, 0, 200)]
    while len(parts) < pieces:
        parts.sort(key=lambda b: b.size * (b.upper - b.lower) * chance.random())
        size, lower, upper, _ = parts.pop()
        if chance.random() < 0.5 and size > 1:
            cut = chance.randrange(1, size)
            parts += [Buffer(cut, lower, upper), Buffer(size - cut, lower, upper)]
        elif upper - lower > 1:
            cut = chance.randrange(lower + 1, upper)
            parts += [Buffer(size, lower, cut), Buffer(size, cut, upper)]
    return parts


def test_the_search_closes_the_gap_that_the_first_answer_leaves_and_repeats_exactly():
    improved = 0
    for seed in range(20):
        buffers = cut_rectangle(seed, 60)
        packing = memstow.pack(buffers, timeout=None)
        assert_sound(buffers, packing)
        assert packing.height == packing.lower_bound
        assert packing == memstow.pack(buffers, timeout=None)
        improved += memstow.pack(buffers, timeout=0).height > packing.height
    assert improved >= 5


def test_a_timeout_gives_a_sound_answer_with_no_claim_and_other_threads_run():
    buffers, results = hard_instance(), []
    worker = threading.Thread(target=lambda: results.append(memstow.pack(buffers, timeout=1)))
    worker.start()
    turns = 0
    while worker.is_alive():
        worker.join(0.001)
        turns += 1
    assert turns > 20
    assert not results[0].optimal
    assert_sound(buffers, results[0])


def test_ctrl_c_ends_the_search():
    program = (
        "import memstow, signal, test_pack; buffers = test_pack.hard_instance()\n"
        "signal.signal(signal.SIGALRM, signal.default_int_handler)\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.5)\n"
        "memstow.pack(buffers, timeout=None)"
    )
    folder = __file__.rpartition("/")[0]
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, capture_output=True, timeout=60
    )
    assert result.returncode == -signal.SIGINT
    assert b"_core.pack" in result.stderr


def test_sizes_and_times_past_32_bits():
    buffers = [Buffer(2**31 + 1, -(2**62), 5), Buffer(2**32 + 64, 4, 2**62), Buffer(2**60, 4, 5)]
    packing = memstow.pack(buffers)
    assert packing.height == 2**60 + 2**32 + 2**31 + 65
    assert_sound(buffers, packing)


def test_other_ways_to_give_buffers():
    assert memstow.pack([]) == memstow.Packing([], 0, 0, True)
    assert memstow.pack(np.array([[8, 0, 3], [4, 2, 5]])).height == 12
    assert memstow.pack(iter([("1KiB", 0, 1), Buffer(size=8, lower=0, upper=3)])).height == 1032


@pytest.mark.parametrize(
    ("buffers", "options", "named"),
    [
        ([Buffer(1, 0, 1), Buffer(-1, 0, 1)], {}, "buffer 1.*negative"),
        ([Buffer(1, 2, 2)], {}, "upper is exclusive"),
        ([Buffer(2**63, 0, 1)], {}, "overflows"),
        ([Buffer(2**62, 0, 1)] * 2, {}, "overflow"),
        ([Buffer(2**63 - 1, 0, 1)], {"alignment": 64}, "overflow"),
        ([Buffer(1, 0.5, 1)], {}, "buffer 0"),
        ([7], {}, "buffer 0"),
        (None, {}, "list of memstow.Buffer"),
        ([], {"alignment": 0}, "alignment"),
        ([], {"timeout": -1}, "timeout"),
        ([], {"timeout": float("nan")}, "timeout"),
    ],
)
def test_bad_input(buffers, options, named):
    with pytest.raises(memstow.ArgumentError, match=named):
        memstow.pack(buffers, **options)
