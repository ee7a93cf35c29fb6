"""Shortens the backward pass of a cross-entropy with recomputed logits. It changes rounding."""

import torch
from torch.fx import GraphModule, Node

from memstow.torch._compile.ir import kernels, ops

aten = torch.ops.aten


def rewrite(module: GraphModule) -> None:
    """Three kernels of the logits' size become one, which can work in place."""
    target = aten._log_softmax_backward_data.default
    for node in module.graph.find_nodes(op="call_function", target=target):
        spread, logs, dim = node.args[:3]
        if not (isinstance(spread, Node) and isinstance(logs, Node)):
            continue
        if (
            spread.target is not aten.nll_loss_backward.default
            or logs.target is not aten._log_softmax.default
        ):
            continue
        logits, fake = logs.all_input_nodes[0], ops.fake_of(node)
        # In half precision, the one kernel would round more often than the three.
        is_wide = ops.fake_of(logits).dtype is fake.dtype and fake.dtype.itemsize >= 4
        if is_wide and fake.dim() == 2 and {dim, logs.args[1]} <= {1, -1} and not spread.kwargs:
            of_loss, _, *settings = spread.args
            node.target, node.args = kernels.cross_entropy_gradient, (logits, of_loss, *settings)
