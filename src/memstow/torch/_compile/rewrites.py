"""Changes to a traced graph that keep its bits, and undo what tracing made it cost."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from memstow.torch._compile import in_place, kernels, ops
from memstow.torch._compile.shapes import Symbols
from memstow.torch._compile.traced import Traced, readers, viewed

aten = torch.ops.aten


def rewrite(traced: Traced, symbols: Symbols) -> None:
    graph = traced.module.graph
    for node in graph.find_nodes(op="call_function", target=aten.bernoulli.p):
        _shrink_dropout_mask(node, symbols)
    for node in graph.find_nodes(op="call_function", target=aten._safe_softmax.default):
        _use_own_safe_softmax(node)
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if node not in traced.backward:
            _mutate_directly(node, traced, symbols, position)
    for node in list(graph.nodes):
        if node not in traced.backward:
            for changed in ops.written(node):
                _keep_old_value_for_backward(changed, traced)
    _separate_shared_gradients(traced, symbols)


def _shrink_dropout_mask(draw: Node, symbols: Symbols) -> None:
    """Dropout saves a scale as large as its input. Save the mask, and make the scale again."""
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
    if like.dtype != result.dtype or not symbols.determine(*like.shape, *like.stride()):
        return
    draw.target = kernels.dropout_mask
    draw.args = [*like.shape], [*like.stride()], draw.args[1]
    with like.fake_mode:
        draw.meta["val"] = torch.empty_like(like, dtype=torch.uint8)
    scale.target = kernels.dropout_scale
    scale.args = draw, [*result.stride()], result.dtype, scale.args[1]
    if not empty.users:
        draw.graph.erase_node(empty)


def _use_own_safe_softmax(node: Node) -> None:
    scores = ops.fake_of(node.args[0])
    if ops.is_known(node) and scores.dtype == ops.fake_of(node).dtype and scores.dim() > 0:
        sizes = [size for size in scores.shape if isinstance(size, int)]
        if 0 not in sizes:
            node.target, node.args, node.kwargs = kernels.safe_softmax, node.args[:2], {}


def _mutate_directly(
    copy: Node, traced: Traced, symbols: Symbols, position: dict[Node, int]
) -> None:
    """`cache[i] = x` is traced as a new cache that is copied back. Write into the old one."""
    target, new = copy.args[:2]
    if not (isinstance(target, Node) and isinstance(new, Node) and target.op == "placeholder"):
        return
    layout = symbols.layout(ops.fake_of(target))
    output = copy.graph.output_node()
    chain: list[Node] = []
    node = new
    while True:
        later = readers(node) - {copy}
        is_late = chain and any(position[other] > position[chain[-1]] for other in later)
        if is_late or output in later or not later.isdisjoint(traced.backward):
            return
        if node is target:
            break
        if 0 not in in_place.forms(node.target) or in_place.needs_contiguous(node.target):
            return
        source, *others = node.all_input_nodes
        if (
            node.target is aten.clone.default
            or not ops.is_known(node)
            or symbols.layout(ops.fake_of(node)) != layout
            or source is not node.args[0]
            or source in ops.leaves([*node.args[1:], *node.kwargs.values()])
            or any(viewed(other) is source for other in others)
        ):
            return
        chain.append(node)
        node = source
    copy.replace_all_uses_with(target)
    copy.graph.erase_node(copy)
    for node in chain:
        node.replace_all_uses_with(target)
        node.meta |= {"writes": target, "val": None}


def _keep_old_value_for_backward(changed: Node, traced: Traced) -> None:
    """In the functional graph, backward reads an input as it was before forward changed it."""
    if changed.op != "placeholder" or readers(changed).isdisjoint(traced.backward):
        return
    first_op = next(node for node in changed.graph.nodes if node.op != "placeholder")
    with changed.graph.inserting_before(first_op):
        old = _add_call(_exact_copy, changed)
    for user in list(changed.users):
        if user is not old and user.op != "output" and changed not in ops.written(user):
            user.replace_input_with(changed, old)


def _exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _separate_shared_gradients(traced: Traced, symbols: Symbols) -> None:
    """Autograd would adopt two views of the same bytes as two `.grad`s."""
    output = traced.module.graph.output_node()
    gradients, seen = traced.gradients, set()
    for index, node in enumerate(gradients):
        if not isinstance(node, Node):
            continue
        root = viewed(node)
        part, whole = (symbols.layout(ops.fake_of(item)) for item in (node, root))
        if root in seen and part and whole and part.element_count == whole.element_count:
            with output.graph.inserting_before(output):
                gradients[index] = _add_call(aten.clone.default, node)
            traced.backward.add(gradients[index])
        seen.add(root)
    if gradients:
        output.args = ([*traced.outputs, *gradients],)


def _add_call(function: Callable[..., Any], source: Node) -> Node:
    node = source.graph.call_function(function, (source,))
    fake = ops.fake_of(source)
    with fake.fake_mode:
        node.meta["val"] = function(fake)
    return node
