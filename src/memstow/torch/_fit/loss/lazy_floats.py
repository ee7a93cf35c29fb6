"""Stops transformers and accelerate from making a whole float32 copy of half-precision logits.

transformers converts the logits just before its loss, and accelerate converts every output of a
model whether or not anyone reads it. Both copies are put off here until something needs them.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from memstow.torch._events import Patches
from memstow.torch._fit.deferred import Deferred
from memstow.torch._internals import never_compile
from memstow.torch._tensors import is_plain

_HALF_TYPES = torch.float16, torch.bfloat16
_LEAST_BYTES = 2**17

Wanted = Callable[[Tensor], object]


def install(patches: Patches, is_wanted: Wanted, is_in_model: Callable[[], bool]) -> None:
    """Patches whichever of the two libraries the program has imported."""
    model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", object)
    if "loss_function" in vars(model_class):
        patches.apply(
            model_class, "loss_function", functools.partial(_wrap_loss, is_wanted, is_in_model)
        )
    if hasattr(operations := sys.modules.get("accelerate.utils.operations"), "convert_to_fp32"):
        patches.apply(
            operations,
            "convert_to_fp32",
            functools.partial(_wrap_conversion, is_wanted, operations),
        )


def _is_worth_it(tensor: object, is_wanted: Wanted) -> bool:
    is_large_half = (
        is_plain(tensor) and tensor.dtype in _HALF_TYPES and tensor.nbytes >= _LEAST_BYTES
    )
    return is_large_half and bool(is_wanted(tensor))  # type: ignore[arg-type]


class Unconverted:
    """Stands for logits inside one of transformers' loss functions, and for `logits.float()`."""

    def __init__(self, source: Tensor) -> None:
        self.source = source

    def float(self) -> "Unconverted":
        return self

    def view(self, *shape: Any) -> "Unconverted":
        return Unconverted(self.source.reshape(*shape))

    @property
    def device(self) -> torch.device:
        return self.source.device


def _wrap_loss(is_wanted: Wanted, is_in_model: Callable[[], bool], original: property) -> property:
    def read(model: Any) -> Any:
        function = original.__get__(model)
        # Outside a forward pass, Trainer compares this function with the library's own.
        if torch.compiler.is_dynamo_compiling() or not is_in_model():
            return function
        if getattr(function, "__name__", "") not in ("ForCausalLMLoss", "ForMaskedLMLoss"):
            return function
        if not function.__module__.startswith("transformers."):
            return function

        def loss(logits: Any, *args: Any, **kwargs: Any) -> Any:
            if _is_worth_it(logits, is_wanted):
                try:
                    return function(Unconverted(logits), *args, **kwargs)
                except (AttributeError, TypeError):
                    pass  # This version of the function does more with the logits than expected.
            return function(logits, *args, **kwargs)

        return loss

    never_compile(read)
    return original.getter(read)


def _wrap_conversion(is_wanted: Wanted, operations: Any, original: Callable[[Any], Any]) -> Any:
    def defer(tensor: Tensor) -> Tensor:
        is_logits = (
            tensor.requires_grad and tensor.is_contiguous() and _is_worth_it(tensor, is_wanted)
        )
        return put_off(tensor) if is_logits else tensor

    def convert_to_fp32(outputs: Any) -> Any:
        # Only a model that returns its own loss is likely to leave the logits unread.
        if torch.compiler.is_dynamo_compiling() or not isinstance(outputs, dict):
            return original(outputs)
        if outputs.get("loss") is not None and torch.is_tensor(outputs.get("logits")):
            outputs["logits"] = defer(outputs["logits"])
        return original(outputs)

    return convert_to_fp32


def put_off(halves: Tensor) -> Tensor:
    return _DeferFloat.apply(halves)  # type: ignore[no-any-return,no-untyped-call]


class LazyFloat(Deferred):
    """A float32 tensor whose values are converted from a half-precision one when first read."""

    _source: Tensor

    def make_bytes(self) -> tuple[Tensor, list[Deferred]]:
        return self._source.float(), [self]


class _DeferFloat(Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor) -> Tensor:
        ctx.dtype = source.dtype
        ctx.set_materialize_grads(False)
        floats = LazyFloat.without_bytes(source.shape, torch.float32, source.device)
        floats._source = source.detach()
        return floats

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.to(ctx.dtype)
