"""Compares inexact results with a float64 reference, and forces a graph to be sliced."""

import contextlib
import functools
from unittest import mock

import torch

from memstow.torch._compile.planners.budgeted import BudgetPlanner
from memstow.torch._compile.planners.drafts import Draft
from memstow.torch._compile.slicing import search


def inexact(function, budget, kernels="eager", **settings):
    options = {"budget": budget, "exact": False, "kernels": kernels}
    return torch.compile(function, backend="memstow", options=options, **settings)


def assert_as_accurate(actual, eager, reference, note=""):
    """Each error is at most twice eager's. Eager can be lucky, so its error counts as a few
    roundings at least."""
    assert len(actual) == len(eager) == len(reference)
    for index, (ours, theirs, true) in enumerate(zip(actual, eager, reference, strict=True)):
        where = f"result {index} {note}"
        if true is None:
            assert ours is None, where
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs), where
            continue
        error, allowed = ((each.double() - true).norm().item() for each in (ours, theirs))
        rounding = torch.finfo(ours.dtype).eps * true.norm().item()
        assert error <= 2 * max(allowed, rounding), f"{where}: {error:.3g} against {allowed:.3g}"


@contextlib.contextmanager
def sliced_at_random(chance):
    """Replaces the search by a random recipe with random counts of slices, whatever they cost."""

    def choose(planner, request, *_, **__):
        inputs, shape, accumulates = request
        costs = planner._profiler.costs(inputs, shape)
        found = planner._slicer._search(inputs, shape, costs, 1, accumulates, is_limit=False)
        seeds = [seed for each in found._axes._seeds.values() for seed in each]
        if seeds:
            recipe = search.Recipe(chance.choice(seeds), chance.choice(found._axes.roots[-4:]))
            candidates = list(found._with_halvings(recipe, set()))
        if not seeds or not candidates:
            return planner._unsliced(request, costs, uses_cache=False)
        candidate = chance.choice(candidates)
        counts = {
            chain: chance.choice(model.counts[:5]) for chain, model in candidate.models.items()
        }
        schedule = found._schedule(candidate, counts, chance.choice([0, 2**40]), 0)[0]
        is_inference = not planner._program.is_training
        make = functools.partial(
            found._maker.make, channels_last=is_inference and chance.random() < 0.5
        )
        loops = {chain: make(chain, count, 0) for chain, count in counts.items()}
        with mock.patch.object(found, "_largest_slices", lambda chain, *_: loops[chain]):
            draft = search.Attempt(candidate, schedule, dict.fromkeys(counts, 0), 0)
            return Draft.of(found.build(draft, None, 0), shape)

    with mock.patch.object(BudgetPlanner, "_sliced_if_need_be", choose):
        yield
