"""Checks the backend's two promises about memory, on OpInfo samples and on families of models.

An accepted budget is not passed without a warning, and with no budget the peak is within 2% of
eager's. Each case is tried at the least budget that it accepts, with seeded real values.
"""

import argparse
import gc
import logging
import sys
import warnings
from collections import defaultdict
from functools import partial

import torch
import transformers
from opinfo import samples_of
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import memstow
from harness import compiled, measured

SILENT, LARGER = "pass their budget in silence", "take more than eager"
# While Dynamo traces, it holds three copies of the generator's state and a few scalars.
TRACING_BYTES = 3 * torch.get_rng_state().nbytes + 64
TEXT = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
DECODER = TEXT | {"num_hidden_layers": 2, "num_key_value_heads": 4, "use_cache": False}
ENCODER = TEXT | {"num_hidden_layers": 2}
PAIR = {"vocab_size": 300, "d_model": 64, "decoder_start_token_id": 0, "use_cache": False}
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
IMAGES = {"image_size": 64, "num_labels": 10}
FAMILIES = {
    "Llama": ("ForCausalLM", DECODER),
    "Qwen3": ("ForCausalLM", DECODER | {"head_dim": 16}),
    "Gemma2": ("ForCausalLM", DECODER | {"head_dim": 16}),
    "GPTNeoX": ("ForCausalLM", ENCODER | {"use_cache": False}),
    "Bert": ("ForMaskedLM", ENCODER),
    "Albert": ("ForMaskedLM", ENCODER),
    "T5": ("ForConditionalGeneration", PAIR | {"d_ff": 128, "d_kv": 8, "num_layers": 1}),
    "Bart": ("ForConditionalGeneration", PAIR | BART),
    "ViT": ("ForImageClassification", ENCODER | IMAGES | {"patch_size": 8}),
    "Swin": (
        "ForImageClassification",
        IMAGES | {"depths": [2], "num_heads": [3], "window_size": 4},
    ),
    "ResNet": ("ForImageClassification", IMAGES | {"depths": [1, 1], "hidden_sizes": [32, 64]}),
    "ConvNext": ("ForImageClassification", IMAGES | {"depths": [1] * 4, "hidden_sizes": [32] * 4}),
}


def family_case(name):
    """A function of no arguments, and the leaves that get its gradients."""
    torch.manual_seed(0)
    head, sizes = FAMILIES[name]
    model = getattr(transformers, name + head)(getattr(transformers, f"{name}Config")(**sizes))
    if "image_size" in sizes:
        data, labels = torch.randn(8, 3, 64, 64), torch.randint(10, (8,))
    else:
        data = labels = torch.randint(3, 300, (8, 64))
    return lambda: model(data, labels=labels).loss, list(model.parameters())


def sample_case(op, sample):
    operands = (sample.input, *sample.args), sample.kwargs

    def call():
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, operands)
        return op.op(*args, **kwargs)

    return call, [each for each in tree_leaves(operands) if torch.is_tensor(each) and each.is_leaf]


def peak_of(function, leaves):
    for leaf in leaves:
        leaf.grad = None
    torch.manual_seed(0)
    with measured() as usage:
        outputs = [y for y in tree_leaves(function()) if torch.is_tensor(y) and y.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, [torch.ones_like(each) for each in outputs])
    return usage.peak


def outcomes_of(function, leaves):
    """Yields what became of one case with no budget, and then at its least, with the figures."""
    try:
        eager = min(peak_of(function, leaves) for _ in range(2))
    except Exception:
        yield "raise in eager", ""
        return
    torch.compiler.reset()
    step = compiled(function)
    peak = [peak_of(step, leaves) for _ in range(2)][-1]
    yield LARGER if peak > 1.02 * eager else "take no more than eager", f"{peak:,} for {eager:,}"
    budget = 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", memstow.BudgetWarning)
        # A function with several graphs is refused once for each that needs more.
        while True:
            torch.compiler.reset()
            caught.clear()
            try:
                step = compiled(function, budget)
                first, *later = (peak_of(step, leaves) for _ in range(3))
                peak = max(first - TRACING_BYTES, *later)
                break
            except memstow.BudgetError as error:
                if not error.least_bytes or error.least_bytes <= budget:
                    yield "cannot have a budget", ""
                    return
                budget = error.least_bytes
    has_warned = any(each.category is memstow.BudgetWarning for each in caught)
    outcome = "keep their budget" if peak <= budget else "warn" if has_warned else SILENT
    yield outcome, f"{peak:,} for {budget:,}"


def sweep(title, cases):
    found = defaultdict(list)
    for name, make in cases:
        for outcome, figures in outcomes_of(*make()):
            found[outcome].append(f"{name} ({figures})")
    if not found:
        return True
    print(f"{title}: " + ", ".join(f"{len(names)} {outcome}" for outcome, names in found.items()))
    for fault in {SILENT, LARGER} & found.keys():
        print(f"  {fault}: {', '.join(found[fault])}", flush=True)
    return SILENT not in found and LARGER not in found


def main(every, families):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    memstow.install()
    gc.freeze()
    samples = (
        (op.full_name, partial(sample_case, op, sample))
        for op in (op_db[::every] if every else ())
        for sample in samples_of(op, 1)
    )
    models = ((name, partial(family_case, name)) for name in families)
    sys.exit(not all([sweep("samples", samples), sweep("models", models)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth op")
    parser.add_argument("--families", nargs="*", choices=list(FAMILIES), default=list(FAMILIES))
    main(**vars(parser.parse_args()))
