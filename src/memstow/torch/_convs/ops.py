"""A tuned convolution for autograd, and as PyTorch ops, for compilers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memstow.torch._convs import algorithms, passes, tiles
from memstow.torch._convs.geometry import Geometry, is_channels_last, memory_format
from memstow.torch._convs.kernels import Native

_Pass = Callable[..., Tensor]


def convolve(source: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Does what the CONVOLUTION op does, without the cost of PyTorch's dispatcher."""
    if torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (source, weight, bias)
    ):
        result: Tensor = _Convolution.apply(source, weight, bias, *settings)  # type: ignore[no-untyped-call]
        return result
    with torch.no_grad():
        return _forward(source, weight, bias, *settings)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # A batch of gradients goes through the ops, since the dispatcher can take it apart.
        functorch = torch._C._functorch
        if functorch.is_legacy_batchedtensor(gradients[0]) or functorch.is_batchedtensor(
            gradients[0]
        ):
            return _backward(INPUT_GRADIENT, WEIGHT_GRADIENT, ctx, *gradients)
        return _backward(_for_input, _for_weight, ctx, *gradients)


def _forward(
    source: Tensor, weight: Tensor, bias: Tensor | None, numbers: Any, *rest: Any
) -> Tensor:
    result = passes.run("forward", source, weight, bias, (), tuple(numbers), *rest)
    # A view is detached from its base, or autograd would forbid changing it in place, as ReLU does.
    return result.data if result._is_view() else result


def _gradient(
    name: str, first: Tensor, second: Tensor, shape: Any, numbers: Any, *rest: Any
) -> Tensor:
    if not torch.is_grad_enabled() or not (first.requires_grad or second.requires_grad):
        return passes.run(name, first, second, None, tuple(shape), tuple(numbers), *rest)
    # A second derivative needs PyTorch's own kernels, which autograd can differentiate.
    problem = passes.problem_of(name, first, second, shape, Geometry.of(numbers), rest[0])
    kernel = Native(problem, is_channels_last(first))
    return algorithms.run_tiled(kernel, tiles.whole(problem), first, second, None)


_for_input, _for_weight = (partial(_gradient, f"{of} gradient") for of in ("input", "weight"))


def _for_bias(gradient: Tensor, tuning_number: int) -> Tensor:
    if gradient.element_size() > 2 or gradient.requires_grad:
        return gradient.sum((0, 2, 3))
    result: Tensor = BIAS_GRADIENT(gradient, tuning_number)
    return result


def _save(ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
    source, weight, _, numbers, _, tuning_number = inputs
    ctx.is_transposed = Geometry.says_transposed(numbers)
    ctx.settings = [
        (t.shape, numbers, is_channels_last(t), tuning_number) for t in (source, weight)
    ]
    needs_source, needs_weight = ctx.needs_input_grad[1], ctx.needs_input_grad[0]
    ctx.save_for_backward(source if needs_source else None, weight if needs_weight else None)


def _backward(
    for_input: _Pass, for_weight: _Pass, ctx: Any, gradient: Tensor
) -> tuple[Tensor | None, ...]:
    source, weight = ctx.saved_tensors
    image, pixels = (gradient, source) if ctx.is_transposed else (source, gradient)
    wanted = ctx.needs_input_grad
    return (
        for_input(gradient, weight, *ctx.settings[0]) if wanted[0] else None,
        for_weight(image, pixels, *ctx.settings[1]) if wanted[1] else None,
        _for_bias(gradient, ctx.settings[0][-1]) if wanted[2] else None,
        *[None] * 3,
    )


def _fake_gradient(
    first: Tensor, _: Tensor, shape: Any, __: Any, channels_last: bool, *___: Any
) -> Tensor:
    layout = memory_format(channels_last)
    return torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=layout)


def _fake_forward(source: Tensor, weight: Tensor, _: Any, numbers: Any, *rest: Any) -> Tensor:
    shape = Geometry.of(numbers).output_shape(source.shape, weight.shape)
    return _fake_gradient(source, weight, shape, numbers, *rest)


_library = torch.library.Library("memstow", "FRAGMENT")  # type: ignore[no-untyped-call]


def _define(name: str, schema: str, function: Any, fake: Any) -> Any:
    """Registers an op in the memstow namespace, with `fake` as its shape rule."""
    torch.library.define(f"memstow::{name}", f"({schema}, int tuning) -> Tensor", lib=_library)
    _library.impl(name, function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"memstow::{name}", fake, lib=_library)
    return getattr(torch.ops.memstow, name).default


_SETTINGS = "int[] geometry, bool channels_last"
_OF_GRADIENT = f"Tensor first, Tensor second, SymInt[] shape, {_SETTINGS}"
CONVOLUTION = _define(
    "convolution",
    f"Tensor input, Tensor weight, Tensor? bias, {_SETTINGS}",
    _forward,
    _fake_forward,
)
INPUT_GRADIENT = _define("convolution_input_gradient", _OF_GRADIENT, _for_input, _fake_gradient)
WEIGHT_GRADIENT = _define("convolution_weight_gradient", _OF_GRADIENT, _for_weight, _fake_gradient)
BIAS_GRADIENT = _define(
    "convolution_bias_gradient",
    "Tensor gradient",
    passes.sum_for_bias,
    lambda gradient, _: gradient.new_empty(gradient.shape[1]),
)
torch.library.register_autograd(
    CONVOLUTION,
    partial(_backward, INPUT_GRADIENT, WEIGHT_GRADIENT),
    setup_context=_save,
    lib=_library,
)
