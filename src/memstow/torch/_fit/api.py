"""What `memstow.fit`, `memstow.unfit` and `memstow run --budget` do once PyTorch is imported."""

import torch
from torch import nn
from torch.optim import Optimizer

from memstow._errors import ArgumentError, BudgetError
from memstow._text import quoted
from memstow.torch._fit import compiled_blocks, interception, optimizer_hooks, patches
from memstow.torch._fit.fitting import Fitting, device_of, fitting_of, live_fittings, trains
from memstow.torch._fit.settings import AUTO, Settings
from memstow.torch._hooks.install import refuse_when_memory_runs_out


def fit(model: nn.Module, optimizers: object, settings: Settings) -> None:
    given = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    for each in given:
        if each is not None and not isinstance(each, Optimizer):
            raise ArgumentError(f"optimizer must be a torch.optim.Optimizer; got {quoted(each)}")
    if next(model.parameters(), None) is None:
        raise ArgumentError("the model has no parameters, so fit cannot tell which device it is on")
    if (earlier := fitting_of.get(model)) is not None:
        given += [
            each for each in earlier.optimizers if each not in given and trains(each, [model])
        ]
        earlier.remove_model(model)
    # Models that are fitted one after the other with the same settings, as a GAN's are, share.
    explicit = (each for each in live_fittings if each is not interception.adopting)
    waiting = (each for each in explicit if each.settings == settings and not each.has_run)
    fitting = next(waiting, None) or Fitting(settings)
    _install()
    fitting.add_model(model)
    if settings.compile:
        compiled_blocks.compile_blocks(model)
    try:
        for optimizer in filter(None, given):
            optimizer_hooks.adopt(fitting, optimizer_hooks.unwrapped(optimizer))
        device = device_of(model)
        # A model on the CPU may be about to move to the GPU, as it does under Trainer.
        may_move = device == torch.device("cpu") and torch.accelerator.is_available()
        if device is not None and not (may_move and settings.budget == AUTO):
            job = fitting.job_on(device)
            fitting.assign_optimizers()
            job.accounts.check_floor()
    except (BudgetError, OSError, RuntimeError):
        unfit(model)
        raise


def unfit(model: nn.Module) -> None:
    for module in model.modules():
        if (fitting := fitting_of.get(module)) is not None:
            fitting.remove_model(module)
    if not live_fittings and interception.adopting is None:
        optimizer_hooks.remove()
        patches.remove_all()


def fit_everything(settings: Settings) -> None:
    """Puts every model that the program calls, and every optimizer, under one budget."""
    interception.adopting = Fitting(settings, adopts_all=True)
    if settings.budget == AUTO:
        # Loading the model comes before any budget can act, and should not get the process killed.
        refuse_when_memory_runs_out()
    _install()


def _install() -> None:
    interception.install()
    optimizer_hooks.install()
