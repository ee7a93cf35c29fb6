"""Cheap evidence that a tensor holds the bits that it held before."""

from collections.abc import Sequence

import torch
from torch import Tensor

from memstow.torch._fit.tensors import flat_view, span

_SAMPLE_COUNT = 32
_SAMPLED_TYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _as_integers(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGER_OF_WIDTH[tensor.element_size()])


def same_bits(tensor: Tensor, other: Tensor) -> bool:
    """Whether two saved tensors of one layout are equal in every bit that backward may read."""
    # Kernels save workspaces of bytes, and seeds that they do not use, without initializing them.
    if tensor.dtype is torch.uint8 or (tensor.numel() <= 2 and not tensor.is_floating_point()):
        return True
    return torch.equal(_as_integers(tensor.detach()), _as_integers(other.detach()))


def checksum(tensor: Tensor) -> Tensor:
    """The sum of a tensor's bits, which wraps around. A wider sum would copy the tensor."""
    if not tensor.untyped_storage().nbytes():
        return torch.zeros((), device="cpu")
    integers = _as_integers(flat_view(tensor))
    return integers.sum(dtype=integers.dtype)


def can_sample(tensor: Tensor) -> bool:
    return tensor.dtype in _SAMPLED_TYPES and tensor.numel() > 0


def samples_of(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Copies a few evenly spaced elements of each tensor, with one kernel for them all."""
    views = []
    for tensor in tensors:
        elements = span(tensor)
        # An odd step does not fall on the same column of every row.
        step = elements // _SAMPLE_COUNT | 1
        views.append(tensor.as_strided((1 + (elements - 1) // step,), (step,)))
    return _joined(views).split([len(view) for view in views]) if views else ()  # type: ignore[no-untyped-call]


def samples_differ(expected: Sequence[Tensor], actual: Sequence[Tensor], *, exact: bool) -> Tensor:
    """A boolean tensor, which the caller reads later so that a GPU need not wait now.

    Unless `exact`, it overlooks the rounding by which kernels with atomic adds vary between runs.
    """
    before, after = _joined(expected).double(), _joined(actual).double()
    differs = ~torch.isclose(before, after, rtol=0 if exact else 0.05, atol=0, equal_nan=True)
    return differs.any() if exact else differs.float().mean() > 0.05


def _joined(parts: Sequence[Tensor]) -> Tensor:
    with torch._C._DisableAutocast():
        return torch.cat(list(parts))
