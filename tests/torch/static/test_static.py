"""Static steps give the same bits whatever they do, and plan what repeats."""

import copy
import gc
import os
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import memstow
from bits import assert_same_bits
from harness import compiled, state_of
from processes import MiB, isolated

# A static step hooks NumPy for good.
pytestmark = pytest.mark.hooked(alone=True)


def assert_as_plain(scenario):
    """`scenario` takes a function to wrap with, and returns all that is to be compared."""
    outcomes, steps = [], []

    def static(function):
        steps.append(memstow.static(function))
        return steps[-1]

    for wrap in (lambda function: function, static):
        torch.manual_seed(0)
        outcomes.append(scenario(wrap))
    assert_same_bits(*outcomes)
    return steps[0].stats()


def work(x):
    return ((x.sin() + x.cos()) * x.exp()).tanh()


@pytest.fixture(scope="module", autouse=True)
def _define_decorated():
    """Decorating installs the hook, which importing this file must not do."""
    global decorated

    @memstow.static
    def decorated(x):
        """Documented."""
        return work(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.block = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout()
        )

    def forward(self, images):
        x = self.stem(images)
        return (x + self.block(x)).square().mean((1, 2, 3))


def test_a_warm_step_has_fixed_addresses_and_leaves_the_device_alone():
    addresses = []

    def function(x):
        y = work(x)
        addresses.append(y.data_ptr())
        return y.sum()

    step, data = memstow.static(function), torch.randn(1000, 1000)
    assert (step.stats().state, step.stats().plans, step.trace().buffers) == ("new", 0, ())
    for _ in range(4):
        step(data)
    before = memstow.stats()
    step(data)
    stats = step.stats()
    assert addresses[-1] == addresses[1]
    assert memstow.stats().device_calls == before.device_calls
    assert (stats.calls, stats.plans, stats.hit_rate, stats.state) == (5, 1, 1, "replaying")
    assert stats.arena_bytes == stats.lower_bound == 3 * data.nbytes
    assert "11.4 MiB, at the bound" in str(stats)


def test_the_trace_names_source_lines_and_survives_a_file(tmp_path):
    step = memstow.static(lambda x: work(x).sum())
    step(torch.randn(300, 300))
    trace = step.trace()
    assert set(trace.origins) == {f"test_static.py:{work.__code__.co_firstlineno + 1}"}
    trace.save(tmp_path / "step.json")
    assert memstow.load(tmp_path / "step.json") == trace
    assert memstow.plan(trace).lower_bound == step.stats().lower_bound


def test_a_plan_that_begins_like_another_keeps_its_source_lines():
    step = memstow.static(lambda x, repeats: work(x).repeat(repeats, 1).sum())
    for repeats in (0, 9):
        step(torch.randn(300, 300), repeats)
    assert all(step.trace().origins)


def test_every_path_through_two_branches():
    def function(x, first, second):
        a = work(x) if x[0, 0] * first > 0 else x * 2
        b = x.repeat(2, 1).sum(0) + x if x[0, 0] * second > 0 else work(work(x))
        return a + b

    def scenario(wrap):
        step, data = wrap(function), torch.rand(300, 300) + 1
        paths = [(first, second) for first in (1, -1) for second in (1, -1)]
        return [step(data, *path) for path in paths * 3 + random.Random(0).choices(paths, k=12)]

    assert assert_as_plain(scenario).plans == 4


def test_a_mask_that_selects_more_rows_than_were_planned():
    def scenario(wrap):
        step, data = wrap(lambda x, mask: work(x[mask]).sum(0)), torch.randn(10_000, 100)
        return [step(data, torch.arange(10_000) < n) for n in (200, 200, 10_000, 3, 10_000, 9000)]

    assert assert_as_plain(scenario).hit_rate == 1


def test_raising_midway():
    def function(x, fails):
        y = work(x)
        if fails:
            raise ValueError(y)
        return work(y)

    def scenario(wrap):
        step, results = wrap(function), []
        for fails in (True, False, False, True, False, False):
            try:
                results.append(step(torch.randn(300, 300), fails))
            except ValueError as error:
                results.append(error.args[0])
        return results

    assert assert_as_plain(scenario).hit_rate == 1


def test_keeping_a_tensor_that_was_freed_last_time_and_returning_views():
    def scenario(wrap):
        kept = []

        def function(x, keeps):
            y = work(x)
            kept.extend([y[1:]] * keeps)
            return (y * 2).t()[::2]

        step = wrap(function)
        return [[step(torch.randn(300, 300), keeps) for keeps in (0, 0, 1, 1, 0, 0, 0, 0)], kept]

    assert assert_as_plain(scenario).hit_rate == 1


def test_training_with_accumulation_evaluation_and_a_smaller_batch():
    def scenario(wrap):
        model, results = Residual(), []
        optimizer = torch.optim.Adam(model.parameters())

        @wrap
        def step(batch, action):
            model.train(action != "evaluate")
            with torch.set_grad_enabled(model.training):
                loss = model(torch.randn(batch, 3, 48, 48)).sum()
            if model.training:
                loss.backward()
            if action == "update":
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        for batch in (4, 4, 2, 4, 4):
            results += [step(batch, action) for action in ("accumulate", "update", "evaluate")]
        return [results, state_of(model)]

    assert assert_as_plain(scenario).hit_rate >= 0.95


def test_two_forwards_before_one_backward():
    def scenario(wrap):
        model, results = wrap(Residual()), []
        for batch in (4, 4, 2):
            outputs = [model(torch.randn(batch, 3, 48, 48)) for _ in range(2)]
            sum(outputs).sum().backward()
            results.append([outputs, state_of(model)])
        return results

    assert_as_plain(scenario)


@pytest.mark.parametrize("inside", [True, False])
def test_with_the_compile_backend(inside):
    def scenario(wrap):
        torch.compiler.reset()
        model = compiled(Residual(), "min") if inside else Residual()

        def train(images):
            model(images).sum().backward()
            return state_of(model)

        step = wrap(train) if inside else compiled(wrap(model))
        return [step(torch.randn(4, 3, 48, 48)) for _ in range(4)]

    assert assert_as_plain(scenario).hit_rate >= 0.95


def test_a_module_stays_one():
    model = Residual()
    step, images = memstow.static(model), torch.randn(2, 3, 48, 48)
    assert isinstance(step, Residual)
    assert step.state_dict().keys() == model.state_dict().keys()
    assert step.eval() is step
    assert not model.training
    assert not hasattr(model, "stats")
    for twin in (copy.deepcopy(step), pickle.loads(pickle.dumps(step)), memstow.static(step)):
        assert torch.equal(twin(images), model(images))
        assert twin.stats().calls == 1
    assert copy.deepcopy(step).stem.weight is not model.stem.weight


def test_modules_that_remake_or_change_their_class():
    normed, x = nn.utils.parametrizations.weight_norm, torch.ones(3)
    layers = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    assert torch.equal(memstow.static(layers)[:1](x), layers[0](x))
    before = memstow.static(normed(nn.Linear(3, 3)))
    assert torch.equal(copy.deepcopy(before).eval()(x), before(x))
    assert normed(memstow.static(nn.Linear(3, 3)))(x).shape == (3,)
    lazy = memstow.static(nn.LazyLinear(2))
    assert torch.equal(lazy(x), lazy(x))
    assert lazy.stats().calls == 2
    layers.register_buffer("stats", x)
    with pytest.raises(memstow.ArgumentError, match="its own 'stats'"):
        memstow.static(layers)


def test_decorated_functions_and_methods():
    class Owner:
        @memstow.static
        def method(self, x, *, self_too):
            return self, x + self_too

        plain = memstow.static(staticmethod(abs))

    owner = Owner()
    assert owner.plain(-1) == 1
    assert owner.method(1, self_too=2) == (owner, 3)
    assert owner.method.stats().state.startswith("idle")
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Documented.")
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    with pytest.raises(memstow.ArgumentError, match="a function or a module"):
        memstow.static(3)


def test_an_inner_step_joins_the_outer_one():
    inner = memstow.static(work)
    outer, data = memstow.static(lambda x: inner(inner(x)).sum()), torch.randn(300, 300)
    assert all(outer(data) == work(work(data)).sum() for _ in range(3))
    assert outer.stats().hit_rate == 1
    assert (inner.stats().calls, inner.stats().plans) == (6, 0)
    assert inner.stats().state.startswith("joined")


def test_several_threads_at_once():
    step, inputs = memstow.static(work), [torch.randn(400, 300) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(step, inputs)), list(map(work, inputs)))
    assert step.stats().calls == 40


def test_another_thread_is_neither_recorded_nor_given_the_arena():
    other = memstow.static(work)

    def function(x):
        thread = threading.Thread(target=other, args=(x.repeat(9, 1),))
        thread.start()
        thread.join()

    step, data = memstow.static(function), torch.randn(300, 300)
    step(data)
    assert step.stats().arena_bytes <= 9 * data.nbytes
    assert other.stats().state.startswith("waiting")


def test_a_child_forked_midway_and_its_parent_go_their_own_ways():
    def function(x, forks):
        y = x * 2
        child = os.fork() if forks else None
        if child == 0:
            torch.set_num_threads(1)
            y.zero_()
        return child, (y + 1) * 3

    step, data = memstow.static(function), torch.ones(300, 300)
    for forks in (False, False, True):
        child, result = step(data, forks)
    if child == 0:
        os._exit(0 if (result == 3).all() and (step(data, False)[1] == 9).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (result == 9).all()
    assert step.stats().hit_rate == 1


def test_buckets_end_in_the_same_arena_whatever_their_order():
    lstm, head = nn.LSTM(16, 16), nn.Linear(16, 300)

    def train(length):
        head(lstm(torch.randn(length, 16, 16))[0]).logsumexp(2).sum().backward()
        lstm.zero_grad()
        head.zero_grad()

    lengths, arenas = list(range(6, 361, 6)), []
    for order in ([360], lengths, lengths[::-1], random.Random(0).sample(lengths, len(lengths))):
        step = memstow.static(train)
        for length in order * 2:
            step(length)
        arenas.append(step.stats().arena_bytes)
        assert step.stats().hit_rate >= 0.95
    assert max(arenas) <= 1.01 * arenas[0]
    step(30)
    assert step.stats().arena_bytes == arenas[-1]


def test_thousands_of_lengths_need_few_plans():
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)).requires_grad_(False)
    step, data, hits = memstow.static(lambda x: model(x).sum()), torch.randn(5300, 16), []
    for length in random.Random(0).sample(range(300, 5300), 5000):
        step(data[:length])
        hits.append(step.stats().hit_rate)
    assert step.stats().plans <= 4
    assert sum(hits) / len(hits) > 0.98


def test_a_step_reserves_no_more_than_the_heap_and_gives_it_all_back():
    def function(x):
        return work(work(x)[::2]).sum(0)

    data, peaks = torch.randn(3000, 3000), []
    for step in (function, memstow.static(function)):
        memstow.release()
        memstow.reset_peak()
        before = memstow.stats().reserved_bytes
        for rows in (3000, 3000, 1000, 3000):
            step(data[:rows])
        peaks.append(memstow.stats().peak_reserved_bytes - before)
    assert peaks[1] <= peaks[0] + 2 * MiB
    memstow.release()
    assert memstow.stats().reserved_bytes <= before + 2 * MiB


def peaks_alone_and_static(function, arguments, read):
    """The rise in a figure during some calls, first on the heap alone and then as a static step."""
    peaks = []
    for step in (function, memstow.static(function)):
        memstow.release()
        memstow.reset_peak()
        before = read(memstow.stats())
        peaks.append(max(step(each) or read(memstow.stats()) for each in arguments * 3) - before)
    assert step.stats().state.startswith("replaying")
    return peaks


def test_shapes_of_which_none_is_the_largest_in_every_way_reserve_no_more():
    cell = nn.GRUCell(192, 192)

    def unroll(shape):
        state = None
        for row in torch.ones(*shape, 192):
            state = cell(row, state)
        state.sum().backward()
        cell.zero_grad()

    shapes = [(8, 900), (30, 250), (80, 90)]
    alone, static = peaks_alone_and_static(unroll, shapes, lambda stats: stats.peak_reserved_bytes)
    assert static <= alone + 4 * MiB


def test_a_burst_of_small_blocks_leaves_its_pages_to_large_ones():
    memstow.release()
    before = memstow.stats().reserved_bytes
    small = [torch.ones(15000, dtype=torch.uint8) for _ in range(4000)]
    random.Random(0).shuffle(small)
    del small
    large = torch.ones(60 * MiB, dtype=torch.uint8)
    assert memstow.stats().reserved_bytes - before <= large.nbytes + 4 * MiB


@isolated
def test_a_block_that_is_mostly_unwritten_stays_out_of_the_arena():
    # The heap remembers how much each call site writes, so it must not have seen the other tests.
    memstow.install()

    def sparse(_):
        torch.ones(40 * MiB, dtype=torch.uint8)
        scratch = torch.empty(120 * MiB, dtype=torch.uint8)
        scratch[: 20 * MiB] = 1
        torch.ones(40 * MiB, dtype=torch.uint8)
        del scratch
        [torch.ones(10 * MiB, dtype=torch.uint8) for _ in range(6)]

    alone, static = peaks_alone_and_static(sparse, [0, 0], lambda stats: stats.rss_bytes)
    assert static <= alone + 8 * MiB


def test_running_out_of_memory_inside_a_step():
    step = memstow.static(lambda rows: work(torch.ones(rows, 1024)).sum())
    expected = step(1024)
    memstow.release()
    memstow.install(limit=memstow.stats().reserved_bytes + 32 * MiB)
    with pytest.raises(torch.OutOfMemoryError):
        step(4096)
    assert step.stats().state.startswith("failed")
    assert step(1024) == expected
    assert step.stats().hit_rate == 1


def test_a_tensor_outlives_its_step():
    kept = []

    def function(keeps):
        y = torch.ones(300, 300) * 7
        kept.extend([y] * keeps)

    step = memstow.static(function)
    for keeps in (0, 1):
        step(keeps)
    reference = weakref.ref(step)
    del step
    gc.collect()
    memstow.release()
    for _ in range(3):
        decorated(torch.zeros(300, 300))
    assert reference() is None
    assert (kept[0] == 7).all()
