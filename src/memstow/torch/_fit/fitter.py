"""Hears the program's module calls, backward passes, losses and steps, and tells their jobs."""

import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memstow.torch._device import is_measurable
from memstow.torch._events import CallModule, Events, Listener, Patches
from memstow.torch._fit import compiled_blocks
from memstow.torch._fit.accelerators import Accelerators
from memstow.torch._fit.fitting import Fitting, device_of
from memstow.torch._fit.inexact import lazy_logits, trl_tiles
from memstow.torch._fit.inexact.rows import Host
from memstow.torch._fit.job import Job
from memstow.torch._fit.loss import by_rows, lazy_floats
from memstow.torch._fit.recompute import compiled_graphs, raw_pointers, saved_objects
from memstow.torch._fit.recompute.recorder import RECORD
from memstow.torch._fit.recompute.sharding import refuse_engines
from memstow.torch._fit.registry import Registry
from memstow.torch._internals import (
    has_saved_tensor_hooks,
    is_compiler_on,
    is_in_backward,
    is_transformed,
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inside: Job | None = None
        """The job whose model this thread is running."""
        self.is_in_layer = False
        self.jobs: list[weakref.ref[Job]] = []
        """Those whose models it has called since its last backward pass, the latest last."""


class Fitter(Listener):
    def __init__(self, events: Events) -> None:
        self._events, self.registry = events, Registry()
        self._thread, self._patches = _Thread(), Patches()
        self._accelerators = Accelerators(self.registry, self._patches)
        events.add(self)

    def close(self) -> None:
        self._events.remove(self)
        self._accelerators.close()
        self._patches.undo()

    def follow_accelerators(self, fitting: Fitting) -> None:
        self._accelerators.follow(fitting)

    def call_module(self, proceed: CallModule, module: nn.Module, args: Any, kwargs: Any) -> Any:
        thread = self._thread
        if (job := thread.inside) is None:
            return self._call_from_outside(proceed, module, args, kwargs)
        if thread.is_in_layer or (number := job.survey.numbers.get(id(module))) is None:
            return proceed(module, args, kwargs)
        panel, outer = job.panel, job.panel.place
        try:
            thread.is_in_layer, panel.place = True, job.place_for(number)
            call = partial(self._events.call_unheard, proceed, module, args, kwargs)
            if id(module) in job.survey.heads:
                return self._call_head(job, module, call, args, kwargs)
            return call()
        finally:
            thread.is_in_layer, panel.place = False, outer

    def _call_head(
        self, job: Job, head: nn.Module, call: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        is_linear = isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward
        if (
            is_linear
            and lazy_logits.can_put_off(head, args, kwargs)
            and self._may_change_loss(job, args[0])
        ):
            job.note_head()
            return job.inexact.project(head, args[0], call)  # type: ignore[arg-type]
        return call()

    def _call_from_outside(
        self, proceed: CallModule, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        registry, thread = self.registry, self._thread
        fitting = registry.fitting_of.get(module) if isinstance(module, Hashable) else None
        if (fitting or registry.adopting) is None:
            return proceed(module, args, kwargs)
        if is_in_backward() or is_transformed() or torch.compiler.is_compiling():
            return self._events.call_unheard(proceed, module, args, kwargs)
        device = device_of(module)
        if device is None or (fitting := fitting or self._adopt(module, device)) is None:
            return proceed(module, args, kwargs)
        if fitting.settings.compile:
            kwargs = compiled_blocks.without_unasked_cache(module, args, kwargs)
        job = fitting.job_on(device)
        if not job.has_run:
            refuse_engines(module)
            raw_pointers.install(self._patches)
            saved_objects.install(self._patches)
        if job.device.is_capturing() or not job.lock.acquire(blocking=False):
            return self._events.call_unheard(proceed, module, args, kwargs)

        def run(args: Any, kwargs: Any) -> Any:
            is_recorded = job.panel.mode == RECORD
            if is_recorded or job.is_tight:
                self._patch_libraries(job)
            if not fitting.settings.exact:
                trl_tiles.install(self._patches, self._host_for_logits)
            # Layers are heard only to name what is recomputed, and to find the logits.
            may_be_refused = is_recorded or (job.is_tight and not torch.is_grad_enabled())
            if may_be_refused or not fitting.settings.exact:
                return self.call_module(proceed, module, args, kwargs)
            return self._events.call_unheard(proceed, module, args, kwargs)

        try:
            thread.inside = job
            if not thread.jobs or thread.jobs[-1]() is not job:
                others = [each for each in thread.jobs if each() not in (None, job)]
                thread.jobs = [*others, weakref.ref(job)]
            job.inexact.begin_call()
            return job.call_model(module, run, partial(registry.refresh, fitting), args, kwargs)
        finally:
            thread.inside = None
            job.lock.release()

    def _adopt(self, module: nn.Module, device: torch.device) -> Fitting | None:
        registry, fitting = self.registry, self.registry.adopting
        # A module may wrap a model that the program fitted itself, with a budget of its own.
        is_free = all(
            registry.fitting_of.get(part, fitting) is fitting for part in module.modules()
        )
        if fitting is None or not is_free or not is_measurable(device):
            return None
        registry.add_model(fitting, module, marks=False)
        return fitting

    def _patch_libraries(self, job: Job) -> None:
        """This is repeated, since the program may import them at any time."""
        lazy_floats.install(self._patches, self._job_for_loss, self._is_in_model)
        compiled_graphs.install(
            self._patches, self._is_recording, has_compiled=job.survey.has_compiled
        )

    def _host_for_logits(self, hidden: Tensor, logits_bytes: int) -> Host | None:
        job = self._thread.inside
        is_own = job is not None and hidden.device == job.device.device
        return job.inexact if job and is_own and job.inexact.should_slice(logits_bytes) else None

    def _is_in_model(self) -> bool:
        return self._thread.inside is not None

    def _is_recording(self) -> bool:
        job = self._latest_job()
        return job is not None and job.panel.mode == RECORD and not is_in_backward()

    def _latest_job(self) -> Job | None:
        return self._thread.jobs[-1]() if self._thread.jobs else None

    def run_backward(self, proceed: Callable[[], Any]) -> Any:
        thread, taken = self._thread, []
        if is_transformed():
            return proceed()
        try:
            for job in (each() for each in reversed(thread.jobs)):
                if job is not None and job.expects_backward and job.lock.acquire(blocking=False):
                    taken.append(job)
                    proceed = partial(
                        job.run_backward, proceed, is_inside_model=self._is_in_model()
                    )
            return proceed()
        finally:
            for job in taken:
                job.lock.release()

    def cross_entropy(self, proceed: Callable[..., Tensor], *args: Any) -> Tensor:
        given, target, weight, reduction, ignore_index, smoothing = args
        as_float = isinstance(given, lazy_floats.Unconverted)
        logits = given.source if as_float else given
        is_simple = weight is None and not smoothing and by_rows.can_go_by_rows(logits, target)
        job = self._job_for_loss(logits) if is_simple else None
        precision = by_rows.precision_of(logits, as_float=as_float) if job else None
        if job is None or precision is None:
            return proceed(logits.float() if as_float else logits, *args[1:])
        job.usage.accounts.work.loss_rows = len(logits)
        job.enter()
        return by_rows.cross_entropy_by_rows(
            logits, target, reduction, ignore_index, precision, job.recorder
        )

    def _job_for_loss(self, logits: Tensor) -> Job | None:
        """The job for which a loss on these logits should save memory, if there is one."""
        if torch.compiler.is_dynamo_compiling() or is_compiler_on():
            return None
        job = self._latest_job()
        is_tight = job is not None and job.needs_loss_by_rows(4 * logits.numel())
        return job if job and is_tight and self._may_change_loss(job, logits) else None

    def _may_change_loss(self, job: Job, tensor: Tensor) -> bool:
        if tensor.device != job.device.device or (
            tensor.requires_grad and not job.expects_backward
        ):
            return False
        # Code in the user's own checkpoint runs twice, and must save the same tensors each time.
        is_special = is_in_backward() or is_transformed() or has_saved_tensor_hooks()
        return not is_special and not job.device.is_capturing()

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self.registry.find_owner(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        """Moves the job's hook behind the user's, since they may still change the gradients."""
        if fitting := self.registry.find_owner(optimizer):
            optimizer._optimizer_step_pre_hooks.move_to_end(fitting.optimizers[optimizer][0].id)  # type: ignore[attr-defined]

    def after_step(self, optimizer: Optimizer) -> None:
        if (job := self.registry.job_of(optimizer)) is not None:
            job.finish_update(optimizer)
            fitting = self.registry.find_owner(optimizer)
            for other in fitting.jobs.values() if fitting and not is_in_backward() else ():
                if not other.has_run and other is not job and other.device.is_asynchronous:
                    other.report_from_aside()
