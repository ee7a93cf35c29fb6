"""Runs PyTorch's OpInfo samples and their gradients under the hook, the recorder and the backend.

Each must give the bits that it gives without memstow. For the few ops whose bits `torch.compile`
itself changes, the backend must give those of PyTorch's aot_eager. A sample that raises in stock
PyTorch, or for which no graph is compiled, proves nothing and is counted apart.
"""

import argparse
import hashlib
import logging
import sys
import warnings
from functools import partial
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import memstow
from bits import bytes_of
from memstow.torch._device import interface_for
from memstow.torch._fit.recompute.recorder import IDLE, RECORD, Recorder

# Their results hold bytes that were never written.
UNDEFINED = ("empty", "resize_", "resize_as_")
# By default it searches with pivots that it never sets, in stock PyTorch too.
UNREPEATABLE = ("linalg.lstsq",)
# PyTorch uses another formula for their gradients while it traces.
CHANGED_BY_TRACING = ("as_strided", "masked.prod", "unfold")


def samples_of(op, most):
    torch.manual_seed(0)
    dtype = next(
        (
            t
            for t in (torch.float32, torch.int64, torch.complex64)
            if t in op.supported_dtypes("cpu")
        ),
        None,
    )
    if dtype is None or any(part in op.name for part in (*UNDEFINED, *UNREPEATABLE)):
        return []
    has_gradient = op.supports_autograd and dtype != torch.int64
    samples = list(islice(op.sample_inputs("cpu", dtype, requires_grad=has_gradient), 60))
    # The first are often empty.
    samples.sort(
        key=lambda each: -min(each.input.numel(), 20) if torch.is_tensor(each.input) else 0
    )
    return samples[:most]


def digest(op, sample, wrap=lambda function: function):
    """Returns bytes for a result, and the name of its type for an exception."""

    def call(args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.clone(), (args, kwargs))
        return op.op(*args, **kwargs)

    def fresh(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def differentiable(tree):
        return [each for each in tree_leaves(tree) if torch.is_tensor(each) and each.requires_grad]

    operands = tree_map_only(torch.Tensor, fresh, ((sample.input, *sample.args), sample.kwargs))
    torch.manual_seed(0)
    try:
        results = tree_leaves(wrap(call)(*operands))
        if (outputs := differentiable(results)) and (inputs := differentiable(operands)):
            slopes = [torch.randn_like(each) for each in outputs]
            results += torch.autograd.grad(outputs, inputs, slopes, allow_unused=True)
    except Exception as error:
        return type(error).__name__
    parts = [
        (*each.shape, each.dtype, bytes_of(each).numpy().tobytes())
        if torch.is_tensor(each)
        else each
        for each in results
    ]
    return hashlib.sha256(repr(parts).encode()).digest()


def compiled(op, sample, backend):
    torch.compiler.reset()
    return digest(op, sample, lambda function: torch.compile(function, backend=backend))


def check_hook(every):
    """Returns the names of the ops that have each outcome, with one entry for each sample."""
    cases = [(op, sample) for op in op_db[::every] for sample in samples_of(op, 20)]
    stock = [digest(*case) for case in cases]
    memstow.install()
    before = memstow.stats().allocations
    outcomes = {"agree": [], "differ": [], "raise in stock PyTorch too": []}
    for (op, sample), expected in zip(cases, stock, strict=True):
        if digest(op, sample) != expected:
            outcome = "differ"
        else:
            outcome = "agree" if isinstance(expected, bytes) else "raise in stock PyTorch too"
        outcomes[outcome].append(op.full_name)
    assert memstow.stats().allocations > before, "no tensor came from the hook"
    return outcomes


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, anchor, *tensors):
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def dropping(recorder, notes, function):
    """Drops all that a function saves and returns, and then has its results brought back."""

    def call(*operands):
        leaves, layout = tree_flatten(function(*operands))
        saved = Saving.apply(torch.ones(1, requires_grad=True), *filter(torch.is_tensor, leaves))
        leaves = [torch.Tensor if torch.is_tensor(each) else each for each in leaves]
        recorder.panel.limit = 0
        recorder.enter(sees_ops=True)
        torch.empty(1)
        recorder.panel.limit = 2**62
        tensors = iter(saved.grad_fn.saved_tensors)
        notes[:] = recorder.take_notes()
        return tree_unflatten([next(tensors) if x is torch.Tensor else x for x in leaves], layout)

    return call


def check_recorder(every):
    """A result is kept if it is a view of an input, has no bytes, or has no recipe."""
    recorder = Recorder(interface_for(torch.device("cpu")), lambda _: None)
    recorder.panel.least_dropped_bytes = 1
    names = "agree", "differ", "are kept", "raise in stock PyTorch too"
    outcomes = {name: [] for name in names}
    for op in op_db[::every]:
        for sample in samples_of(op, 20):
            if torch.is_tensor(sample.input) and not sample.input.numel():
                continue
            expected = digest(op, sample)
            recorder.panel.mode, recorder.panel.limit = RECORD, 2**62
            # Each sample has a number of its own, so that one's failure does not hide another's.
            recorder.panel.place += 1
            recorder.trim(begins_pass=True)
            recorder.enter(sees_ops=True)
            found = digest(op, sample, partial(dropping, recorder, notes := []))
            recorder.panel.mode = IDLE
            recorder.enter(sees_ops=False)
            was_recomputed = any(times for _, times, _ in notes)
            recorder.take_notes()
            if found != expected:
                outcome = "differ"
            elif not isinstance(expected, bytes):
                outcome = "raise in stock PyTorch too"
            else:
                outcome = "agree" if was_recomputed else "are kept"
            outcomes[outcome].append(op.full_name)
    return outcomes


def backend_outcome(op, sample):
    if not isinstance(expected := digest(op, sample), bytes):
        return "raise in eager"
    before = memstow.explain().graphs
    if (found := compiled(op, sample, "memstow")) == expected:
        graphs = memstow.explain().graphs
        has_run = graphs and not any(graphs[-1] is old for old in before)
        return "agree" if has_run else "compile no graph"
    is_known = op.full_name in CHANGED_BY_TRACING and isinstance(found, bytes)
    if is_known and found == compiled(op, sample, "aot_eager"):
        return "equal only aot_eager"
    return "differ"


def check_backend(every):
    names = "agree", "differ", "equal only aot_eager", "compile no graph", "raise in eager"
    outcomes = {name: [] for name in names}
    for op in op_db[::every]:
        for sample in samples_of(op, 1):
            outcomes[backend_outcome(op, sample)].append(op.full_name)
    return outcomes


def summarize(title, outcomes):
    counts = ", ".join(f"{len(names):,} {outcome}" for outcome, names in outcomes.items())
    print(f"{title}: {counts}")
    for outcome, names in outcomes.items():
        if names and outcome != "agree":
            print(f"  {outcome}: {', '.join(sorted(set(names)))}", flush=True)
    return bool(outcomes["agree"]) and not outcomes["differ"]


def main(hook_every, recorder_every, backend_every):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    passes = [
        summarize("samples under the hook", check_hook(hook_every)),
        summarize("samples under the recorder", check_recorder(recorder_every)),
        summarize("samples under the backend", check_backend(backend_every)),
    ]
    sys.exit(0 if all(passes) else "some samples differ, or none agree")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hook-every", type=int, default=1, metavar="N", help="take every Nth op")
    parser.add_argument("--recorder-every", type=int, default=1, metavar="N")
    parser.add_argument("--backend-every", type=int, default=1, metavar="N")
    main(**vars(parser.parse_args()))
