"""Bit-exact graph passes that shrink the tensors saved for backward."""

import torch
from torch.fx import Node

from memstow.torch._compile.ir import kernels, ops
from memstow.torch._compile.ir.shapes import Symbols
from memstow.torch._compile.ir.traced import TracedGraph, readers, view_base
from memstow.torch._device import interface_for

aten = torch.ops.aten

# These look only at the sizes and strides of their second operand.
_POOL_GRADIENTS = (
    aten._adaptive_avg_pool2d_backward.default,
    aten.avg_pool2d_backward.default,
    aten.avg_pool3d_backward.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
)


def rewrite(traced: TracedGraph, symbols: Symbols) -> None:
    for node in traced.calls_of(aten.bernoulli.p):
        _shrink_dropout_mask(node, symbols)
    for node in traced.calls_of(aten._safe_softmax.default):
        _use_own_safe_softmax(node)
    for node in traced.calls_of(aten.convolution_backward.default):
        _split_convolution_backward(node, traced)
    for node in traced.calls_of(aten.max_pool2d_with_indices_backward.default):
        _shrink_pool_indices(node, traced, symbols)
    for node in traced.calls_of(aten.convolution_backward.default, *_POOL_GRADIENTS):
        _use_placeholder_for_unread(node, traced, symbols)


def _shrink_dropout_mask(draw: Node, symbols: Symbols) -> None:
    """Saves dropout's mask as bytes, in place of a scale tensor as large as its input."""
    empty, scale = draw.all_input_nodes[0], next(iter(draw.users), draw)
    if (
        empty.target is not aten.empty_like.default
        or scale.target is not aten.div.Scalar
        or len(draw.users) != 1
        or draw.kwargs
        or not ops.is_known(draw)
    ):
        return
    like, result = ops.fake_of(empty), ops.fake_of(scale)
    if not interface_for(like.device).has_tested_kernels:
        return
    if like.dtype != result.dtype or not symbols.determine(*like.shape, *like.stride()):
        return
    draw.target = kernels.dropout_mask
    draw.args = [*like.shape], [*like.stride()], draw.args[1], like.device
    with like.fake_mode:
        draw.meta["val"] = torch.empty_like(like, dtype=torch.uint8)
    scale.target = kernels.dropout_scale
    scale.args = draw, [*result.stride()], result.dtype, scale.args[1]
    if not empty.users:
        draw.graph.erase_node(empty)


def _use_own_safe_softmax(node: Node) -> None:
    """Replaces attention's softmax with memstow's, which needs no second copy of the scores."""
    scores = ops.fake_of(node.args[0])
    # Its look at the mask would make the program wait for a GPU.
    if interface_for(scores.device).is_asynchronous:
        return
    if ops.is_known(node) and scores.dtype == ops.fake_of(node).dtype and scores.dim() > 0:
        sizes = [size for size in scores.shape if isinstance(size, int)]
        if 0 not in sizes:
            node.target, node.args, node.kwargs = kernels.safe_softmax, node.args[:2], {}


def _split_convolution_backward(node: Node, traced: TracedGraph) -> None:
    """Splits a convolution's backward into the input's gradient and the weight's.

    They are two kernels anyway. Once apart, the weight's gradient can wait until memory is free.
    """
    operands, (for_input, for_weight, for_bias) = node.args[:-1], ops.argument(node, "output_mask")
    if not (for_input and for_weight and ops.is_known(node)):
        return
    with node.graph.inserting_before(node):
        weights = node.graph.node_copy(node)
    weights.args = *operands, [False, True, for_bias]
    node.args = *operands, [True, False, False]
    input_fake, *weight_fakes = ops.fake_of(node)
    weights.meta["val"], node.meta["val"] = (None, *weight_fakes), (input_fake, None, None)
    for part in list(node.users):
        if part.args[1] != 0:
            part.replace_input_with(node, weights)
    if node in traced.backward:
        traced.backward.add(weights)


def _shrink_pool_indices(node: Node, traced: TracedGraph, symbols: Symbols) -> None:
    """Saves max pooling's indices in two bytes each, where eager takes eight."""
    _, source, window, stride, padding, dilation, _, indices = node.args
    width = ops.fake_of(source).shape[-1]
    if not isinstance(indices, Node) or indices in traced.backward or node not in traced.backward:
        return
    if readers(view_base(indices)) != {node} or not (
        ops.is_known(node) and symbols.determine(width)
    ):
        return
    settings = [_pair(part) for part in (window, stride or window, padding, dilation)]
    if not all(isinstance(number, int) for number in ops.leaves(settings)):
        return
    fake, indices = ops.fake_of(indices), view_base(indices)
    with fake.fake_mode:
        small = torch.empty_like(fake, dtype=torch.int16)
    packed = traced.insert(
        indices.next, kernels.pack_pool_indices, indices, width, *settings, fake=small
    )
    traced.backward.discard(packed)
    packed.meta = indices.all_input_nodes[0].meta | {"val": small}
    node.meta["saved_in_eager"] = [indices]
    node.update_arg(
        7, traced.insert(node, kernels.unpack_pool_indices, packed, width, settings[1], fake=fake)
    )


def _pair(numbers: object) -> list[object]:
    return (list(ops.leaves(numbers)) * 2)[:2]


def _use_placeholder_for_unread(node: Node, traced: TracedGraph, symbols: Symbols) -> None:
    """Gives backward an empty placeholder for an input of which it reads only the shape.

    Eager saves the whole input of a pool or of a frozen convolution for that purpose.
    """
    source = node.args[1]
    if not (isinstance(source, Node) and _reads_only_shape(node) and ops.is_known(node)):
        return
    root, fake = view_base(source), ops.fake_of(source)
    if root.op != "call_function" or root in traced.backward or node not in traced.backward:
        return
    is_saved_anyway = any(
        other.op == "output" or (other in traced.backward and not _reads_only_shape(other))
        for other in readers(root)
    )
    if not is_saved_anyway and symbols.determine(*fake.shape, *fake.stride()):
        layout = [*fake.shape], [*fake.stride()], fake.dtype, fake.device
        with fake.fake_mode:
            blank = kernels.blank(*layout)
        node.meta["saved_in_eager"] = [*node.meta.get("saved_in_eager", ()), source]
        node.update_arg(1, traced.insert(node, kernels.blank, *layout, fake=blank))


def _reads_only_shape(node: Node) -> bool:
    if node.target is aten.convolution_backward.default:
        return not any(ops.argument(node, "output_mask")[1:])
    return node.target in _POOL_GRADIENTS
