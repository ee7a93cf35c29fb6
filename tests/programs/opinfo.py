"""Runs PyTorch's own OpInfo samples, and their gradients, under the hook and under the backend.

Each must give the bits that it gives without memstow. Where `torch.compile` itself changes them,
the backend must give those of PyTorch's aot_eager.
"""

import argparse
import hashlib
import logging
import sys
import warnings
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import memstow
from bits import bytes_of

# Their results hold bytes that were never written.
UNDEFINED = ("empty", "resize_", "resize_as_")
# By default it searches with pivots that it never sets, in stock PyTorch too.
UNREPEATABLE = ("linalg.lstsq",)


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


def main(hook_every, backend_every):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    cases = [(op, sample) for op in op_db[::hook_every] for sample in samples_of(op, 20)]
    stock = [digest(*case) for case in cases]
    memstow.install()
    faults = {
        f"{op.full_name} under the hook"
        for (op, sample), was in zip(cases, stock, strict=True)
        if digest(op, sample) != was
    }
    tried, inherited = 0, []
    for op, sample in [
        (each, one) for each in op_db[::backend_every] for one in samples_of(each, 1)
    ]:
        if isinstance(expected := digest(op, sample), bytes):
            tried += 1
            if (found := compiled(op, sample, "memstow")) == expected:
                continue
            if found == compiled(op, sample, "aot_eager"):
                inherited.append(op.full_name)
            else:
                faults.add(f"{op.full_name} under the backend")
    print(f"{len(cases):,} samples under the hook, and {tried} under the backend")
    print(f"these differ from eager just as aot_eager does: {inherited}")
    sys.exit(f"these differ: {sorted(faults)}" if faults else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hook-every", type=int, default=1, metavar="N", help="take every Nth op")
    parser.add_argument("--backend-every", type=int, default=1, metavar="N")
    main(**vars(parser.parse_args()))
