"""The models and optimizers that share one budget, and their job on each device."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memstow._errors import DeviceError
from memstow.torch._device import interface_for, is_measurable
from memstow.torch._fit.blocks import survey
from memstow.torch._fit.compiled_blocks import restore_blocks
from memstow.torch._fit.job import Job
from memstow.torch._fit.offload import parameters_of
from memstow.torch._fit.routing import known_modules
from memstow.torch._fit.settings import AUTO, Settings
from memstow.torch._hooks import install as hook

_MARKER_NAME = "_fitted"

fitting_of: weakref.WeakKeyDictionary[nn.Module, "Fitting"] = weakref.WeakKeyDictionary()
"""For every module of a fitted model. This is what keeps a fitting alive."""
live_fittings: weakref.WeakSet["Fitting"] = weakref.WeakSet()


class _Marker:
    """A model's one new attribute. It puts a deep copy of the model under the same budget."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        model = self._model()
        fitting, copy = model and fitting_of.get(model), memo.get(id(model))
        if not fitting or copy is None:
            return OrderedDict()
        # The copy is still empty, so its modules are surveyed when it is first called.
        fitting.models.add(copy)
        fitting_of[copy] = fitting
        return _Marker(copy)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must load without memstow, and with `weights_only=True`.
        return OrderedDict, ()


class Fitting:
    """With `adopts_all`, it takes every model and optimizer that no other fitting has."""

    def __init__(self, settings: Settings, *, adopts_all: bool = False) -> None:
        self.settings, self.adopts_all = settings, adopts_all
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, list[Any]] = (
            weakref.WeakKeyDictionary()
        )
        """Each with the handles of the hooks that were put on it."""
        self.jobs: dict[torch.device, Job] = {}
        self._modules: list[weakref.ref[nn.Module]] = []
        live_fittings.add(self)

    @property
    def has_run(self) -> bool:
        return any(job.has_run for job in self.jobs.values())

    def add_model(self, model: nn.Module, *, marks: bool = True) -> None:
        parts = set(model.modules())
        for part in [each for each in self.models if each in parts]:
            self.models.discard(part)
        self.models.add(model)
        if marks:
            vars(model)[_MARKER_NAME] = _Marker(model)
        for module, facts in survey(model, opens_heads=not self.settings.exact).items():
            known_modules[module], fitting_of[module] = facts, self
        self.resurvey()

    def remove_model(self, model: nn.Module) -> None:
        owned = [each for each in self.optimizers if self.trains(each)]
        self.models.discard(model)
        restore_blocks(model)
        for module in model.modules():
            vars(module).pop(_MARKER_NAME, None)
            known_modules.pop(module, None)
            fitting_of.pop(module, None)
        self.resurvey()
        for optimizer in list(self.optimizers):
            if not self.models or (optimizer in owned and not self.trains(optimizer)):
                self.release(optimizer)
        if not self.models and not self.adopts_all:
            live_fittings.discard(self)

    def release(self, optimizer: Optimizer) -> None:
        """Takes the hooks off an optimizer, and brings its state back to the device."""
        for handle in self.optimizers.pop(optimizer):
            handle.remove()
        for job in self.jobs.values():
            job.offloader.bring_back(optimizer)
            job.offloader.optimizers.discard(optimizer)
            job.offloader.recount()

    def resurvey(self) -> None:
        """Takes in the modules that the program has added to its models, as PEFT does."""
        modules: dict[nn.Module, None] = {}
        for model in list(self.models):
            for module, facts in survey(model, opens_heads=not self.settings.exact).items():
                modules[module] = None
                known = known_modules.setdefault(module, facts)
                fitting_of.setdefault(module, self)
                if not facts.is_replayable and known.is_replayable:
                    known_modules[module] = facts
        self._modules = [weakref.ref(module) for module in modules]

    def trains(self, optimizer: Optimizer) -> bool:
        return trains(optimizer, self.models)

    def job_on(self, device: torch.device) -> Job:
        if device not in self.jobs:
            if not is_measurable(device):
                raise DeviceError(f"fit can measure the CPU and CUDA devices, but not {device}")
            needs_hook = device.type == "cpu" and not hook.is_installed()
            if needs_hook:
                hook.install_if_absent()
            if device.type == "cpu" and self.settings.budget == AUTO:
                hook.refuse_when_memory_runs_out()
            job = self.jobs[device] = Job(self.settings, interface_for(device), _Modules(self))
            if needs_hook:
                job.meter.include_older_tensors()
        return self.jobs[device]

    def assign_optimizers(self) -> None:
        """Gives each optimizer to the job of the device that its parameters are on now."""
        for optimizer in list(self.optimizers):
            for device, job in self.jobs.items():
                if device_of_optimizer(optimizer) == device:
                    job.offloader.optimizers.add(optimizer)


class _Modules:
    """Lists a fitting's modules for its job, without keeping the fitting alive."""

    def __init__(self, fitting: Fitting) -> None:
        self._fitting = weakref.ref(fitting)

    def __call__(self) -> Iterator[nn.Module]:
        fitting = self._fitting()
        for reference in fitting._modules if fitting else ():
            if (module := reference()) is not None:
                yield module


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
