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
# A kernel may choose its path, and so its rounding, by an address modulo this.
_ALIGNMENT = 256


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


def version_of(tensor: Tensor) -> int:
    """Autograd's count of the writes to a tensor. Inference tensors have no such count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_key(tensor: Tensor) -> int:
    """Identifies a tensor's storage for as long as that storage lives."""
    return int(tensor.untyped_storage()._cdata)


def tensor_count(key: int) -> int:
    """How many tensors use the storage with this key."""
    return int(torch._C._storage_Use_Count(key)) - _references_of_its_own()


@functools.cache
def _references_of_its_own() -> int:
    """A storage's Python object may count as a user. That depends on the version of PyTorch."""
    tensor = torch.empty(1, device="cpu")
    return int(torch._C._storage_Use_Count(storage_key(tensor))) - 1


def span(tensor: Tensor) -> int:
    """The number of storage elements from a tensor's first element to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def flat_view(tensor: Tensor) -> Tensor:
    """The storage that a tensor spans, as one dimension."""
    return tensor.detach().as_strided((span(tensor),), (1,))


def exact_copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment, on which kernels give the same bits."""
    offset = int(tensor.storage_offset()) % (_ALIGNMENT // tensor.element_size())
    if not offset and tensor.numel() == span(tensor):
        return tensor.detach().clone()
    source = flat_view(tensor)
    copy = source.new_empty(offset + len(source))
    copy[offset:] = source
    return copy.as_strided(tensor.shape, tensor.stride(), offset).detach()


def strip_data(alias: Tensor) -> Tensor:
    """Empties a detached tensor. It still shares the original's version, and holds no memory."""
    alias.data = _empty(alias.dtype, alias.device)
    return alias


@functools.cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor, such as FSDP2 makes of each parameter."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local_part(tensor: Tensor) -> Tensor:
    """This process's shard of a DTensor. Any other tensor is returned as it is."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def total_bytes(tensors: Iterable[Tensor | None], device: torch.device) -> int:
    """The bytes that these tensors' elements take on a device. A repeated tensor counts once."""
    unique = {id(tensor): local_part(tensor) for tensor in tensors if tensor is not None}
    made = (each for each in unique.values() if not nn.parameter.is_lazy(each))
    here = (each for each in made if each.device == device and each.layout is torch.strided)
    return sum(each.numel() * each.element_size() for each in here)


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and mappings. It does not look inside other objects."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
