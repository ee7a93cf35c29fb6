"""Puts off a model's last projection, so that cross-entropy can compute it slice by slice.

The projection returns a stand-in for its logits. Reshaping, shifting and scaling give further
stand-ins. Anything else reads the logits, which are then made whole, with the values that they
would have had.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from memstow._errors import RecomputeError
from memstow._text import words
from memstow.torch._fit.inexact import sliced_loss
from memstow.torch._fit.inexact.sliced_loss import Criterion, Step
from memstow.torch._tensors import METADATA, is_plain, version_of

_ELEMENTWISE = words("""
    __mul__ __rmul__ __truediv__ bfloat16 contiguous div double float half mul tanh to true_divide
""")
_RESHAPES = words("flatten reshape view")
_TRANSPOSES = words("movedim permute swapaxes transpose")
_LOSS_SIGNATURE = inspect.signature(functional.cross_entropy)


class Host(Protocol):
    """What a stand-in asks of the job that it belongs to."""

    def rows_per_slice(self, rows: int, classes: int, step_count: int, fixed_bytes: int) -> int:
        """Notes that a loss is being sliced, and says how many rows a slice may have."""


class _Projection:
    """A call of a linear layer that has not been computed. Its stand-ins share it."""

    def __init__(self, operands: tuple[Any, ...], host: Host) -> None:
        self.operands, self.host = operands, host
        self._versions = self._current_versions()
        # The logits may be read after the optimizer's step, so what can change is copied.
        hidden, *parameters = operands
        self.copies: tuple[Any, ...] = (
            hidden.clone(),
            *(p.clone() if p is not None and p.requires_grad else p for p in parameters),
        )

    @property
    def is_unchanged(self) -> bool:
        return self._versions == self._current_versions()

    def require_copies_intact(self) -> None:
        found = zip(
            self.operands, self.copies, self._versions, self._current_versions(), strict=True
        )
        if any(operand is copy and old != new for operand, copy, old, new in found):
            raise RecomputeError(
                "these logits were put off, since exact=False, and are being read after a frozen "
                "weight of their layer has changed. Read them before that"
            )

    def _current_versions(self) -> list[int]:
        return [0 if each is None else version_of(each) for each in self.operands]


class _Recipe(NamedTuple):
    """How a stand-in's values follow from its projection."""

    calls: tuple[Step, ...] = ()
    """All that has been done to the logits."""
    steps: tuple[Step, ...] = ()
    """Those calls that change values."""
    moves: tuple[Step, ...] = ()
    """The others, in a form that does the same to the projection's input."""
    class_dim: int = -1


class LazyLogits(Tensor):
    _projection: _Projection
    _recipe: _Recipe
    _parent: "LazyLogits | None"
    _children: "list[weakref.ref[LazyLogits]]"
    _modes: tuple[bool, bool]
    _real: Tensor | None = None

    def read(self) -> Tensor:
        """The real tensor. It is made through its parent's, so that views share their bytes."""
        if self._real is None and self._parent is not None:
            self._parent.read()
        elif self._real is None:
            projection = self._projection
            projection.require_copies_intact()
            self._become(functools.partial(functional.linear, *projection.copies))
            projection.copies = projection.operands = ()
        assert self._real is not None
        return self._real

    def _become(self, make: Callable[[], Tensor]) -> None:
        is_inference, has_gradients = self._modes
        with (
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_gradients),
            torch._C._DisableAutocast(),
        ):
            self._real = make()
        # A copy must be made now, before anything can change what it is a copy of.
        for child in filter(lambda each: each is not None, (each() for each in self._children)):
            child._become(functools.partial(child._recipe.calls[-1], self._real))  # type: ignore[union-attr]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, cls) and first._real is None:
            if getattr(function, "__self__", function) in METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            is_loss = function is functional.cross_entropy
            found = (
                _loss(*args, **kwargs) if is_loss else _derived(first, function, args[1:], kwargs)
            )
            if found is not None:
                return found
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.read().detach(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def logits_bytes(layer: nn.Linear, hidden: Tensor) -> int:
    """The size of the layer's result in float32, which is what a loss makes of it."""
    return hidden.numel() // layer.in_features * layer.out_features * 4


def can_put_off(layer: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether this is a plain call of a linear layer, with enough rows to be worth slicing."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        return False
    if kwargs or len(args) != 1 or "forward" in vars(layer) or layer._compiled_call_impl:
        return False
    hooks = (
        layer._forward_hooks,
        layer._forward_pre_hooks,
        layer._backward_hooks,
        layer._backward_pre_hooks,
    )
    if (
        any(hooks)
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
    ):
        return False
    hidden, width = args[0], layer.in_features
    tensors = [each for each in (hidden, layer.weight, layer.bias) if each is not None]
    if not all(is_plain(each) and each.is_floating_point() for each in tensors):
        return False
    # With fewer rows, the copy of the weight would take as much as the logits.
    return bool(hidden.dim() > 1 and hidden.shape[-1] == width and hidden.numel() >= 2 * width**2)


def put_off(layer: nn.Linear, hidden: Tensor, host: Host) -> Tensor | None:
    """A stand-in for the layer's result. None if the layer would refuse these types."""
    kind = hidden.device.type
    operands: list[Tensor | None] = [hidden, layer.weight, layer.bias]
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        operands = [t if t is None or t.dtype is torch.float64 else t.to(dtype) for t in operands]
    if len({(each.dtype, each.device) for each in operands if each is not None}) > 1:
        return None
    assert operands[0] is not None
    like = torch.empty(
        (*hidden.shape[:-1], layer.out_features), dtype=operands[0].dtype, device="meta"
    )
    return _stand_in(_Projection(tuple(operands), host), _Recipe(), like, None)


def _stand_in(
    projection: _Projection, recipe: _Recipe, like: Tensor, parent: LazyLogits | None
) -> LazyLogits:
    with torch._C.DisableTorchFunctionSubclass():
        made: LazyLogits = _Mark.apply(like, recipe.calls, *projection.copies)  # type: ignore[no-untyped-call]
    made._projection, made._recipe, made._parent, made._children = projection, recipe, parent, []
    made._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    if parent is not None:
        parent._children.append(weakref.ref(made))
    return made


class _Mark(Function):
    """Gives a stand-in its place in autograd's graph, for code that follows the graph itself."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, calls: tuple[Step, ...], *operands: Any) -> Tensor:
        # These are copies that nothing changes, so autograd need not watch them.
        ctx.calls, ctx.operands = (
            calls,
            [each if each is None else each.detach() for each in operands],
        )
        ctx.set_materialize_grads(False)
        return Tensor._make_wrapper_subclass(
            LazyLogits, like.shape, like.stride(), dtype=like.dtype, device=operands[0].device
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        needs = ctx.needs_input_grad[2:]
        operands = [
            t.detach().requires_grad_() if n else t
            for t, n in zip(ctx.operands, needs, strict=True)
        ]
        with torch.enable_grad(), torch._C._DisableAutocast():
            result = functools.reduce(
                lambda x, call: call(x), ctx.calls, functional.linear(*operands)
            )
        wanted = [each for each, is_needed in zip(operands, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(result, wanted, gradient))
        return None, None, *(next(found) if is_needed else None for is_needed in needs)


def _derived(logits: LazyLogits, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The stand-in for this call on the logits, if the loss could do without its result."""
    name, recipe = getattr(function, "__name__", ""), logits._recipe
    if name not in (*_ELEMENTWISE, *_RESHAPES, *_TRANSPOSES, "__getitem__") or not _is_literal(
        [args, [*kwargs.values()]], logits.device
    ):
        return None
    if logits._modes != (torch.is_inference_mode_enabled(), torch.is_grad_enabled()):
        return None

    def call(tensor: Tensor) -> Tensor:
        return function(tensor, *args, **kwargs)  # type: ignore[no-any-return]

    with torch._C.DisableTorchFunctionSubclass():
        old = torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device="meta")
    if name == "to" and any(isinstance(each, torch.device) for each in (*args, *kwargs.values())):
        return logits if len(args) + len(kwargs) == 1 else None
    like, classes = call(old), old.shape[recipe.class_dim]
    if like is old:
        return logits
    if not like.is_floating_point() or not like.dim():
        return None
    if name in _ELEMENTWISE:
        recipe = recipe._replace(steps=(*recipe.steps, call))
    elif name in _TRANSPOSES:
        places = [
            dim
            for dim in range(like.dim())
            if (like.shape[dim], like.stride(dim)) == (classes, old.stride(recipe.class_dim))
        ]
        if len(places) != 1:
            return None
        recipe = recipe._replace(moves=(*recipe.moves, call), class_dim=places[0] - like.dim())
    elif recipe.class_dim != -1 or (like.shape[-1], like.stride(-1), like.dtype) != (
        classes,
        1,
        old.dtype,
    ):
        return None
    else:
        move = (
            call
            if name == "__getitem__"
            else lambda rows: rows.reshape(*like.shape[:-1], rows.shape[-1])
        )
        recipe = recipe._replace(moves=(*recipe.moves, move))
    return _stand_in(logits._projection, recipe._replace(calls=(*recipe.calls, call)), like, logits)


def _is_literal(item: object, device: torch.device) -> bool:
    """Whether these arguments hold no tensor, and name no other device."""
    if isinstance(item, slice):
        return _is_literal([item.start, item.stop, item.step], device)
    if isinstance(item, tuple) or (
        isinstance(item, list) and not any(type(each) is bool for each in item)
    ):
        return all(_is_literal(each, device) for each in item)
    return (
        item is None
        or item is ...
        or type(item) in (int, float, torch.dtype)
        or (isinstance(item, torch.device) and item == device)
    )


def _loss(*args: Any, **kwargs: Any) -> Tensor | None:
    """Cross-entropy without whole logits, if these arguments allow that."""
    bound = _LOSS_SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    logits, criterion = given["input"], Criterion(*(given[name] for name in Criterion._fields))
    projection, recipe, target = logits._projection, logits._recipe, criterion.target
    has_old_flags = given["size_average"] is not None or given["reduce"] is not None
    if (
        has_old_flags
        or logits.dim() < 2
        or recipe.class_dim + logits.dim() != 1
        or not projection.is_unchanged
    ):
        return None
    if (
        not is_plain(target)
        or target.dtype is not torch.int64
        or criterion.reduction not in ("none", "mean", "sum")
    ):
        return None
    if (target.shape, target.device) != (
        (len(target) and logits.shape[0], *logits.shape[2:]),
        logits.device,
    ):
        return None
    if criterion.weight is not None and (
        criterion.weight.requires_grad or not is_plain(criterion.weight)
    ):
        return None
    hidden, weight, bias = projection.operands
    for move in recipe.moves:
        hidden = move(hidden)
    if hidden.shape[1] != weight.shape[1] or hidden.shape[2:] != logits.shape[2:]:
        return None
    # Autocast may widen the loss.
    sample = torch.zeros((1, 1), dtype=logits.dtype, device=logits.device)
    dtype = functional.cross_entropy(sample, target.new_zeros(1)).dtype
    fixed_bytes = weight.numel() * 4 * weight.requires_grad + 2 * hidden.nbytes
    count = projection.host.rows_per_slice(
        target.numel(), len(weight), len(recipe.steps), fixed_bytes
    )
    rows = hidden.movedim(1, -1).reshape(-1, weight.shape[1])
    loss = sliced_loss.projected_cross_entropy(rows, weight, bias, recipe.steps, criterion, count)
    return loss.to(dtype)
