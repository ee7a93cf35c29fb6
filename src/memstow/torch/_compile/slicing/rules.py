"""The ways in which each op can be sliced. An op that is not named here ends a chain.

A rule looks only at the op and the sizes of its operands. It must leave out every dimension along
which one slice's results depend on another slice, other than through a sum.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from memstow._text import words
from memstow.torch._compile.internals import OpOverload
from memstow.torch._compile.ir import kernels
from memstow.torch._compile.ir.sized import Operation, Use
from memstow.torch._compile.ir.sketch import Ref
from memstow.torch._compile.slicing import windows
from memstow.torch._compile.slicing.ways import Piece, Rule, Way, Whole

aten = torch.ops.aten
SUMMED, SAME = Whole.SUMMED, Whole.SAME
_NO_REDUCTION, _MEAN, _SUM = 0, 1, 2

RULES: dict[str, Rule] = {}
AnyRule = TypeVar("AnyRule", bound=Rule)


def ways_of(op: Operation) -> list[Way]:
    """Every way to slice an op into two or more parts."""
    tensors = [*op.operands, *filter(None, op.results)]
    is_aten = isinstance(op.target, OpOverload) and op.target.namespace in ("aten", "prims")
    if not any(op.results) or not (is_aten or op.target in kernels.OWN):
        return []
    if any(each.spec.dtype.is_complex for each in tensors) or 0 in op.result.sizes:
        return []
    if not all(each.spec.is_dense or 0 in each.sizes for each in op.results if each):
        return []
    is_pointwise = torch.Tag.pointwise in getattr(op.target, "tags", ())
    rule = _pointwise if is_pointwise else RULES.get(op.name)
    ways = [*(rule(op) if rule else ()), *windows.ways_of(op)]
    return [way for way in ways if way.size(op) > 1]


def _rule(names: str) -> Callable[[AnyRule], AnyRule]:
    def register(rule: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(words(names), rule))
        return rule

    return register


def _broadcast(operands: Iterable[Use | None], sizes: Sequence[int], dim: int) -> dict[Use, int]:
    """The operands that have this dimension of a tensor to which they are broadcast."""
    found = ((each, dim - len(sizes) + each.rank) for each in operands if each)
    return {each: own for each, own in found if own >= 0 and each.sizes[own] == sizes[dim]}


def _shared(
    op: Operation, dims: Iterable[int], operands: Sequence[Use] | None = None, **settings: Any
) -> list[Way]:
    """A way for each of these dimensions in which the operands and all results are equally long."""
    sliced = op.operands if operands is None else operands
    tensors = [*sliced, *filter(None, op.results)]
    return [
        Way(dict.fromkeys(sliced, dim), [dim] * len(op.results), **settings)
        for dim in dims
        if all(dim < each.rank and each.sizes[dim] == op.result.sizes[dim] for each in tensors)
    ]


def _others(rank: int, dims: int | Iterable[int]) -> list[int]:
    excluded = {dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims)}
    return [dim for dim in range(rank) if dim not in excluded]


def _resizing(name: str) -> Callable[[Piece], list[Ref]]:
    """Writes the call with the piece's sizes as this argument."""
    return lambda piece: piece.call(**{name: list(piece.sizes)})


# Ops on single elements


@_rule("""
    _prelu_kernel _prelu_kernel_backward _to_copy convert_element_type copy elu_backward empty_like
    fill floor_divide full_like hardshrink_backward hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward leaky_relu_backward mish_backward ones_like
    softplus_backward softshrink_backward zeros_like
""")
def _pointwise(op: Operation, **settings: Any) -> list[Way]:
    sizes = op.result.sizes
    if any(each and each.sizes != sizes for each in op.results):
        return []
    return [
        Way(
            _broadcast(op.operands, sizes, dim),
            [dim] * len(op.results),
            takes_any_strides=True,
            **settings,
        )
        for dim in range(len(sizes))
    ]


@_rule("converted")
def _converted(op: Operation) -> list[Way]:
    return _pointwise(op, write=_resizing("sizes"))


@_rule("dropout_scale")
def _dropout_scale(op: Operation) -> list[Way]:
    spec = op.result.spec
    return _pointwise(op, write=lambda piece: piece.call(strides=spec.resized(piece.sizes).strides))


@_rule("full new_full new_ones new_zeros ones zeros")
def _filled(op: Operation) -> list[Way]:
    return _shared(op, range(op.result.rank), [], write=_resizing("size"))


# Ops that work along some dimensions, and keep the others apart


@_rule("""
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data cat
    cumprod cumsum gather glu glu_backward logcumsumexp safe_softmax scatter scatter_add
    slice_scatter sort topk
""")
def _along(op: Operation) -> list[Way]:
    # `cat` passes over an empty operand of one dimension, such as a key-value cache starts as.
    operands = [each for each in op.operands if each.sizes != (0,)]
    return _shared(op, _others(op.result.rank, op["dim"]), operands, takes_any_strides=True)


@_rule("flip roll")
def _flip(op: Operation) -> list[Way]:
    return _shared(op, _others(op.result.rank, op["dims"])) if op["dims"] else []


@_rule("tril triu")
def _triangle(op: Operation) -> list[Way]:
    return _shared(op, range(op.result.rank - 2))


@_rule("repeat")
def _repeat(op: Operation) -> list[Way]:
    return _shared(op, range(op.result.rank)) if op["self"].rank == op.result.rank else []


@_rule("constant_pad_nd")
def _constant_pad(op: Operation) -> list[Way]:
    pairs = [op["pad"][index : index + 2] for index in range(0, len(op["pad"]), 2)]
    return _shared(op, _others(op.result.rank, [-1 - i for i, p in enumerate(pairs) if any(p)]))


@_rule("slice_backward")
def _slice_backward(op: Operation) -> list[Way]:
    return _shared(op, _others(op.result.rank, op["dim"]), write=_resizing("input_sizes"))


@_rule("select_backward stack")
def _with_new_dimension(op: Operation) -> list[Way]:
    new = op["dim"] % op.result.rank
    write = Piece.call if op.name == "stack" else _resizing("input_sizes")
    return [
        Way(dict.fromkeys(op.operands, dim - (dim > new)), [dim], write, takes_any_strides=True)
        for dim in _others(op.result.rank, new)
    ]


@_rule("index_select")
def _index_select(op: Operation) -> list[Way]:
    if not op.result.rank or not op["index"].rank:
        return []
    dim = op["dim"] % op.result.rank
    return [*_shared(op, _others(op.result.rank, dim), [op["self"]]), Way({op["index"]: 0}, [dim])]


@_rule("embedding")
def _embedding(op: Operation) -> list[Way]:
    return _shared(op, range(op["indices"].rank), [op["indices"]])


@_rule("embedding_dense_backward")
def _embedding_backward(op: Operation) -> list[Way]:
    def add_into(piece: Piece, total: Ref) -> None:
        sketch, width = piece.sketch, op.result.sizes[1]
        rows = sketch.reshape(piece.arguments["grad_output"], [-1, width])
        indices = sketch.reshape(piece.arguments["indices"], [-1])
        if op["padding_idx"] >= 0:
            is_padding = sketch.call(aten.eq.Scalar, indices, op["padding_idx"])
            rows = sketch.call(
                aten.masked_fill.Scalar, rows, sketch.reshape(is_padding, [-1, 1]), 0
            )
        sketch.call(aten.index_add_.default, total, 0, indices, rows)

    dims = () if op["scale_grad_by_freq"] else range(op["indices"].rank)
    return [Way(dict.fromkeys(op.operands, dim), [SUMMED], add_into=add_into) for dim in dims]


# Reductions


@_rule("""
    all amax amin any argmax argmin linalg_vector_norm logsumexp max min prod std std_mean var
    var_mean
""")
def _reduction(op: Operation) -> list[Way]:
    source = op["self"]
    kept = _kept_dims(op)
    return [
        Way(
            {source: dim},
            [dim if op["keepdim"] else place] * len(op.results),
            takes_any_strides=True,
        )
        for place, dim in enumerate(kept)
    ]


def _kept_dims(op: Operation) -> list[int]:
    return _others(op["self"].rank, op["dim"]) if op["dim"] or op["dim"] == 0 else []


@_rule("mean sum")
def _sum(op: Operation) -> list[Way]:
    source, ways = op["self"], list(_reduction(op))
    summed = _others(source.rank, _kept_dims(op))
    dtype = op.result.spec.dtype
    # A narrower type would round each element first.
    if torch.promote_types(dtype, source.spec.dtype) is not dtype:
        return ways
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype

    def write(piece: Piece) -> list[Ref]:
        arguments = piece.arguments["self"], summed, bool(op["keepdim"])
        return [piece.sketch.call(aten.sum.dim_IntList, *arguments, dtype=wide)]

    count = math.prod(source.sizes[dim] for dim in summed) if op.name == "mean" else None
    return ways + [
        Way({source: dim}, [SUMMED], write, takes_any_strides=True, divisor=count) for dim in summed
    ]


# Products


@_rule("addmm baddbmm bmm mm")
def _product(op: Operation) -> list[Way]:
    *bias, left, right = op.operands
    sizes = op.result.sizes
    row, column = len(sizes) - 2, len(sizes) - 1
    kept: dict[int, dict[Use, int]] = {dim: {left: dim, right: dim} for dim in range(row)}
    kept |= {row: {left: row}, column: {right: column}}
    ways = [
        Way(operands | _broadcast(bias, sizes, dim), [dim], takes_any_strides=True)
        for dim, operands in kept.items()
    ]
    if bias:
        return ways

    def add_into(piece: Piece, total: Ref) -> None:
        add = aten.baddbmm_.default if row else aten.addmm_.default
        piece.sketch.call(add, total, *piece.arguments.values())

    summed = Way({left: column, right: row}, [SUMMED], add_into=add_into, is_product=True)
    return [*ways, dataclasses.replace(summed, takes_any_strides=True)]


@_rule("""
    _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward
""")
def _attention(op: Operation) -> list[Way]:
    query, key, mask = op["query"], op["key"], op["attn_mask"]
    tensors = [each for each in op.operands if each is not mask]
    scores = (*query.sizes[:3], key.sizes[2])
    ways = _shared(op, (0, 1), tensors)
    # The kernel aligns a causal mask with the first query that it is given.
    if not op["is_causal"]:
        by_query = [each for each in tensors if each not in (key, op["value"])]
        rest = (SUMMED, SUMMED) if op.name.endswith("backward") else (2,)
        ways.append(Way(dict.fromkeys(by_query, 2), (2, *rest), is_product=True))
    for way in ways:
        way.operands = {**way.operands, **_broadcast([mask], scores, way.operands[query])}
    return ways


@_rule("convolution")
def _convolution(op: Operation) -> list[Way]:
    return _shared(op, [0], [op["input"]], takes_any_strides=True)


@_rule("convolution_backward")
def _convolution_backward(op: Operation) -> list[Way]:
    reads_input = any(op["output_mask"][1:])
    operands = {op["grad_output"]: 0} | ({op["input"]: 0} if reads_input else {})
    blanks = {} if reads_input else {op["input"]: 0}
    return [Way(operands, [0, SUMMED, SUMMED], blanks=blanks, is_product=True)]


# Normalizations


@_rule("native_layer_norm")
def _layer_norm(op: Operation) -> list[Way]:
    return _shared(op, range(op["input"].rank - len(op["normalized_shape"])), [op["input"]])


@_rule("native_layer_norm_backward")
def _layer_norm_backward(op: Operation) -> list[Way]:
    dims = range(op["input"].rank - len(op["normalized_shape"]))
    return [_normalized(op, dim, "grad_out input mean rstd", SUMMED) for dim in dims]


@_rule("native_group_norm native_group_norm_backward")
def _group_norm(op: Operation) -> list[Way]:
    is_backward = op.name.endswith("backward")
    way = _normalized(op, 0, "grad_out input mean rstd", SUMMED if is_backward else 0)
    way.write = lambda piece: piece.call(N=piece.sizes[0])
    return [way] if op.results[0] else []


@_rule("""
    _native_batch_norm_legit _native_batch_norm_legit_no_training native_batch_norm
    native_batch_norm_backward
""")
def _batch_norm(op: Operation) -> list[Way]:
    """In training, and in instance norm, the statistics couple all but the channels."""
    rank, is_backward = op["input"].rank, op.name.endswith("backward")
    if op["training"] or op["train"]:
        if op["running_mean"] and not is_backward:
            return []
        return [Way({each: int(each.rank > 1) for each in op.operands}, [1, 0, 0])]
    rest = SUMMED if is_backward else SAME
    return [_normalized(op, dim, "grad_out input", rest) for dim in _others(rank, 1)]


def _normalized(op: Operation, dim: int, names: str, rest: int | Whole) -> Way:
    return Way({op[name]: dim for name in names.split() if op[name]}, [dim, rest, rest])


# Ops on the planes of images, along the batch or the channels. Their rows are in windows.py.


def _planes(op: Operation) -> range:
    rank = op.result.rank
    return range(rank - next((n for n in (1, 2, 3) if f"{n}d" in op.name), 2))


@_rule("""
    _adaptive_avg_pool2d _upsample_nearest_exact2d adaptive_max_pool2d avg_pool2d avg_pool3d
    max_pool2d_with_indices max_pool3d_with_indices reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d unpack_pool_indices upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
""")
def _on_planes(op: Operation) -> list[Way]:
    return _shared(op, _planes(op))


@_rule("pack_pool_indices")
def _pack(op: Operation) -> list[Way]:
    return _on_planes(op) if windows.packs_as_traced(op) else []


@_rule("""
    _adaptive_avg_pool2d_backward avg_pool2d_backward avg_pool3d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward reflection_pad1d_backward
    reflection_pad2d_backward replication_pad1d_backward replication_pad2d_backward
""")
def _pool_backward(op: Operation) -> list[Way]:
    read = [each for each in op.operands if each is not op["self"]]
    return [way for d in _planes(op) for way in _shared(op, [d], read, blanks={op["self"]: d})]


@_rule("""
    _upsample_nearest_exact2d_backward upsample_bicubic2d_backward upsample_bilinear2d_backward
    upsample_linear1d_backward upsample_nearest1d_backward upsample_nearest2d_backward
    upsample_nearest3d_backward upsample_trilinear3d_backward
""")
def _upsample_backward(op: Operation) -> list[Way]:
    return _shared(op, _planes(op), write=_resizing("input_size"))


@_rule("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(op: Operation) -> list[Way]:
    return _shared(op, range(op.result.rank - 3))


# Losses


@_rule("binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss")
def _elementwise_loss(op: Operation) -> list[Way]:
    if op["reduction"] == _NO_REDUCTION:
        return _pointwise(op)
    sizes = torch.broadcast_shapes(*(each.sizes for each in op.operands))  # type: ignore[no-untyped-call]
    count = math.prod(sizes) if op["reduction"] == _MEAN else None
    return [
        Way(_broadcast(op.operands, sizes, dim), [SUMMED], _summing, divisor=count)
        for dim in range(len(sizes))
        if sizes[dim] > 1
    ]


def _summing(piece: Piece) -> list[Ref]:
    return piece.call(reduction=_SUM)


@_rule("""
    binary_cross_entropy_backward huber_loss_backward mse_loss_backward smooth_l1_loss_backward
""")
def _elementwise_loss_backward(op: Operation) -> list[Way]:
    def write(piece: Piece) -> list[Ref]:
        if op["reduction"] != _MEAN:
            return piece.call()
        # The kernel divides by the number of elements that it sees.
        share = math.prod(piece.sizes) / math.prod(op.result.sizes)
        scaled = piece.sketch.call(aten.mul.Tensor, piece.arguments["grad_output"], share)
        return piece.call(grad_output=scaled)

    return _pointwise(op, write=write) if op["self"].sizes == op.result.sizes else []


@_rule("nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward")
def _likelihood_loss(op: Operation) -> list[Way]:
    scores, target, is_reduced = op["self"], op["target"], op["reduction"] != _NO_REDUCTION
    ways = []
    for place, dim in enumerate(_others(scores.rank, 1) if scores.rank > 1 else ()):
        if op.name.endswith("backward"):
            operands = {target: place} | ({} if is_reduced else {op["grad_output"]: place})
            ways.append(Way(operands, [dim], blanks={scores: dim}))
        elif is_reduced:
            weight = op.results[1] if op["reduction"] == _MEAN else None
            ways.append(Way({scores: dim, target: place}, [SUMMED] * 2, _summing, divisor=weight))
        else:
            ways.append(Way({scores: dim, target: place}, [place, SAME]))
    return ways
