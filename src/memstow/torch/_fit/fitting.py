"""The models and optimizers that share one budget, and their job on each device."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memstow._errors import DeviceError
from memstow.torch._device import interface_for, is_measurable
from memstow.torch._fit.job import Job
from memstow.torch._fit.optimizer_state import parameters_of
from memstow.torch._fit.settings import AUTO, Settings
from memstow.torch._fit.survey import Survey
from memstow.torch._hooks import install as hook


class Fitting:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, list[Any]] = (
            weakref.WeakKeyDictionary()
        )
        """Each with the handles of the hooks that were put on it."""
        self.jobs: dict[torch.device, Job] = {}
        self.survey = Survey()

    @property
    def has_run(self) -> bool:
        return any(job.has_run for job in self.jobs.values())

    def add_model(self, model: nn.Module) -> None:
        parts = set(model.modules())
        for part in [each for each in self.models if each in parts]:
            self.models.discard(part)
        self.models.add(model)
        self.survey.update(self.models)

    def remove_model(self, model: nn.Module) -> None:
        owned = [each for each in self.optimizers if trains(each, self.models)]
        self.models.discard(model)
        self.survey.update(self.models)
        for job in self.jobs.values():
            job.sharded.release(model.modules())
            if not self.models:
                job.stop()
        for optimizer in list(self.optimizers):
            if not self.models or (optimizer in owned and not trains(optimizer, self.models)):
                self.release(optimizer)

    def release(self, optimizer: Optimizer) -> None:
        """Takes the hooks off an optimizer, and brings its state back to the device."""
        for handle in self.optimizers.pop(optimizer):
            handle.remove()
        for job in self.jobs.values():
            job.panel.movable_bytes = 0
            job.offloader.remove(optimizer)

    def job_on(self, device: torch.device) -> Job:
        if device not in self.jobs:
            if not is_measurable(device):
                raise DeviceError(f"fit can measure the CPU and CUDA devices, but not {device}")
            needs_hook = device.type == "cpu" and not hook.is_installed()
            if needs_hook:
                hook.install_if_absent()
            if device.type == "cpu" and self.settings.budget == AUTO:
                hook.refuse_when_memory_runs_out()
            job = self.jobs[device] = Job(self.settings, interface_for(device), self.survey)
            if needs_hook:
                job.usage.meter.include_older_tensors()
            self.assign(self.optimizers)
        return self.jobs[device]

    def assign(self, optimizers: Iterable[Optimizer]) -> None:
        """Gives each optimizer to the job of the device that its parameters are on now."""
        for optimizer in list(optimizers):
            if (device := device_of_optimizer(optimizer)) in self.jobs:
                self.jobs[device].offloader.add(optimizer)


def trains(optimizer: Optimizer, models: Iterable[nn.Module]) -> bool:
    """Whether an optimizer has any parameter of these models."""
    theirs = {id(each) for model in models for each in model.parameters()}
    return any(id(each) in theirs for _, each in parameters_of(optimizer))


def device_of(module: nn.Module) -> torch.device | None:
    """The device of a module's first parameter. None if it has none, or only a shape."""
    first = next(module.parameters(), None)
    return None if first is None or first.is_meta else first.device


def device_of_optimizer(optimizer: Optimizer) -> torch.device | None:
    first = next((each for _, each in parameters_of(optimizer)), None)
    return None if first is None or first.is_meta else first.device
