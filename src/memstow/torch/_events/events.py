"""Wraps module calls, the backward pass, cross-entropy and optimizers while anyone listens.

Nothing is stored on a model, so pickling, copying and wrapping one work as they always do.
"""

import functools
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _register_builtin
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from memstow.torch._events.listener import CallModule, Listener
from memstow.torch._events.patches import Patches
from memstow.torch._internals import is_compiler_on, is_in_backward, never_compile
from memstow.torch._optimizers import is_probe

Kind = TypeVar("Kind", bound=Listener)


class _Thread(threading.local):
    is_muted = False


class Events:
    def __init__(self) -> None:
        self._listeners: tuple[Listener, ...] = ()
        self._patches, self._thread = Patches(), _Thread()
        self._handles: list[Any] = []
        self._plain_call: CallModule | None = None
        self._route: Any = None

    def listener(self, kind: type[Kind]) -> Kind | None:
        return next((each for each in self._listeners if isinstance(each, kind)), None)

    def add(self, listener: Listener) -> None:
        """A later listener surrounds the earlier ones."""
        self._patches.apply(nn.Module, "__call__", self._wrap_module_call)
        self._patches.apply(torch.autograd, "_engine_run_backward", self._wrap_backward)
        self._patches.apply(torch._C._nn, "cross_entropy_loss", self._wrap_cross_entropy)
        self._patches.apply(Optimizer, "__init__", self._wrap_constructor)
        self._handles = self._handles or [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]
        self._set_listeners(*self._listeners, listener)

    def remove(self, listener: Listener) -> None:
        self._set_listeners(*(each for each in self._listeners if each is not listener))
        if not self._listeners:
            self._patches.undo()
            while self._handles:
                self._handles.pop().remove()

    def call_unheard(self, proceed: CallModule, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Calls a module whose inner calls the caller need not hear. They then cost no time."""
        thread = self._thread
        earlier = thread.is_muted
        try:
            thread.is_muted = len(self._listeners) == 1
            return proceed(module, args, kwargs)
        finally:
            thread.is_muted = earlier

    def _set_listeners(self, *listeners: Listener) -> None:
        route: Any = self._plain_call
        for listener in listeners:
            route = partial(listener.call_module, route)
        self._listeners, self._route = listeners, route

    def _wrap_module_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        self._plain_call = lambda module, args, kwargs: original(module, *args, **kwargs)
        thread, is_pytorch_s_own = self._thread, original is nn.Module._wrapped_call_impl

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            if not (thread.is_muted or is_compiler_on()):
                return self._route(module, args, kwargs)
            # This does the original's work itself, so as to add no frame to each call.
            if is_pytorch_s_own and module._compiled_call_impl is None:
                return module._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]
            return original(module, *args, **kwargs)

        never_compile(call, nor_its_callees=False)
        return call

    def _wrap_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            proceed = partial(original, *args, **kwargs)
            for listener in () if is_in_backward() else self._listeners:
                proceed = partial(listener.run_backward, proceed)
            return proceed()

        never_compile(run_backward)
        return run_backward

    def _wrap_cross_entropy(self, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def cross_entropy_loss(*args: Any, **kwargs: Any) -> Tensor:
            if is_dynamo_compiling() or is_compiler_on() or len(args) != 6 or kwargs:
                return original(*args, **kwargs)
            proceed = original
            for listener in self._listeners:
                proceed = partial(listener.cross_entropy, proceed)
            return proceed(*args)

        never_compile(cross_entropy_loss)
        # TorchScript compiles `F.cross_entropy` from its source, and must know what that calls.
        _register_builtin(cross_entropy_loss, "aten::cross_entropy_loss")
        return cross_entropy_loss

    def _wrap_constructor(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def construct(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            for listener in () if is_probe(optimizer) else self._listeners:
                listener.note_optimizer(optimizer)

        return construct

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            for listener in reversed(self._listeners):
                listener.before_step(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            for listener in self._listeners:
                listener.after_step(optimizer)


never_compile(Events._before_step)
never_compile(Events._after_step)


@functools.cache
def events() -> Events:
    """PyTorch is one for the whole process, and so is this."""
    return Events()
