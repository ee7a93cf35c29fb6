"""Graph passes for tensors that the caller sees: mutated inputs, and gradients that alias."""

import torch
from torch.fx import Node

from memstow.torch._compile import internals
from memstow.torch._compile.ir import kernels, ops
from memstow.torch._compile.ir.shapes import Symbols, is_plain
from memstow.torch._compile.ir.traced import TracedGraph, readers, view_base
from memstow.torch._compile.passes import in_place, mutation

aten = torch.ops.aten


def rewrite(traced: TracedGraph, symbols: Symbols) -> None:
    graph = traced.module.graph
    for node in traced.calls_of(aten.copy.default):
        _shrink_assignment(node, symbols)
    mutation.write_directly(traced, symbols)
    for node in list(graph.nodes):
        if node not in traced.backward:
            for changed in ops.written(node):
                # In the functional graph, backward reads the input as it was before the mutation,
                # so it needs a copy.
                if changed.op == "placeholder" and readers(changed) & traced.backward:
                    traced.copy_input(changed)
    _separate_shared_gradients(traced, symbols)


def _shrink_assignment(copy: Node, symbols: Symbols) -> None:
    """Removes a needless copy from an assignment such as `x[i] = y`.

    Tracing first puts `y` in a copy of all of `x`, and scatters from there.
    """
    old, new = copy.args[:2]
    if not (isinstance(old, Node) and isinstance(new, Node) and ops.is_known(copy)):
        return
    if any(user.target not in in_place.SCATTERS or user.args[0] is copy for user in copy.users):
        return
    fake = ops.fake_of(copy)
    wanted, given = symbols.layout(fake), symbols.layout(ops.fake_of(new))
    fits = wanted and given and (wanted.dtype, wanted.sizes) == (given.dtype, given.sizes)
    if fits and view_base(new) is not view_base(old):
        copy.replace_all_uses_with(new)
        copy.graph.erase_node(copy)
    elif symbols.determine(*fake.shape):
        copy.target, copy.args = kernels.converted, (new, [*fake.shape], fake.dtype, fake.device)
        copy.kwargs, copy.meta["val"] = {}, fake.new_empty(fake.shape)


def inputs_that_may_change(traced: TracedGraph) -> list[Node]:
    """Finds the inputs that the caller may change between forward and backward.

    Eager does not save these, so a kernel that reads one cannot be recomputed. If such an input is
    small beside what is computed from it, this also makes its readers use a copy.
    """
    found = []
    for node in traced.inputs:
        fake, users = ops.fake_of(node), readers(node)
        if not is_plain(fake) or node in traced.parameters or not users.isdisjoint(traced.backward):
            continue
        if any(internals.checkpoint_region(user) is not None for user in users):
            continue
        found.append(node)
        results = [f for f in ops.leaves([*map(ops.fake_of, users)]) if is_plain(f)]
        is_small = any(
            2 * internals.nbytes_hint(fake) <= internals.nbytes_hint(result) for result in results
        )
        if is_small and _is_only_read(node):
            traced.copy_input(node)
    return found


def _is_only_read(node: Node) -> bool:
    """Whether only known kernels read the node, and none at a fixed offset in its storage."""
    return all(
        _is_only_read(user) and "as_strided" not in str(user.target)
        if ops.is_view(user)
        else ops.is_size_query(user) or (ops.is_known(user) and not ops.written(user))
        for user in node.users
    )


def _separate_shared_gradients(traced: TracedGraph, symbols: Symbols) -> None:
    """Clones a gradient that aliases another, so that two `.grad`s never share their bytes."""
    output = traced.module.graph.output_node()
    gradients, seen = traced.gradients, set()
    for index, node in enumerate(gradients):
        if not isinstance(node, Node):
            continue
        root = view_base(node)
        part, whole = (symbols.layout(ops.fake_of(item)) for item in (node, root))
        if root in seen and part and whole and part.element_count == whole.element_count:
            with ops.fake_of(node).fake_mode:
                fake = ops.fake_of(node).clone()
            gradients[index] = traced.insert(output, aten.clone.default, node, fake=fake)
            traced.backward.add(gradients[index])
        seen.add(root)
    if gradients:
        output.args = ([*traced.outputs, *gradients],)
