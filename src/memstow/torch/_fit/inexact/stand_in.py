"""A tensor that stands for a `Node`'s value without holding it, and its place in autograd's graph.

A result that was made in slices sends its gradient straight to the projection's operands. But if
the program wants the gradient of a stand-in on the way, as with a hook, it goes whole through each
stand-in, just as it would without `fit`. That is decided in the backward pass, so a hook may come
at any time.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from memstow._errors import RecomputeError
from memstow.torch._fit.inexact import rows
from memstow.torch._fit.inexact.rows import Call, Node
from memstow.torch._internals import keeps_graph

_SPLIT_GRADIENT = (
    "the gradient of these logits cannot be had in one piece, since with exact=False a part of it "
    "is made in slices. Ask for it before they are used"
)


@dataclass
class _Bytes:
    """What a stand-in shares with its views."""

    is_real: bool = False
    write_count: int = 0
    writes: list[Callable[[Tensor], None]] = field(default_factory=list)
    """Writes through views. They are made in the base's tensor if that is ever read."""
    is_used_after_write: bool = False


class StandIn(Tensor):
    node: Node
    viewed: "StandIn | None"
    """The stand-in whose bytes it shares."""
    is_transposed = False
    """If so, its classes are its second dimension."""
    has_lazy_users = is_observed = False
    real_tensor: Tensor | None = None
    _modes: tuple[bool, bool]
    _bytes: _Bytes
    _write_count: int
    """The writes to its bytes that its node knows of."""
    _view: Call
    """What makes it from the tensor that it views."""

    @property
    def is_lazy(self) -> bool:
        """Whether its node still tells its value. The program may write to a real tensor."""
        return not self._bytes.is_real and self._write_count == self._bytes.write_count

    def read(self) -> Tensor:
        """The real tensor. A view is made from its base's, so that the two share their bytes."""
        if self.real_tensor is None:
            base = None if self.viewed is None else self.viewed.read()
            with torch.inference_mode(self._modes[0]), torch.set_grad_enabled(self._modes[1]):
                is_own = base is None or self.is_observed
                value = None if base is None else self._view(base)
                self.real_tensor = _whole(self, value) if is_own else value
            self._bytes.is_real = True
        assert self.real_tensor is not None
        while self._bytes.writes:
            self._bytes.writes.pop(0)(self.real_tensor)
        return self.real_tensor

    def observe(self) -> Tensor:
        """The tensor that all of this value's gradient will go through."""
        if self._write_count != self._bytes.write_count:
            if self._bytes.is_used_after_write:
                raise RecomputeError(_SPLIT_GRADIENT)
            return self.read()
        real = self.real_tensor
        is_apart = real is not None and (self.viewed is not None or real._version > 0)
        if self.is_observed or not (
            is_apart or (self.viewed is not None and not self.has_lazy_users)
        ):
            self.is_observed = True
            return self
        if self.has_lazy_users and real is not None and not real._version:
            raise RecomputeError(_SPLIT_GRADIENT)
        return self.read()

    def scale(self, call: Call) -> bool:
        """Puts off a write that multiplies or divides by a number. False if it has to be made."""
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        # The gradients of its earlier users would need the old value.
        if not self.is_lazy or self.is_transposed or self.has_lazy_users or modes != self._modes:
            return False
        views, each = [], self
        while each.viewed is not None:
            views.append(each._view)
            each = each.viewed

        def write(tensor: Tensor) -> None:
            with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
                for view in reversed(views):
                    tensor = view(tensor)
                tensor.copy_(call(tensor))

        old = self.node
        if old.has_gradient:
            with torch._C.DisableTorchFunctionSubclass():
                _Scale.apply(self, call)  # type: ignore[no-untyped-call]
        self.node = replace(old, call=call, operands=(old,), is_projection=False, moved_rows=None)
        self._bytes.writes += [write] if views else []
        self._write_count = self._bytes.write_count = self._write_count + 1
        return True


def stand_in_for(
    kind: type[StandIn],
    node: Node,
    like: Tensor,
    inputs: Sequence[Tensor],
    viewed: StandIn | None = None,
) -> StandIn:
    """`like` has its shape, strides and type. `inputs` are what the node's operands stand for."""
    _note_use(inputs)
    with torch._C.DisableTorchFunctionSubclass():
        made: StandIn = _Mark.apply(kind, node, like, *inputs)  # type: ignore[no-untyped-call]
        node.has_gradient = made.requires_grad
    made.node, made.viewed, made._view = node, viewed, node.call
    made._bytes = _Bytes() if viewed is None else viewed._bytes
    made._write_count = made._bytes.write_count
    made._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    reference = weakref.ref(made)

    def is_observed() -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            return (each := reference()) is not None and (each.is_observed or each.retains_grad)

    node.is_observed = is_observed
    return made


def reduce(node: Node, inputs: Sequence[Tensor]) -> Tensor:
    """The real value of a node whose rows are short, with its rows along the first dimension."""
    _note_use(inputs)
    with torch._C.DisableTorchFunctionSubclass():
        node.has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        leaves = node.leaves() if node.has_gradient else []
        return _Reduce.apply(node, len(inputs), *inputs, *leaves)  # type: ignore[no-any-return,no-untyped-call]


def _note_use(inputs: Sequence[Tensor]) -> None:
    for each in inputs:
        if isinstance(each, StandIn) and torch.is_grad_enabled():
            each.has_lazy_users = True
            each._bytes.is_used_after_write |= each._bytes.write_count > 0


def _whole(stand_in: StandIn, value: Tensor | None = None) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return _Whole.apply(stand_in, [value])  # type: ignore[no-any-return,no-untyped-call]


def _whole_gradients(ctx: Any, gradient: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    """The gradients of a node's inputs, from its own."""
    makes_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        values = [_whole(t) if isinstance(t, StandIn) else t.view_as(t) for t in ctx.inputs]
        result = ctx.node.call(*values)
    wanted = [each for each, is_needed in zip(values, needs, strict=False) if is_needed]
    gradient = gradient.reshape(result.shape)
    found = iter(
        torch.autograd.grad(result, wanted, gradient, create_graph=makes_graph, allow_unused=True)
    )
    return [next(found) if is_needed else None for is_needed in needs[: len(values)]]


def _let_go(ctx: Any) -> None:
    """As with saved tensors, a loss that the program keeps must not keep all that made it."""
    if not keeps_graph():
        ctx.node = ctx.inputs = ctx.leaves = None


def _require_graph(ctx: Any) -> None:
    if ctx.node is None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. Specify retain_graph=True if you "
            "need to"
        )


class _Whole(Function):
    @staticmethod
    def forward(_: Any, stand_in: StandIn, value: list[Tensor | None]) -> Tensor:
        return (rows.make_whole(stand_in.node) if value[0] is None else value[0]).detach()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Scale(Function):
    @staticmethod
    def forward(ctx: Any, stand_in: StandIn, call: Call) -> Tensor:
        ctx.call = call
        ctx.mark_dirty(stand_in)
        ctx.set_materialize_grads(False)
        return stand_in

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return None if gradient is None else ctx.call(gradient), None


class _Mark(Function):
    @staticmethod
    def forward(ctx: Any, kind: type[StandIn], node: Node, like: Tensor, *inputs: Tensor) -> Tensor:
        ctx.node, ctx.inputs = node, inputs
        ctx.set_materialize_grads(False)
        return Tensor._make_wrapper_subclass(
            kind, like.shape, like.stride(), dtype=like.dtype, device=inputs[0].device
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        found: Sequence[Tensor | None] = [None] * len(needs)
        if gradient is not None:
            _require_graph(ctx)
            found = _whole_gradients(ctx, gradient, needs)
        _let_go(ctx)
        return None, None, None, *found


class _Reduce(Function):
    @staticmethod
    def forward(ctx: Any, node: Node, count: int, *tensors: Tensor) -> Tensor:
        ctx.node, ctx.inputs, ctx.leaves = node, tensors[:count], tensors[count:]
        return rows.reduce_in_slices(node)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _require_graph(ctx)
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad[2:])
        count = len(ctx.inputs)
        if torch.is_grad_enabled() or any(each.is_observed() for each in ctx.node.with_sources()):
            found[:count] = _whole_gradients(ctx, gradient, ctx.needs_input_grad[2:])
        else:
            with torch._C._DisableAutocast():
                found[count:] = rows.gradients_in_slices(ctx.node, gradient, ctx.leaves)
        _let_go(ctx)
        return None, None, *found
