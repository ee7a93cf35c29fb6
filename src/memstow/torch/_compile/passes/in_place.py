"""The ops that may overwrite an operand, and how. Tests compare each with its ordinary form."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memstow._text import words
from memstow.torch._compile import internals
from memstow.torch._compile.internals import OpOverload
from memstow.torch._compile.ir import kernels
from memstow.torch._device import interface_for

aten = torch.ops.aten


class Form(NamedTuple):
    """An in-place form of an op, with the op's own arguments and results.

    The operand that it overwrites must have the same layout as the first result.
    """

    function: Callable[..., Any]
    is_elementwise: bool
    """Whether the overwritten tensor may also be passed as other operands."""


# These have a variant whose name ends in an underscore, which overwrites the first operand.
POINTWISE = words("""
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not
    bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min copysign cos cosh div elu erf erfc
    erfinv exp exp2 expm1 fill floor fmod frac gelu hardsigmoid hardswish hardtanh hypot leaky_relu
    lerp log log10 log1p log2 logical_and logical_not logical_or logical_xor logit mish mul
    nan_to_num neg pow reciprocal relu remainder round rsqrt sgn sigmoid sign silu sin sinh sqrt sub
    tan tanh threshold trunc zero
""")
# These have such a variant too, but are not elementwise: they read other operands at other
# positions than they write.
UPDATES = words("""
    copy index_add index_copy index_fill index_put masked_fill masked_scatter scatter scatter_add
    tril triu
""")
# With `out=`, these can overwrite any of the operands listed, and make no hidden copy.
POINTWISE_OUT: Mapping[Any, tuple[Any, tuple[int, ...]]] = {
    aten.add.Tensor: (aten.add.out, (1,)),
    aten.addcdiv.default: (aten.addcdiv.out, (1, 2)),
    aten.addcmul.default: (aten.addcmul.out, (1, 2)),
    aten.div.Tensor: (aten.div.out, (1,)),
    aten.elu_backward.default: (aten.elu_backward.grad_input, (0, 5)),
    aten.gelu_backward.default: (aten.gelu_backward.grad_input, (0, 1)),
    aten.hardsigmoid_backward.default: (aten.hardsigmoid_backward.grad_input, (0, 1)),
    aten.hardtanh_backward.default: (aten.hardtanh_backward.grad_input, (0, 1)),
    aten.leaky_relu_backward.default: (aten.leaky_relu_backward.grad_input, (0, 1)),
    aten.maximum.default: (aten.maximum.out, (0, 1)),
    aten.minimum.default: (aten.minimum.out, (0, 1)),
    aten.mul.Tensor: (aten.mul.out, (1,)),
    aten.sigmoid_backward.default: (aten.sigmoid_backward.grad_input, (0, 1)),
    aten.silu_backward.default: (aten.silu_backward.grad_input, (0, 1)),
    aten.softplus.default: (aten.softplus.out, (0,)),
    aten.softplus_backward.default: (aten.softplus_backward.grad_input, (0, 1)),
    aten.sub.Tensor: (aten.sub.out, (1,)),
    aten.tanh_backward.default: (aten.tanh_backward.grad_input, (0, 1)),
    aten.threshold_backward.default: (aten.threshold_backward.grad_input, (0, 1)),
    aten.where.self: (aten.where.self_out, (1, 2)),
}
# On a tensor that is not contiguous, these give wrong values in place and raise no error.
SOFTMAXES: Mapping[Any, tuple[Any, tuple[int, ...]]] = {
    aten._log_softmax.default: (aten._log_softmax.out, (0,)),
    aten._log_softmax_backward_data.default: (aten._log_softmax_backward_data.out, (0, 1)),
    aten._softmax.default: (aten._softmax.out, (0,)),
    aten._softmax_backward_data.default: (aten._softmax_backward_data.out, (0, 1)),
    kernels.safe_softmax: (kernels.safe_softmax, (0,)),
}
# Each writes its second operand into a view of its first.
SCATTERS: Mapping[Any, Any] = {
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}


def needs_like_operands(op: object) -> bool:
    """Whether the op may run in place only if all its operands have the same dtype and strides.

    Tracing mispredicts the dtype and strides of a gradient whose operands differ in them.
    """
    return op in SOFTMAXES or "_backward" in str(op)


def holds_on(op: object, device: torch.device) -> bool:
    """Whether the op's in-place forms are safe on this device.

    PyTorch promises nothing for softmax and batch norm, so they rest on tests of the CPU's kernels.
    """
    needs_proof = op in SOFTMAXES or (op in SPECIAL and op is not aten.clone.default)
    return interface_for(device).has_tested_kernels or not needs_proof


@functools.cache
def forms(op: Any) -> Mapping[int, Form]:
    """The in-place forms of an op, by the position of the operand that each overwrites."""
    if op in SPECIAL:
        return {0: Form(SPECIAL[op], False)}
    if op in SCATTERS:
        return {0: Form(_scatter_into(SCATTERS[op]), False)}
    if op in SOFTMAXES:
        variant, positions = SOFTMAXES[op]
        return {i: Form(_if_contiguous(_with_out(variant, i), op), False) for i in positions}
    found = {}
    if variant := _in_place_overload(op):
        found[0] = Form(variant, op.overloadpacket.__name__ in POINTWISE)
    if op in POINTWISE_OUT:
        variant, positions = POINTWISE_OUT[op]
        found |= {position: Form(_with_out(variant, position), True) for position in positions}
    return found


def _in_place_overload(op: object) -> OpOverload | None:
    """The overload of `op_` that matches this overload of `op`, if it is safe to use."""
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return None
    if op is aten.mul.Scalar:
        # mul_.Scalar would first round the number to the tensor's type.
        return aten.mul_.Tensor
    name, names = op.overloadpacket.__name__, internals.argument_names(op)
    if name not in POINTWISE | UPDATES or internals.written_arguments(op):
        return None
    overload = internals.overload_name(op)
    if name == "pow":
        # pow.Scalar has a number for a base, and pow_.Scalar has one for an exponent.
        overload = {"Tensor_Scalar": "Scalar", "Tensor_Tensor": "Tensor"}.get(overload, "none")
    variant: OpOverload | None = getattr(getattr(aten, f"{name}_"), overload, None)
    return variant if variant and internals.argument_names(variant) == names else None


def _with_out(variant: Any, position: int) -> Callable[..., Any]:
    """Wraps an `out=` variant so that it writes into the operand at `position`."""
    keyword = internals.written_arguments(variant)[0] if isinstance(variant, OpOverload) else "out"
    variant = internals.direct(variant)

    def overwrite(*operands: Any, **options: Any) -> Any:
        return variant(*operands, **options, **{keyword: operands[position]})

    return overwrite


def _if_contiguous(overwrite: Callable[..., Any], op: Callable[..., Any]) -> Callable[..., Any]:
    """Runs in place only if the real operands are contiguous, which tracing can mispredict."""

    def guarded(*operands: Any) -> Any:
        is_safe = all(item.is_contiguous() for item in operands if isinstance(item, Tensor))
        return (overwrite if is_safe else op)(*operands)

    return guarded


def _scatter_into(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scatter(base: Tensor, source: Tensor, *place: Any, **options: Any) -> Tensor:
        view(base, *place, **options).copy_(source)
        return base

    return scatter


def _batch_norm(
    source: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any
) -> tuple[Tensor, ...]:
    if not (source.is_contiguous() or source.is_contiguous(memory_format=torch.channels_last)):
        return tuple(aten.native_batch_norm(source, weight, bias, mean, variance, *settings))
    typed = next(item for item in (weight, bias, mean, source) if item is not None)
    saved = {name: typed.new_empty(0) for name in ("save_mean", "save_invstd")}
    return tuple(
        aten.native_batch_norm.out(
            source, weight, bias, mean, variance, *settings, out=source, **saved
        )
    )


def _batch_norm_functional(
    source: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    running = mean.clone(), variance.clone()
    return *_batch_norm(source, weight, bias, *running, *settings), *running


def _batch_norm_no_statistics(
    source: Tensor, weight: Any, bias: Any, *settings: Any
) -> tuple[Tensor, ...]:
    return _batch_norm(source, weight, bias, None, None, *settings)


def _batch_norm_no_training(
    source: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    return _batch_norm(source, weight, bias, mean, variance, False, *settings)


def _cross_entropy_gradient(logits: Tensor, *rest: Any) -> Tensor:
    out = logits if logits.is_contiguous() else None
    return kernels.cross_entropy_gradient(logits, *rest, out=out)


def _clone(source: Tensor, **_: object) -> Tensor:
    return source


SPECIAL: Mapping[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit.no_stats: _batch_norm_no_statistics,
    aten._native_batch_norm_legit_functional.default: _batch_norm_functional,
    aten._native_batch_norm_legit_no_training.default: _batch_norm_no_training,
    aten.clone.default: _clone,
    kernels.cross_entropy_gradient: _cross_entropy_gradient,
}
