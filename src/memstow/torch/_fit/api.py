"""What `memstow.fit`, `memstow.unfit` and `memstow run --budget` do once PyTorch is imported."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memstow._errors import ArgumentError
from memstow._text import quoted
from memstow.torch._device import has_accelerator
from memstow.torch._events import events
from memstow.torch._fit import compiled_blocks
from memstow.torch._fit.fitter import Fitter
from memstow.torch._fit.fitting import Fitting, device_of, trains
from memstow.torch._fit.offload.paging import HostPaging, folders_for
from memstow.torch._fit.settings import AUTO, Settings
from memstow.torch._hooks.install import refuse_when_memory_runs_out


def fit(model: nn.Module, optimizers: object, settings: Settings) -> None:
    given = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    for each in given:
        if each is not None and not isinstance(each, Optimizer):
            raise ArgumentError(f"optimizer must be a torch.optim.Optimizer; got {quoted(each)}")
    if next(model.parameters(), None) is None:
        raise ArgumentError("the model has no parameters, so fit cannot tell which device it is on")
    registry = _fitter().registry
    if (earlier := registry.fitting_of.get(model)) is not None:
        given += [
            each for each in earlier.optimizers if each not in given and trains(each, [model])
        ]
        registry.remove_model(model)
    # Models that are fitted one after the other with the same settings, as a GAN's are, share.
    explicit = (each for each in registry.fittings if each is not registry.adopting)
    waiting = (each for each in explicit if each.settings == settings and not each.has_run)
    fitting = next(waiting, None) or Fitting(settings)
    registry.add_model(fitting, model)
    try:
        if settings.compile:
            compiled_blocks.compile_blocks(model)
        for optimizer in filter(None, given):
            registry.adopt(fitting, _unwrapped(optimizer))
        device = device_of(model)
        # A model on the CPU may be about to move to the GPU, as it does under Trainer.
        may_move = device == torch.device("cpu") and torch.accelerator.is_available()
        if device is not None and not may_move:
            fitting.job_on(device).updates.check_floor()
        _follow_accelerators(fitting)
    except BaseException:
        unfit(model)
        raise


def unfit(model: nn.Module) -> None:
    if (fitter := events().listener(Fitter)) is None:
        return
    registry = fitter.registry
    for module in model.modules():
        if module in registry.fitting_of:
            registry.remove_model(module)
    if not registry.fittings:
        fitter.close()


def fit_everything(settings: Settings) -> None:
    """Puts every model that the program calls, and every optimizer, under one budget."""
    registry = _fitter().registry
    registry.adopting = Fitting(settings)
    registry.fittings.add(registry.adopting)
    # On a machine with a GPU, the budget is likely to be meant for that.
    if (folders := folders_for(settings)) and not has_accelerator():
        registry.paging_from_start = HostPaging(settings.budget, folders)
    _follow_accelerators(registry.adopting)
    if settings.budget == AUTO:
        # Loading the model comes before any budget can act, and should not get the process killed.
        refuse_when_memory_runs_out()


def _follow_accelerators(fitting: Fitting) -> None:
    if fitting.settings.offload == AUTO and has_accelerator():
        _fitter().follow_accelerators(fitting)


def _fitter() -> Fitter:
    return events().listener(Fitter) or Fitter(events())


def _unwrapped(optimizer: Any) -> Any:
    """The real optimizer inside one of accelerate's or Lightning's wrappers."""
    while isinstance(
        inner := vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer"), Optimizer
    ):
        optimizer = inner
    return optimizer
