"""A budget is kept, refused or warned of, and no peak is above eager's."""

import gc
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import memstow
from harness import assert_as_eager, compiled, last_report, measured
from processes import MiB

pytestmark = pytest.mark.hooked


def llama(**settings):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes, **settings)
    return transformers.LlamaForCausalLM(config)


def peak_of(step):
    """That of the second call, so that compiling does not count."""
    step()
    with measured() as usage:
        step()
    return usage.peak


def least_budget(function, *arguments):
    with pytest.raises(memstow.BudgetError) as caught:
        compiled(function, 1)(*arguments)
    return caught.value.least_bytes


def test_scratch_that_depends_on_counts_is_in_the_least_budget():
    def bags(table, ids, offsets):
        return functional.embedding_bag(ids, table, offsets, mode="max").sin().sum()

    table = torch.randn(500, 64, requires_grad=True)
    arguments = table, torch.randint(500, (8000,)), torch.arange(0, 8000, 4)
    budget = least_budget(bags, *arguments)
    with measured() as usage:
        compiled(bags, budget)(*arguments).backward()
    assert usage.peak <= budget


def test_a_sparse_gradient_is_warned_of_and_then_counted():
    def pairs(table, first, second):
        rows = [functional.embedding(ids, table, sparse=True) for ids in (first, second)]
        return (rows[0] * rows[1]).sum()

    table = torch.randn(100, 64, requires_grad=True)
    arguments = table, *torch.randint(100, (2, 4096))
    step = compiled(pairs, int(2.5 * MiB))
    with pytest.warns(memstow.BudgetWarning, match="over its budget of 2.5 MiB"):
        step(*arguments).backward()
    with pytest.raises(memstow.BudgetError) as caught:
        step(*arguments)
    table.grad = None
    with measured() as usage:
        compiled(pairs, caught.value.least_bytes)(*arguments).backward()
    assert usage.peak <= caught.value.least_bytes


def test_scratch_that_grows_in_a_later_run_is_noticed():
    @torch.library.custom_op("tests::hungry", mutates_args=())
    def hungry(x: torch.Tensor) -> torch.Tensor:
        return x + torch.ones(int(x), dtype=torch.uint8)[0]

    hungry.register_fake(torch.empty_like)
    step = compiled(lambda x: hungry(x) * 2, MiB)
    for _ in range(3):
        step(torch.ones(1))
    with pytest.warns(memstow.BudgetWarning, match=r"takes 2\.0 MiB"):
        [step(torch.tensor([2.0 * MiB])) for _ in range(2)]


@pytest.mark.parametrize("budget", [None, MiB])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_budget_that_no_graph_holds_warns_once_and_names_fit(budget, is_in_place):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None))
    if is_in_place:
        model.compile(backend="memstow", options={"budget": budget})
    step = model if is_in_place else compiled(model, budget)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            step(torch.randn(8, 4))
    messages = [str(each.message) for each in caught if each.category is memstow.BudgetWarning]
    assert ["no effect" in text and "memstow.fit" in text for text in messages] == [True] * bool(
        budget
    )


def test_a_block_between_modules_that_run_in_eager_is_warned_of():
    class Square(nn.Module):
        def forward(self, x):
            return x * x

    model = nn.Sequential(nn.Linear(4, 4), Square())
    model.compile(backend="memstow", options={"budget": MiB})
    with pytest.warns(memstow.BudgetWarning, match="graph breaks"):
        model(torch.ones(4))


@pytest.mark.filterwarnings("error::memstow.BudgetWarning")
def test_an_error_before_any_graph_is_not_reported_as_a_missing_graph():
    def failing(_):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        compiled(failing, MiB)(torch.ones(1))


@pytest.mark.filterwarnings("error::memstow.BudgetWarning")
def test_layers_under_the_checkpointing_of_transformers_are_in_the_graph():
    tokens, peaks = torch.randint(99, (4, 48)), []

    def train(wrap):
        model = llama(use_cache=False)
        model.gradient_checkpointing_enable()
        step = wrap(lambda: model(tokens, labels=tokens).loss)
        peaks.append(peak_of(lambda: (model.zero_grad(), step().backward())))
        return [each.grad for each in model.parameters()]

    assert_as_eager(train, ["min"])
    assert peaks[1] < peaks[0]


def test_selective_checkpointing_saves_only_what_it_names():
    inner, outer = nn.Linear(32, 512), nn.Linear(512, 32)
    data = torch.randn(256, 32, requires_grad=True)

    def context():
        return create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])

    def block(x):
        wide = inner(x).view(256, 16, 32)
        return wide.bmm(wide.mT).sin().sum() + outer.bias.sum()

    step = compiled(lambda x: checkpoint(block, x, use_reentrant=False, context_fn=context))
    step(data)
    start = memstow.stats().live_bytes
    loss = step(data)
    assert memstow.stats().live_bytes - start == pytest.approx(256 * 16 * 16 * 4, abs=4096)
    assert torch.equal(*(torch.autograd.grad(y, data)[0] for y in (loss, block(data))))


def test_under_accumulation_peaks_fall_as_the_budget_does():
    model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(256, 256), nn.Tanh())))
    data = torch.randn(64, 256)

    def loss():
        return model(data).sum()

    def accumulated(step):
        model.zero_grad()
        peak = peak_of(lambda: step().backward())
        return peak, [each.grad for each in model.parameters()]

    budgets = 100 * MiB, least_budget(loss), "min"
    runs = [accumulated(step) for step in (loss, *(compiled(loss, each) for each in budgets))]
    peaks = [peak for peak, _ in runs]
    assert peaks[0] * 1.02 >= peaks[1] >= peaks[2] > peaks[3]
    assert all(all(map(torch.equal, gradients, runs[0][1])) for _, gradients in runs)
    with pytest.warns(memstow.BudgetWarning, match="autograd.grad"):
        torch.autograd.grad(compiled(loss, budgets[1])(), list(model.parameters()))


@torch.library.custom_op("tests::store", mutates_args=("cache",))
def store(cache: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor) -> None:
    cache[slots] = rows


def through_a_flat_view(cache, rows, slots):
    cache.view(-1, 64)[slots] = rows
    return cache[0, :4].sum()


def layer_by_layer(cache, rows, slots):
    for layer in cache.unbind():
        layer.index_copy_(0, slots, rows)
        rows = rows + layer[:8].tanh()
    return rows


def into_a_slice_of_a_slice(cache, rows, _):
    cache[1][100:108, :32].add_(rows[:, :32]).mul_(2)
    cache[2].T[:, :8] = rows.T
    return cache[1, 100] + 1


def by_a_custom_op(cache, rows, slots):
    store(cache[0], rows, slots)
    store(cache[3], rows + cache[0, slots], slots)
    return cache[3, slots]


def reading_the_old_part_later(cache, rows, slots):
    old = cache[0].clone()
    doubled = cache[0] * 2
    total = cache[0, :8] + rows
    cache[0] = doubled
    cache[1] = cache[0]
    cache[0].index_add_(0, slots, rows)
    return old[:8], doubled[:8], total


def transposing_a_part(cache, _rows, _slots):
    cache[0, :64] = cache[0, :64].T * 2
    cache[1, :64].copy_(cache[1, :64].T.sin())


@pytest.mark.parametrize(
    ("write", "is_small"),
    [
        (through_a_flat_view, True),
        (layer_by_layer, True),
        (into_a_slice_of_a_slice, True),
        (by_a_custom_op, True),
        (reading_the_old_part_later, False),
        (transposing_a_part, True),
    ],
)
def test_a_write_to_part_of_an_input_copies_no_more_than_that(write, is_small):
    peaks = []

    def scenario(wrap):
        cache, rows, slots = torch.randn(4, 2048, 64), torch.randn(8, 64), torch.randperm(99)[:8]
        step, results = wrap(write), []
        peaks.append(peak_of(lambda: results.append(step(cache, rows, slots))))
        return cache, results

    assert_as_eager(scenario)
    assert not is_small or max(peaks) < 64 * 1024


def test_the_inputs_of_a_traced_call_are_not_left_to_the_collector():
    step, start = compiled(lambda cache: torch.cat([cache, cache[:1]])), memstow.stats().live_bytes
    gc.disable()
    try:
        cache = torch.ones(2048, 1024)
        for _ in range(3):
            cache = step(cache)
        assert memstow.stats().live_bytes - start < 1.1 * cache.nbytes
    finally:
        gc.enable()


def test_generation_with_a_static_cache_takes_no_more_than_eager():
    model, prompt = llama(head_dim=128, pad_token_id=0).eval(), torch.randint(3, 99, (1, 8))
    results = []

    def generate():
        cache = transformers.StaticCache(model.config, 1024)
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        results.append(model.generate(prompt, past_key_values=cache, **options))

    eager = peak_of(generate)
    model.compile(backend="memstow")
    assert peak_of(generate) <= 1.02 * eager
    assert torch.equal(results[0], results[-1])
    assert last_report().name.startswith("LlamaForCausalLM.forward (modeling_llama.py:")


def test_explain_shows_the_worst_shape_and_the_class_of_the_model():
    step = compiled(nn.Sequential(nn.Linear(64, 64), nn.GELU()), 8 * MiB, dynamic=True)
    for rows in (30, 900, 20):
        step(torch.ones(rows, 64))
    report = last_report()
    assert report.name.startswith("Sequential.forward (container.py:")
    assert (report.input_shapes, report.worst.input_shapes) == (((20, 64),), ((900, 64),))
    assert report.worst.peak_bytes > 10 * report.peak_bytes
    assert "at 900 x 64" in str(report)


def test_a_refusal_names_what_sets_the_floor():
    with pytest.raises(memstow.BudgetError, match="One mm with a result of 1,024 x 512 alone"):
        compiled(lambda a, b: (a.sin() @ b)[0].sum(), 99)(torch.ones(1024, 2), torch.ones(2, 512))
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    with pytest.raises(memstow.BudgetError, match=r"The gradients alone take 1\.0 MiB"):
        compiled(model, 99)(torch.ones(256))


def test_the_gradient_of_a_sliced_output_is_not_copied():
    data = torch.randn(64, 32, 128, requires_grad=True)

    def inner_rows(x):
        return x.sin()[:, 1:-1]

    def step_of(function):
        return lambda: torch.autograd.grad(y := function(data), data, torch.ones(y.shape))

    assert peak_of(step_of(compiled(inner_rows))) <= peak_of(step_of(inner_rows))


def test_outputs_that_are_views_of_one_result_keep_the_budget():
    data = torch.randn(256, 256, requires_grad=True)

    def parts(x):
        return x.sin().tensor_split([10, 99])

    budget = least_budget(parts, data)
    with measured() as usage:
        outputs = compiled(parts, budget)(data)
        torch.autograd.backward(outputs, [*map(torch.ones_like, outputs)])
    assert usage.peak <= budget


def test_a_copied_gradient_that_passes_the_budget_is_warned_of():
    data = torch.randn(256, 256, requires_grad=True)
    step = compiled(lambda x: x.sin(), least_budget(lambda x: x.sin(), data))
    with pytest.warns(memstow.BudgetWarning, match="copied to other strides"):
        step(data).backward(torch.ones(256, 256).T)


def test_zero_grad_between_forward_and_backward_is_not_taken_for_accumulation():
    model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(256, 256), nn.Tanh())))
    step, peaks = compiled(lambda x: model(x).sum(), "min"), []
    for _ in range(4):
        loss = step(torch.ones(64, 256))
        model.zero_grad()
        loss.backward()
        peaks.append(last_report().peak_bytes)
    assert peaks[2:] == peaks[:1] * 2
