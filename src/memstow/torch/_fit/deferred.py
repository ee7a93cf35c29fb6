"""A tensor whose bytes are made only when something reads them. It is an ordinary one from then on.

Autograd never takes it for anything else. So hooks, writes in place and gradients that are asked
for late need no rules of their own.
"""

import functools
import threading
from collections.abc import Sequence
from types import GetSetDescriptorType
from typing import Any, Self

import torch
from torch import Tensor

from memstow._text import words
from memstow.torch._hooks.recorder_library import check, library
from memstow.torch._internals import as_plain_tensors, never_compile
from memstow.torch._tensors import tensors_in

# These read no bytes, or only through ops.
_OF_THE_OBJECT = words("""
    __getitem__ __hash__ __iter__ __len__ dim element_size is_contiguous
    is_floating_point numel register_hook retain_grad size storage_offset stride
""")
_OF_BACKWARD = Tensor.backward, torch.autograd.backward, torch.autograd.grad

LOCK = threading.RLock()
"""Held while a tensor is used as a deferred one, since another thread could read it meanwhile."""


@functools.cache
def _needs_no_bytes(name: str) -> bool:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    ops = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return name in _OF_THE_OBJECT or any(op.is_view for op in ops)


class Deferred(Tensor):
    _source: Any
    """What its bytes are made from."""

    @classmethod
    def without_bytes(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        library().memstow_mark_deferred(made._cdata)
        return made

    def make_bytes(self) -> tuple[Tensor, Sequence["Deferred"]]:
        """A tensor that fills a new storage, and all the tensors that are to share that."""
        raise NotImplementedError

    def read(self) -> Tensor:
        """Makes this an ordinary tensor, and so too those that share its bytes."""
        with LOCK, torch.no_grad(), as_plain_tensors():
            if type(self) is Tensor:
                return self
            source, sharers = self.make_bytes()
            for each in sharers:
                check(library().memstow_make_ordinary(each._cdata, source._cdata))
                vars(each).pop("_source")
                each.__class__ = Tensor  # type: ignore[assignment]
        return self

    def as_subclass(self, cls: Any) -> Any:
        """`__torch_function__` does not hear of this call."""
        return self.read().as_subclass(cls)

    def __init_subclass__(cls) -> None:
        never_compile(cls.__torch_function__.__func__)  # type: ignore[attr-defined]
        never_compile(cls.__torch_dispatch__.__func__)  # type: ignore[attr-defined]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        is_getter = name == "__get__" and isinstance(function.__self__, GetSetDescriptorType)
        if function in _OF_BACKWARD:
            # Autograd's threads may need the lock.
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        with LOCK:
            if is_getter or _needs_no_bytes(name) or not _read_all(args, kwargs):
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        _read_all(args, kwargs)
        return op(*args, **(kwargs or {}))


def _read_all(*arguments: Any) -> bool:
    """Returns whether it has found any to read."""
    found = False
    for each in tensors_in(arguments):
        if isinstance(each, Deferred):
            found = True
            Deferred.read(each)
    return found
