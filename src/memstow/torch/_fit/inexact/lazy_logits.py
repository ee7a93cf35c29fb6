"""Puts off a model's last projection, so that a loss can compute it slice by slice.

The projection returns a stand-in for its logits. What treats rows apart gives further stand-ins, or
is computed in slices if its rows are short. Anything else reads the logits, which are then made
whole, with the values that they would have had.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memstow._text import words
from memstow.torch._fit.deferred import LOCK
from memstow.torch._fit.inexact import gradients, row_ops, rows
from memstow.torch._fit.inexact.stand_in import StandIn
from memstow.torch._tensors import is_plain, tensors_in

_OF_GRADIENT = Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn, torch.autograd.grad
# A stand-in decides itself whether the ops of these have to read it.
_MAY_BE_PUT_OFF = words("__idiv__ __imul__ __itruediv__ clone div_ mul_")


class LazyLogits(StandIn):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with LOCK:
            if getattr(function, "__self__", function) in _OF_GRADIENT:
                for each in tensors_in((args, kwargs)):
                    if isinstance(each, StandIn):
                        each.observe()
            elif getattr(function, "__name__", "") in _MAY_BE_PUT_OFF:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            elif (found := row_ops.apply(function, args, kwargs)) is not None:
                return found
        return super().__torch_function__(function, types, args, kwargs)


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


def put_off(layer: nn.Linear, hidden: Tensor, host: rows.Host) -> Tensor | None:
    """A stand-in for the layer's result. None if the layer would refuse these types."""
    kind = hidden.device.type
    operands = [each for each in (hidden, layer.weight, layer.bias) if each is not None]
    dtypes = [each.dtype for each in operands]
    if torch.is_autocast_enabled(kind):
        dtypes = [
            each if each is torch.float64 else torch.get_autocast_dtype(kind) for each in dtypes
        ]
    if len(set(dtypes)) > 1 or len({each.device for each in operands}) > 1:
        return None
    # The logits may be read after a weight has changed. Even a frozen one may, as in an EMA.
    copies = tuple(
        each.to(dtypes[0], copy=True, memory_format=torch.contiguous_format) for each in operands
    )
    node = rows.Node(rows.project, copies, hidden.shape[:-1], host, rows.Watch())
    make = partial(LazyLogits.of, node, layer.out_features, dtypes[0], hidden.device)
    return gradients.put_off(make, node, copies)
