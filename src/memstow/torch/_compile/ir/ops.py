"""Facts about a traced node: whether it is a view, is random, mutates an operand, and so on."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from memstow._text import words
from memstow.formats._aten import METADATA_READERS
from memstow.torch._compile import internals
from memstow.torch._compile.internals import OpOverload
from memstow.torch._compile.ir import kernels
from memstow.torch._compile.ir.shapes import is_plain

# The results are always views of the first input. A schema says only that they may be.
_VIEWS = words("""
    _conj _fw_primal _indices _make_dual _neg_view _reshape_alias _unpack_dual _unsafe_view _values
    adjoint alias as_strided atleast_1d atleast_2d atleast_3d broadcast_to chunk conj data detach
    diagonal dsplit expand expand_as hsplit imag lift lift_fresh linalg_diagonal mH mT matrix_H
    moveaxis movedim narrow numpy_T permute positive real select slice slice_inverse split
    split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind unflatten unfold
    unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze view view_as view_as_complex
    view_as_real vsplit
""")
aten = torch.ops.aten

_NUMBERS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool
_REARRANGING = words("_unsafe_view alias detach expand permute squeeze t transpose unsqueeze view")
# These ops are never treated as known: their results are not ordinary memory, or they write what
# their schemas say they only read.
_OPAQUE_OPS = words("""
    _efficientzerotensor batch_norm_update_stats mkldnn_rnn_layer mkldnn_rnn_layer_backward
""")
# These take whole numbers or masks, and either only move them or accept zero as an index.
_ACCEPT_ZEROS = words("""
    _to_copy all any cat clone cumsum embedding embedding_dense_backward gather index_select
    max_pool2d_with_indices_backward native_dropout_backward nll_loss_backward nll_loss_forward sum
""")
_ATTENTION_GRADIENTS = {
    f"_scaled_dot_product_{kind}_attention_backward" for kind in ("cudnn", "efficient", "flash")
}


def fake_of(node: object) -> Any:
    """The fake value that tracing gave a node. Anything other than a node is returned as it is."""
    return node.meta.get("val") if isinstance(node, Node) else node


def leaves(tree: object) -> Iterator[Any]:
    if isinstance(tree, list | tuple):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def aten_name(node: Node) -> str | None:
    target = node.target
    is_aten = isinstance(target, OpOverload) and target.namespace == "aten"
    return target.overloadpacket.__name__ if is_aten else None  # type: ignore[union-attr]


def kind(node: Node) -> str:
    """The op's short name for reports, such as "convolution"."""
    name: str = getattr(node.target, "__name__", "call")
    return name.partition(".")[0].strip("_")


def argument(node: Node, name: str) -> Any:
    """The node's argument of this name, or None if it was left out."""
    assert isinstance(node.target, OpOverload)
    position = internals.argument_names(node.target).index(name)
    return node.args[position] if position < len(node.args) else node.kwargs.get(name)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return aten_name(node) in _VIEWS or node.target in (kernels.reshaped, kernels.relabelled)


def only_rearranges(node: Node) -> bool:
    """Whether the node is a view that shows all of its source, such as a transpose."""
    return aten_name(node) in _REARRANGING


def is_size_query(node: Node) -> bool:
    return aten_name(node) in METADATA_READERS and isinstance(fake_of(node), int | torch.SymInt)


def is_arithmetic(node: Node) -> bool:
    """Whether the node is a Python operation on numbers, such as the product of two sizes."""
    fakes = map(fake_of, [node, *node.all_input_nodes])
    return not isinstance(node.target, OpOverload) and all(isinstance(f, _NUMBERS) for f in fakes)


def is_known(node: Node) -> bool:
    """Whether the backend understands how this node uses memory.

    A known op works on plain tensors, keeps none of them, and returns none that aliases another.
    Any other op runs as it was traced, and is never recomputed or run in place.
    """
    target = node.target
    is_own = target in kernels.OWN or getattr(target, "namespace", None) == "memstow"
    if not is_own and target is not torch.ops.prims.convert_element_type.default:
        name = aten_name(node)
        if name is None or name in _OPAQUE_OPS or target.is_view:  # type: ignore[union-attr]
            return False
    fakes = leaves([*map(fake_of, [node, *node.all_input_nodes])])
    is_described = "val" in node.meta or not node.users
    return is_described and all(f is None or isinstance(f, _NUMBERS) or is_plain(f) for f in fakes)


def accepts_zeros(node: Node) -> bool:
    """Whether made-up operands, which are zeros and masks of all true, are surely valid for it."""
    fakes = leaves([*map(fake_of, node.all_input_nodes)])
    tensors = [fake for fake in fakes if isinstance(fake, torch.Tensor)]
    if all(fake.is_floating_point() or fake.is_complex() for fake in tensors):
        return True
    if aten_name(node) in _ATTENTION_GRADIENTS:
        # Its only whole numbers are the seeds of dropout.
        return not argument(node, "dropout_p")
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or node.target in kernels.OWN or aten_name(node) in _ACCEPT_ZEROS


def written(node: Node) -> list[Node]:
    """The arguments that the node mutates."""
    if "writes" in node.meta:
        # A pass has made it write to the candidates at these positions.
        candidates = node.args if isinstance(node.target, OpOverload) else None
        return [(candidates or internals.mutated_tensors(node))[i] for i in node.meta["writes"]]
    if not isinstance(node.target, OpOverload):
        return []
    names = internals.written_arguments(node.target)
    return [leaf for leaf in leaves([argument(node, n) for n in names]) if isinstance(leaf, Node)]


def is_random(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload):
        return target is kernels.dropout_mask
    if "dropout_p" in internals.argument_names(target) and not argument(node, "dropout_p"):
        return False
    return torch.Tag.nondeterministic_seeded in target.tags


def with_generator(node: Node) -> Callable[..., Any] | None:
    """The form of a random op that takes `generator=`.

    None if there is no such form, or if the node already has a generator.
    """
    if node.kwargs.get("generator") is not None:
        return None
    if isinstance(node.target, OpOverload):
        return _overload_with_generator(node.target)
    return kernels.dropout_mask


@functools.cache
def _overload_with_generator(op: OpOverload) -> OpOverload | None:
    names = internals.argument_names(op)
    if "generator" in names:
        return op
    for name in op.overloadpacket.overloads():
        other: OpOverload = getattr(op.overloadpacket, name)
        if sorted(internals.argument_names(other)) == sorted([*names, "generator"]):
            return other
    return None


def without_running_statistics(node: Node) -> tuple[Any, ...] | None:
    """The arguments that recompute a training batch norm without its running statistics.

    They give its first three results. None for any other node, or if the bits could differ.
    """
    if node.target is not aten._native_batch_norm_legit_functional.default:
        return None
    source, weight, bias, mean, _, is_training, momentum, epsilon = node.args
    # The kernel computes in the type of whichever parameter it finds first.
    same_kernel = fake_of(weight or bias or source).dtype == fake_of(mean).dtype
    return (source, weight, bias, True, momentum, epsilon) if is_training and same_kernel else None
