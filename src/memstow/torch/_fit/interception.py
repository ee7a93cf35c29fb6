"""Where `fit` enters PyTorch: module calls, the backward pass, and cross-entropy."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._builtins import _register_builtin

from memstow.torch._device import is_measurable
from memstow.torch._fit import chunked_loss, compiled_blocks, lazy_floats, lazy_logits, routing
from memstow.torch._fit.fitting import Fitting, device_of, fitting_of
from memstow.torch._fit.job import Job
from memstow.torch._fit.modes import (
    innermost_pack_hook,
    is_in_backward,
    is_transformed,
    never_compile,
)
from memstow.torch._fit.patches import patch
from memstow.torch._fit.recorder import Recorder

_is_compiler_on = torch._C._dynamo.eval_frame.get_eval_frame_callback

adopting: Fitting | None = None
"""Under `memstow run`, the fitting that takes every model that the program calls."""


class _Latest(threading.local):
    job: Callable[[], Job | None] = staticmethod(lambda: None)
    """The job whose model this thread called last. The loss and the backward pass belong to it."""


_latest = _Latest()


def install() -> None:
    patch(nn.Module, "__call__", _wrap_module_call)
    patch(torch.autograd, "_engine_run_backward", _wrap_backward)
    patch(torch._C._nn, "cross_entropy_loss", _wrap_cross_entropy)


def _wrap_module_call(original: Callable[..., Any]) -> Callable[..., Any]:
    routing.plain_call = original

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _is_compiler_on():
            return original(self, *args, **kwargs)
        if type(self).forward is nn.Linear.forward and (job := _job_of_head(self, args, kwargs)):
            return job.inexact.project(self, args[0], partial(_route, self, args, kwargs))  # type: ignore[arg-type]
        handler = routing.thread_state.handler
        if isinstance(handler, str):
            return original(self, *args, **kwargs)
        return _route(self, args, kwargs)

    never_compile(call, nor_its_callees=False)
    return call


def _route(module: nn.Module, args: Any, kwargs: Any) -> Any:
    handler = routing.thread_state.handler
    if handler is None:
        return _call_from_outside(module, args, kwargs)
    if isinstance(handler, str):
        return routing.plain_call(module, *args, **kwargs)
    return handler.call(module, args, kwargs)


def _job_of_head(layer: nn.Module, args: Any, kwargs: Any) -> Job | None:
    """The job that decides about this call, if it is one of a model's last projection."""
    facts = routing.known_modules.get(layer)
    if facts is None or not facts.is_head or not lazy_logits.can_put_off(layer, args, kwargs):
        return None
    # An exact job only watches the call, which it may do inside a block too.
    fitting = fitting_of[layer]
    job = _latest.job() if fitting.settings.exact else _job_for_loss(args[0])
    is_own = job in fitting.jobs.values() and not is_in_backward()
    return job if is_own and not is_transformed() else None


def _call_from_outside(module: nn.Module, args: Any, kwargs: Any) -> Any:
    fitting = fitting_of.get(module) if isinstance(module, Hashable) else None
    if (fitting or adopting) is None:
        return routing.plain_call(module, *args, **kwargs)
    if is_in_backward() or is_transformed() or torch.compiler.is_compiling():
        with routing.handled_by(routing.INSIDE_BLOCK):
            return routing.plain_call(module, *args, **kwargs)
    device = device_of(module)
    if device is None or (fitting is None and not is_measurable(device)):
        return routing.plain_call(module, *args, **kwargs)
    if fitting is None:
        assert adopting is not None
        fitting = adopting
        if any(fitting_of.get(part, fitting) is not fitting for part in module.modules()):
            # This wraps a model that the program fitted itself, with a budget of its own.
            return routing.plain_call(module, *args, **kwargs)
        fitting.add_model(module, marks=False)
    elif module not in routing.known_modules:
        fitting.resurvey()
    if fitting.settings.compile:
        kwargs = compiled_blocks.without_unasked_cache(module, args, kwargs)
    job = fitting.job_on(device)
    if job.device.is_capturing() or not job.lock.acquire(blocking=False):
        with routing.handled_by(routing.INSIDE_BLOCK):
            return routing.plain_call(module, *args, **kwargs)
    try:
        _latest.job = weakref.ref(job)
        lazy_floats.install(wants_loss_by_rows)
        call = partial(job.call_model, module, refresh=partial(_refresh, fitting))
        return job.inexact.call_model(module, args, kwargs, call)
    finally:
        job.lock.release()


def _refresh(fitting: Fitting) -> None:
    fitting.resurvey()
    fitting.assign_optimizers()


def _wrap_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        job, handler = _latest.job(), routing.thread_state.handler
        if job is None or is_in_backward():
            return original(*args, **kwargs)
        if handler is not None:
            return job.run_backward_in_forward(
                partial(original, *args, **kwargs), accumulates=kwargs.get("accumulate_grad", True)
            )
        if not job.expects_backward or not job.lock.acquire(blocking=False):
            return original(*args, **kwargs)
        try:
            return job.run_backward(partial(original, *args, **kwargs))
        finally:
            job.lock.release()

    never_compile(run_backward)
    return run_backward


def wants_loss_by_rows(logits: Tensor) -> Job | None:
    """The job for which a loss on these logits should save memory, if there is one."""
    if torch.compiler.is_dynamo_compiling() or _is_compiler_on():
        return None
    job = _job_for_loss(logits)
    return job if job is not None and job.wants_loss_by_rows else None


def _job_for_loss(tensor: Tensor) -> Job | None:
    """The job that may change how a loss is computed from this tensor, at this place."""
    job, handler = _latest.job(), routing.thread_state.handler
    if job is None or tensor.device != job.device.device:
        return None
    if tensor.requires_grad and not job.expects_backward:
        return None
    # Code that may run a second time, in a checkpoint or a replay, must save the same tensors.
    hook = handler.pack if isinstance(handler, Recorder) else None
    is_ours = handler is None or handler is routing.UNRECORDED or hook is not None
    is_plain_code = not (is_in_backward() or is_transformed() or job.device.is_capturing())
    return job if is_ours and is_plain_code and innermost_pack_hook() == hook else None


def _wrap_cross_entropy(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def cross_entropy_loss(*args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling() or len(args) != 6 or kwargs:
            return original(*args, **kwargs)
        given, target, weight, reduction, ignore_index, smoothing = args
        as_float = isinstance(given, lazy_floats.Unconverted)
        logits = given.source if as_float else given
        is_simple = weight is None and not smoothing and chunked_loss.can_go_by_rows(logits, target)
        job = wants_loss_by_rows(logits) if is_simple else None
        precision = chunked_loss.precision_of(logits, as_float=as_float) if job else None
        if job is None or precision is None:
            return original(logits.float() if as_float else logits, *args[1:])
        job.accounts.loss_rows = len(logits)
        job.accounts.ledger.whole_logits.follow(logits)
        with job.computing_loss(chunked_loss.growth_of(logits)):
            return chunked_loss.cross_entropy_by_rows(
                logits, target, reduction, ignore_index, precision
            )

    never_compile(cross_entropy_loss)
    # TorchScript compiles `F.cross_entropy` from its source, and must know the function it calls.
    _register_builtin(cross_entropy_loss, "aten::cross_entropy_loss")
    return cross_entropy_loss
