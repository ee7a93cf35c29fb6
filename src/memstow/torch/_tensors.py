"""Small facts about tensors and their storages."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from memstow._text import words

_PLAIN_TYPES = (Tensor, nn.Parameter)
_SPECIAL_KEYS = words(
    "Batched Conjugate Func Meta Mkldnn Negative Nested Quantized Sparse ZeroTensor"
)


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    """Whether this is an ordinary strided tensor, whose values are just its storage's bytes."""
    return (
        type(tensor) in _PLAIN_TYPES and _has_plain_keys(torch._C._dispatch_keys(tensor).raw_repr())  # type: ignore[arg-type]
    )


@functools.cache
def _has_plain_keys(raw_keys: int) -> bool:
    """A tensor's dispatch keys name all that is special about it, and are quick to read."""
    names = str(torch._C.DispatchKeySet.from_raw_repr(raw_keys))
    return not any(special in names for special in _SPECIAL_KEYS)


def span(tensor: Tensor) -> int:
    """The number of storage elements from a tensor's first element to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor, such as FSDP2 makes of each parameter."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local_part(tensor: Tensor) -> Tensor:
    """This process's shard of a DTensor. Any other tensor is returned as it is."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def parts_of(tensor: Tensor | None) -> list[Tensor]:
    """The ordinary tensors that hold this one's bytes."""
    if tensor is None or is_plain(tensor := local_part(tensor)):
        return [] if tensor is None else [tensor]
    if type(tensor) is Tensor and tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if hasattr(tensor, "__tensor_flatten__"):
        return [
            part
            for name in tensor.__tensor_flatten__()[0]
            for part in parts_of(getattr(tensor, name))
        ]
    # A subclass of Parameter, as quantizing libraries make, may be ordinary in all but its name.
    is_stored = isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor)
    return parts_of(tensor.data) if is_stored and type(tensor.data) is Tensor else []


def total_bytes(tensors: Iterable[Tensor | None], device: torch.device) -> int:
    """The bytes that these tensors' elements take on a device. A repeated tensor counts once."""
    unique = {id(tensor): tensor for tensor in tensors}
    parts = (part for tensor in unique.values() for part in parts_of(tensor))
    return sum(part.nbytes for part in parts if part.device == device)


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and mappings. It does not look inside other objects."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
