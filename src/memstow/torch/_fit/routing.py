"""Sends each call of a module to whoever is following the calls on this thread.

`fit` stores nothing on a model's modules. It replaces `nn.Module.__call__` while any model is
fitted, so pickling, copying and wrapping a model work as they do without it.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memstow.torch._fit.blocks import ModuleFacts, is_compiled
from memstow.torch._fit.modes import innermost_pack_hook, is_transformed

known_modules: weakref.WeakKeyDictionary[nn.Module, ModuleFacts] = weakref.WeakKeyDictionary()

plain_call: Callable[..., Any] = nn.Module.__call__
"""PyTorch's own way to call a module."""


class ModuleCall(NamedTuple):
    module: nn.Module
    facts: ModuleFacts
    includes_hooks: bool
    """Whether the function that is followed runs the module's own hooks too."""


class Follower(ABC):
    """Sees the calls that containers make, and the tensors that autograd saves."""

    @abstractmethod
    def pack(self, tensor: Tensor) -> object:
        """Autograd's hook for a saved tensor."""

    @abstractmethod
    def follow(self, call: ModuleCall, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs `forward` on the arguments."""

    def call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        facts = known_modules.get(module)
        if facts is None:
            return plain_call(module, *args, **kwargs)
        if not torch.is_grad_enabled() or innermost_pack_hook() != self.pack or is_transformed():
            with handled_by(INSIDE_BLOCK):
                return plain_call(module, *args, **kwargs)
        if is_compiled(module) or not (module._forward_pre_hooks or module._forward_hooks):
            whole = partial(plain_call, module)
            return self.follow(ModuleCall(module, facts, True), whole, args, kwargs)
        return _inside_hooks(
            module, partial(self.follow, ModuleCall(module, facts, False)), args, kwargs
        )


def _inside_hooks(module: nn.Module, follow: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a module so that `follow` wraps its `forward` alone. Its hooks then run only once."""
    attributes, forward, thread = vars(module), module.forward, threading.get_ident()
    earlier = {"forward": forward} if "forward" in attributes else {}

    def restore() -> None:
        if attributes.get("forward") is followed:
            del attributes["forward"]
            attributes.update(earlier)

    def followed(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return forward(*args, **kwargs)
        restore()
        return follow(forward, args, kwargs)

    attributes["forward"] = followed
    try:
        return plain_call(module, *args, **kwargs)
    finally:
        restore()


INSIDE_BLOCK = "inside a block"
"""Calls are not followed, and all code must do just what it does in a replay."""
UNRECORDED = "in a call that is not recorded"
"""Calls are not followed, because nothing will be recomputed."""


class _ThreadState(threading.local):
    handler: Follower | str | None = None
    """None outside any fitted model."""


thread_state = _ThreadState()


class handled_by:
    """Sets this thread's handler for the body of a `with` statement."""

    def __init__(self, handler: Follower | str) -> None:
        self._handler = handler

    def __enter__(self) -> None:
        self._earlier, thread_state.handler = thread_state.handler, self._handler

    def __exit__(self, *_: object) -> None:
        thread_state.handler = self._earlier
