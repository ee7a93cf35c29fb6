"""The calls on put-off logits that treat rows apart, and so need no whole logits.

Each function here returns None for a call that it does not cover, which then gets whole logits.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_unflatten

from memstow._text import words
from memstow.torch._fit.inexact import gradients
from memstow.torch._fit.inexact.rows import Call, Node
from memstow.torch._fit.inexact.stand_in import StandIn, is_in_order
from memstow.torch._internals import (
    has_saved_tensor_hooks,
    is_in_custom_function,
    is_transformed,
    plain_cross_entropy,
)
from memstow.torch._tensors import is_plain

_POINTWISE = words("""
    __add__ __mul__ __neg__ __pow__ __radd__ __rdiv__ __rmul__ __rsub__ __rtruediv__ __sub__
    __truediv__ abs add bfloat16 clamp clamp_max clamp_min clip div double exp expm1 float half log
    log1p logaddexp masked_fill maximum minimum mul nan_to_num neg pow relu sigmoid sqrt square sub
    tanh to true_divide type_as where xlogy
""")
_ALONG_ROWS = words("log_softmax softmax")
_REDUCTIONS = words("amax amin argmax argmin logsumexp mean sum")
_KEEPING_INDICES = words("max min topk")
_NAMES = _ALONG_ROWS | _REDUCTIONS | _KEEPING_INDICES | {"gather"}
_LITERALS = bool, int, float, torch.dtype, torch.device, type(None)
_NO_REDUCTION = 0
_broadcast_shapes: Any = torch.broadcast_shapes


def apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    first: Any = args[0] if args else None
    # A custom function's results get a new history, which a stand-in would miss. A checkpoint must
    # save the same tensors when it runs again, though the logits may have been read by then.
    if is_in_custom_function() or is_transformed() or has_saved_tensor_hooks():
        return None
    if function is functional.cross_entropy:
        return _cross_entropy(**_bound(function, args, kwargs))
    if function is functional.kl_div:
        return _kl_div(**_bound(function, args, kwargs))
    if name in _POINTWISE and not kwargs.keys() & {"out", "inplace"}:
        return _pointwise(function, args, kwargs)
    if name in _NAMES and _is_lazy(first) and "out" not in kwargs:
        return _along_rows(function, name, args, dict(kwargs))
    return None


def _bound(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _is_lazy(value: Any) -> bool:
    return isinstance(value, StandIn) and value.is_lazy


def _under_present_autocast(call: Call, device: torch.device) -> Call:
    dtype, is_on = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    def cast(*operands: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype if is_on else None, enabled=is_on):
            return call(*operands)

    return cast


def _node(call: Call, tensors: Sequence[Tensor]) -> tuple[Node, list[Tensor]]:
    """The tensors are copied, since the program may change them before they are used."""
    inputs = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
    operands = tuple(each.node if isinstance(each, StandIn) else each for each in inputs)
    lead = next(each for each in inputs if isinstance(each, StandIn))
    node = Node(
        _under_present_autocast(call, lead.device),
        operands,
        lead.node.leading_shape,
        lead.node.host,
    )
    return node, inputs


def _row_for_row(call: Call, tensors: Sequence[Tensor]) -> Any:
    """The stand-in for a result that has the shape of the stand-ins among `tensors`."""
    # Another thread may have just read the stand-in.
    if (lead := next((each for each in tensors if isinstance(each, StandIn)), None)) is None:
        return None
    for each in tensors:
        if isinstance(each, StandIn):
            if not _is_lazy(each) or each.shape != lead.shape:
                return None
        elif (
            not is_plain(each)
            or (each.device != lead.device and each.dim())
            or _broadcast_shapes(each.shape, lead.shape) != lead.shape
        ):
            return None
    # Otherwise the result would not be contiguous, and its strides decide what can view it.
    if not all(is_in_order(each) for each in tensors):
        return None
    # One element of each shows the result's type, and raises whatever the call would.
    samples = [torch.ones((1,) * min(t.dim(), 2), dtype=t.dtype, device=t.device) for t in tensors]
    sample = call(*samples)
    if sample is samples[0] and tensors[0] is lead:
        return lead
    if sample.device != lead.device or any(sample is each for each in samples):
        return None
    node, inputs = _node(call, tensors)
    make = functools.partial(lead.of, node, lead.shape[-1], sample.dtype, lead.device)
    return gradients.put_off(make, node, inputs)


def _pointwise(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    items, layout = tree_flatten((args, kwargs))
    places = [at for at, each in enumerate(items) if isinstance(each, Tensor)]
    tensors = [items[at] for at in places]
    others = [None if isinstance(each, Tensor) else each for each in items]
    if not all(isinstance(each, _LITERALS) for each in others) or (
        function.__name__ == "where" and len(items) < 3
    ):
        return None

    def call(*operands: Tensor) -> Tensor:
        given = dict(zip(places, operands, strict=True))
        args, kwargs = tree_unflatten(
            [given.get(at, each) for at, each in enumerate(others)], layout
        )
        return function(*args, **kwargs)  # type: ignore[no-any-return]

    # These two take only the type of their second tensor.
    is_conversion = function.__name__ in ("to", "type_as") and len(tensors) > 1
    return None if is_conversion else _row_for_row(call, tensors)


def _reduced(call: Call, tensors: Sequence[Tensor]) -> Tensor:
    return gradients.reduce(*_node(call, tensors))


def _along_rows(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    logits, *rest = args
    if name in ("sum", "mean") and not rest and not kwargs:
        return function(function(logits, -1))
    count = (rest.pop(0) if rest else kwargs.pop("k", None)) if name == "topk" else None
    dim = rest.pop(0) if rest else kwargs.pop("dim", kwargs.pop("axis", -1 if count else None))
    if isinstance(dim, Tensor) or dim not in (-1, logits.dim() - 1, (-1,), [-1]):
        return None
    if name == "gather":
        index = rest.pop(0) if rest else kwargs.pop("index", None)
        fits = is_plain(index) and index.shape[:-1] == logits.shape[:-1] and not (rest or kwargs)
        return _reduced(lambda rows, at: rows.gather(-1, at), [logits, index]) if fits else None
    if not all(isinstance(each, _LITERALS) for each in (*rest, *kwargs.values())):
        return None
    before = (count, -1) if count else (-1,)

    def call(rows: Tensor) -> Any:
        return function(rows, *before, *rest, **kwargs)

    if name in _ALONG_ROWS:
        return _row_for_row(call, [logits])
    if name in _REDUCTIONS:
        return _reduced(call, [logits])
    indices = _reduced(lambda rows: call(rows).indices, [logits])
    values = logits.gather(-1, indices.view(*logits.shape[:-1], -1)).view(indices.shape)
    return getattr(torch.return_types, name)((values, indices))


def _kl_div(input: Any, target: Any, reduction: str, log_target: bool, **old_flags: Any) -> Any:
    if any(flag is not None for flag in old_flags.values()) or reduction not in (
        "none",
        "sum",
        "batchmean",
    ):
        return None
    call = functools.partial(functional.kl_div, reduction="none", log_target=log_target)
    if (terms := _row_for_row(call, [input, target])) is None or reduction == "none":
        return terms
    return terms.sum() / (input.shape[0] if reduction == "batchmean" else 1)


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **old_flags: Any,
) -> Tensor | None:
    if any(flag is not None for flag in old_flags.values()) or reduction not in (
        "none",
        "mean",
        "sum",
    ):
        return None
    if not isinstance(input, StandIn) or input.dim() < 2:
        return None
    if not _is_lazy(input := input.movedim(1, -1)):
        return None
    if not is_plain(target) or (target.dtype, target.device) != (torch.int64, input.device):
        return None
    if target.shape != input.shape[:-1]:
        return None
    if weight is not None and (weight.requires_grad or not is_plain(weight)):
        return None

    def call(logits: Tensor, classes: Tensor, *weights: Tensor) -> Tensor:
        wide = torch.promote_types(logits.dtype, torch.float32)
        settings = weights[0].to(wide) if weights else None, _NO_REDUCTION, ignore_index
        matrix = logits.to(wide).flatten(0, -2)
        return plain_cross_entropy(matrix, classes.flatten(), *settings, label_smoothing)  # type: ignore[no-any-return]

    losses = _reduced(call, [input, target[..., None], *([] if weight is None else [weight])])
    # Autocast may widen the loss.
    sample = torch.zeros((1, 1), dtype=input.dtype, device=input.device)
    dtype = functional.cross_entropy(sample, target.new_zeros(1)).dtype
    if reduction != "mean":
        return (losses.sum() if reduction == "sum" else losses).to(dtype)
    counts = target != ignore_index
    if weight is not None:
        counts = weight[target * counts].to(losses.dtype) * counts
    return (losses.sum() / counts.sum()).to(dtype)
