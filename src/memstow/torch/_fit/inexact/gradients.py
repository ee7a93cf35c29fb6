"""The places in autograd's graph of a value that is put off, and of one that is made in slices.

A result that was made in slices sends its gradient straight to the projection's operands. But if
the program wants the gradient of a stand-in on the way, as with a hook, it goes whole through each
stand-in, just as it would without `fit`. That is decided in the backward pass, so a hook may come
at any time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from memstow.torch._fit.inexact import rows
from memstow.torch._fit.inexact.rows import Node
from memstow.torch._fit.inexact.stand_in import StandIn
from memstow.torch._internals import keeps_graph
from memstow.torch._tensors import is_plain


def put_off(make: Callable[[], StandIn], node: Node, inputs: Sequence[Tensor]) -> StandIn:
    """`make` returns the node's stand-in. `inputs` are what the node's operands stand for."""
    node.has_gradient = _needs_gradient(inputs)
    return _with_history(make(), node, inputs)  # type: ignore[return-value]


def reduce(node: Node, inputs: Sequence[Tensor]) -> Tensor:
    """The real value of a node whose rows are short."""
    node.has_gradient = _needs_gradient(inputs)
    leaves = node.leaves() if node.has_gradient else []
    return _with_history(rows.reduce_in_slices(node), node, inputs, leaves)


def _with_history(
    value: Tensor, node: Node, inputs: Sequence[Tensor], leaves: Sequence[Tensor] = ()
) -> Tensor:
    # The result is saved only for its place in the graph, so its bytes are not kept.
    blank = torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape)
    without_bytes = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: blank)
    with torch._C.DisableTorchFunctionSubclass(), without_bytes:
        return _Made.apply([value], node, len(inputs), *inputs, *leaves)  # type: ignore[no-any-return,no-untyped-call]


def _needs_gradient(inputs: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in inputs)


def _whole_gradients(ctx: Any, gradient: Tensor) -> list[Tensor | None]:
    """The gradients of a node's inputs, from its own."""
    makes_graph, needs = torch.is_grad_enabled(), ctx.needs_input_grad[3:][: len(ctx.inputs)]
    caught: list[Tensor | None] = []
    with torch.enable_grad():
        # A stand-in keeps the bytes that are read from it, so a copy is read.
        values = [t.clone().read() if isinstance(t, StandIn) else t for t in ctx.inputs]  # type: ignore[attr-defined]
        values = _Bridge.apply(caught, *ctx.saved_tensors, *values)  # type: ignore[no-untyped-call]
        result = ctx.node.call(*values)
    wanted = [each for each, is_needed in zip(values, needs, strict=True) if is_needed]
    gradient = gradient.reshape(result.shape)
    found = iter(
        torch.autograd.grad(result, wanted, gradient, create_graph=makes_graph, allow_unused=True)
    )

    def catch(given: tuple[Tensor | None]) -> tuple[None]:
        caught.extend(given)
        return (None,)

    result.grad_fn.register_prehook(catch)
    return [next(found) if is_needed else None for is_needed in needs]


class _Bridge(Function):
    """Sends the gradient that is caught at a result's copy to the result, and so to its hooks.

    There is one in a second derivative, if the op's backward pass reads its result.
    """

    @staticmethod
    def forward(ctx: Any, caught: list[Tensor | None], result: Tensor, *values: Tensor) -> Any:
        ctx.caught, ctx.shape = caught, result.shape
        ctx.set_materialize_grads(False)
        found = tuple(each.detach() for each in values)
        needs = ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(*(t for t, need in zip(found, needs, strict=True) if not need))
        return found

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        caught = ctx.caught.pop() if ctx.caught else None
        return None, None if caught is None else caught.reshape(ctx.shape), *gradients


class _Made(Function):
    """With leaves, the gradient can go to them in slices. Otherwise it goes to the inputs."""

    @staticmethod
    def forward(ctx: Any, made: list[Tensor], node: Node, count: int, *tensors: Tensor) -> Tensor:
        ctx.node, ctx.inputs, ctx.leaves = node, tensors[:count], tensors[count:]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(made[0])
        return made.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad[3:])
        if gradient is not None:
            _ = ctx.saved_tensors  # This raises PyTorch's own error if the graph has been freed.
            count, watches = len(ctx.inputs), ctx.node.watches()
            is_whole = torch.is_grad_enabled() or any(each.wants_gradient() for each in watches)
            if is_whole or not ctx.leaves or not is_plain(gradient):
                found[:count] = _whole_gradients(ctx, gradient)
            else:
                with torch._C._DisableAutocast():
                    found[count:] = rows.gradients_in_slices(ctx.node, gradient, ctx.leaves)
        # As with saved tensors, a loss that the program keeps must not keep all that made it.
        if not keeps_graph():
            ctx.node = ctx.inputs = ctx.leaves = None
        return None, None, None, *found
