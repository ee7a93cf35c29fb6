"""Holds each accelerator to a budget from its first op, before any model is called on it."""

import itertools
import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from memstow.torch._device import is_measurable
from memstow.torch._events import Patches
from memstow.torch._fit.fitting import Fitting
from memstow.torch._fit.recompute import raw_pointers, unseen_uses
from memstow.torch._fit.registry import Registry
from memstow.torch._hooks.recorder_library import library


class Accelerators:
    def __init__(self, registry: Registry, patches: Patches) -> None:
        self._registry, self._patches = registry, patches
        self._fitting: weakref.ref[Fitting] | None = None
        self._hook: Any = None
        self._on_new_device = partial(_open, weakref.ref(self))

    def follow(self, fitting: Fitting) -> None:
        """Gives the devices that the program has used, or goes on to use, to this fitting."""
        self._fitting = weakref.ref(fitting)
        raw_pointers.install(self._patches)
        unseen_uses.install(self._patches, self._make_room)
        # transformers makes a model's parameters before it loads them, whenever it is imported.
        self._hook = self._hook or nn.modules.module.register_module_parameter_registration_hook(
            lambda *_: unseen_uses.patch_libraries(self._patches)
        )
        library().memstow_set_on_new_device(id(self._on_new_device))
        tensors = (itertools.chain(each.parameters(), each.buffers()) for each in fitting.models)
        for device in {each.device for each in itertools.chain.from_iterable(tensors)}:
            self.open(device)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
            library().memstow_set_on_new_device(None)

    def open(self, device: torch.device) -> None:
        fitting = self._fitting and self._fitting()
        is_active = fitting is not None and fitting in self._registry.fittings
        if fitting and is_active and device.type != "cpu" and is_measurable(device):
            job = fitting.job_on(device)
            if not job.has_run:
                # The pager then holds the device to the budget, before any model is called on it.
                job.usage.set_limit()
                job.usage.take_stock()
                job.usage.evict_excess()

    def _make_room(self, device: torch.device, nbytes: int) -> None:
        if device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        fitting = self._fitting and self._fitting()
        if fitting and device not in fitting.jobs:
            self.open(device)
        if fitting and device in fitting.jobs and (paging := fitting.jobs[device].usage.paging):
            paging.make_room(nbytes)


def _open(accelerators: "weakref.ref[Accelerators]", index: int) -> None:
    if (alive := accelerators()) and (kind := torch.accelerator.current_accelerator()):
        alive.open(torch.device(kind.type, index))
