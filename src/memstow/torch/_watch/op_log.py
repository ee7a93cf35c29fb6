"""Logs the ops of a program's first steps on the CPU, for the report's forecast."""

import contextlib
import ctypes
import enum
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memstow import _core
from memstow._errors import HookError
from memstow.torch._events import CallModule, Listener
from memstow.torch._hooks.library import load_library
from memstow.torch._hooks.recorder_library import library
from memstow.torch._internals import is_in_backward, is_transformed
from memstow.torch._layers import is_compiled

# The forecast judges by the last three.
_STEPS = 9


class Mark(enum.IntEnum):
    """The numbers are those of csrc/hooks/op_log.h."""

    BACKWARD_BEGINS = 0
    BACKWARD_ENDS = 1
    UPDATE_BEGINS = 2
    UPDATE_ENDS = 3
    STEP_ENDS = 4
    LOSS_BEGINS = 5


class OpLog(Listener):
    def __init__(self) -> None:
        self._has_begun = self._is_compiled = False
        self._logger: int | None = None
        self._first_optimizer: weakref.ref[Optimizer] | None = None
        self._steps = 0

    def finish(self) -> _core.LoggedProgram | None:
        """None if no model ran on the CPU, or if its ops could not be seen."""
        if self._logger is None or self._is_compiled:
            return None
        library().memstow_stop_log()
        size = ctypes.c_size_t()
        events = library().memstow_read_log(self._logger, ctypes.byref(size))
        return _core.LoggedProgram(ctypes.string_at(events, size.value)) if events else None

    def _mark(self, mark: Mark) -> None:
        if self._logger is not None:
            library().memstow_mark_log(mark)

    def call_module(self, proceed: CallModule, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._steps >= _STEPS:
            return proceed(module, args, kwargs)
        self._is_compiled |= is_compiled(module)
        if self._logger is not None:
            library().memstow_resume_log()
        elif not self._has_begun and not is_transformed() and not torch.compiler.is_compiling():
            self._begin(module)
        return proceed(module, args, kwargs)

    def _begin(self, module: nn.Module) -> None:
        if (weight := next(module.parameters(), None)) is None or weight.is_meta:
            return
        self._has_begun = True
        # Without a recorder, the page only lacks its forecast.
        with contextlib.suppress(HookError):
            if weight.is_cpu and not self._is_compiled:
                reader = _core.host_allocator().live_bytes_reader()
                self._logger = library().memstow_start_log(*reader, load_library().memstow_set_gate)

    def run_backward(self, proceed: Callable[[], Any]) -> Any:
        self._mark(Mark.BACKWARD_BEGINS)
        try:
            result = proceed()
        except BaseException:
            # This ends the phase, and does not count as a step.
            self._mark(Mark.UPDATE_ENDS)
            raise
        self._mark(Mark.BACKWARD_ENDS)
        return result

    def cross_entropy(self, proceed: Callable[..., Tensor], *args: Any) -> Tensor:
        logits, _, weight, _, _, smoothing = args
        if torch.is_tensor(logits) and logits.dim() == 2 and weight is None and not smoothing:
            self._mark(Mark.LOSS_BEGINS)
        return proceed(*args)

    def before_step(self, optimizer: Optimizer) -> None:
        if not is_in_backward():
            self._mark(Mark.UPDATE_BEGINS)

    def after_step(self, optimizer: Optimizer) -> None:
        if is_in_backward() or self._logger is None:
            return
        self._mark(Mark.UPDATE_ENDS)
        # A step may have several updates, as a GAN's has.
        self._first_optimizer = self._first_optimizer or weakref.ref(optimizer)
        if self._first_optimizer() is optimizer:
            self._mark(Mark.STEP_ENDS)
            self._steps += 1
        if self._steps == _STEPS:
            library().memstow_stop_log()
