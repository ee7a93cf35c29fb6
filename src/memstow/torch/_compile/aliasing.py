"""Rewrites for tensors that the caller can see: changed inputs, and gradients that share bytes."""

import torch
from torch.fx import Node

from memstow.torch._compile import in_place, ops
from memstow.torch._compile.shapes import Symbols
from memstow.torch._compile.traced import Traced, readers, viewed

aten = torch.ops.aten


def rewrite(traced: Traced, symbols: Symbols) -> None:
    graph = traced.module.graph
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in traced.calls_of(aten.copy_.default):
        if node not in traced.backward:
            _mutate_directly(node, traced, symbols, position)
    for node in list(graph.nodes):
        if node not in traced.backward:
            for changed in ops.written(node):
                _keep_old_value_for_backward(changed, traced)
    _separate_shared_gradients(traced, symbols)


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
    old = traced.insert(first_op, _exact_copy, changed)
    traced.backward.discard(old)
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
            gradients[index] = traced.insert(output, aten.clone.default, node)
            traced.backward.add(gradients[index])
        seen.add(root)
    if gradients:
        output.args = ([*traced.outputs, *gradients],)
