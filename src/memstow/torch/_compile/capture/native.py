"""Keeps PyTorch's eager kernels where tracing would swap in slower or differently rounded ones."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memstow._text import words
from memstow.torch._compile import internals

aten = torch.ops.aten

_NATIVE = words("dropout hardshrink multi_margin_loss multilabel_margin_loss_forward softshrink")
_RESAMPLERS = words("""
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
""")
# The gradient of these ops is channels-last if the incoming gradient is.
_KEEP_FORMAT = words("upsample_bilinear2d upsample_trilinear3d")
# The ordinary forms of these in-place ops return a contiguous tensor, whatever they were given.
_RELAID = words("""
    addbmm_ addmm_ baddbmm_ cumprod_ cumsum_ index_add_ index_copy_ index_reduce_ masked_fill_
    masked_scatter_ renorm_ scatter_ scatter_add_ scatter_reduce_ tril_ triu_
""")


@contextlib.contextmanager
def native_kernels() -> Iterator[None]:
    """Stops tracing from decomposing these ops, and gives their gradients shape rules."""
    decompositions: dict[Any, Callable[..., Any] | None] = {
        getattr(aten, name).default: None for name in _NATIVE
    }
    shapes: dict[Any, Callable[..., Any]] = {
        aten.hardshrink_backward.default: _like_gradient,
        aten.softshrink_backward.default: _like_gradient,
    }
    for name in _RESAMPLERS:
        if packet := getattr(aten, name, None):
            decompositions |= {packet.default: None, packet.vec: _resampler(packet.default)}
            rule = functools.partial(_resampled_gradient, keeps_format=name in _KEEP_FORMAT)
            shapes[getattr(aten, f"{name}_backward").default] = rule
    with internals.tracing_overrides(decompositions, shapes), internals.layouts_kept_by(_RELAID):
        yield


def _like_gradient(gradient: Tensor, source: Tensor, _: float) -> Tensor:
    return gradient * source


def _resampled_gradient(
    gradient: Tensor, _: object, sizes: Sequence[int], *__: object, keeps_format: bool
) -> Tensor:
    layout = internals.suggested_format(gradient) if keeps_format else torch.contiguous_format
    return torch.empty(sizes, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


def _resampler(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Implements a resampling op's `vec` overload, which in eager cannot take symbolic sizes."""

    def resample(source: Tensor, sizes: Sequence[int] | None, *options: Any) -> Tensor:
        *alignment, scales = options
        if sizes is None:
            sizes = [_scaled(*pair) for pair in zip(source.shape[2:], scales, strict=True)]
        return op(source, sizes, *alignment, *(scales or ()))

    return resample


def _scaled(size: int, scale: float) -> Any:
    return size * int(scale) if scale == int(scale) else torch.sym_int(size * scale)  # type: ignore[no-untyped-call]
