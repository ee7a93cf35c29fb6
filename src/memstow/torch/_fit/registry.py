"""Which fitting each module and each optimizer belongs to."""

import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memstow.torch._device import is_measurable
from memstow.torch._fit.compiled_blocks import restore_blocks
from memstow.torch._fit.fitting import Fitting, device_of_optimizer, trains
from memstow.torch._fit.job import Job
from memstow.torch._fit.offload import loading
from memstow.torch._fit.offload.paging import HostPaging
from memstow.torch._optimizers import base_class_of, narrowed

_MARKER_NAME = "_fitted"


class Registry:
    def __init__(self) -> None:
        self.fitting_of: weakref.WeakKeyDictionary[nn.Module, Fitting] = weakref.WeakKeyDictionary()
        """For every module of a fitted model. This is what keeps a fitting alive."""
        self.fittings: weakref.WeakSet[Fitting] = weakref.WeakSet()
        self.adopting: Fitting | None = None
        """Under `memstow run`, the fitting that takes every model that no other one has."""
        self.paging_from_start: HostPaging | None = None
        """Under `memstow run`, what holds main memory to the budget before any model is called."""

    def add_model(self, fitting: Fitting, model: nn.Module, *, marks: bool = True) -> None:
        fitting.add_model(model)
        self.fittings.add(fitting)
        self.fitting_of.update(dict.fromkeys(model.modules(), fitting))
        if marks:
            vars(model)[_MARKER_NAME] = _Marker(self, model)

    def remove_model(self, model: nn.Module) -> None:
        fitting = self.fitting_of[model]
        restore_blocks(model)
        for module in model.modules():
            vars(module).pop(_MARKER_NAME, None)
            self.fitting_of.pop(module, None)
        fitting.remove_model(model)
        if not fitting.models and fitting is not self.adopting:
            self.fittings.discard(fitting)

    def refresh(self, fitting: Fitting) -> None:
        """Takes in the modules that the program has added to its models, as PEFT does."""
        fitting.survey.update(fitting.models)
        for module in fitting.survey.modules():
            self.fitting_of.setdefault(module, fitting)
        fitting.assign(fitting.optimizers)

    def adopt(self, fitting: Fitting, optimizer: Optimizer) -> None:
        """All goes through PyTorch's hooks, which a wrapper reaches whichever `step` it holds."""
        if (owner := self._owner(optimizer)) is not fitting:
            if owner is not None:
                owner.release(optimizer)
            # The hooks find the fitting afresh, so that an optimizer does not keep it alive.
            fitting.optimizers[optimizer] = [
                optimizer.register_step_pre_hook(self._update),
                optimizer.register_load_state_dict_pre_hook(self._before_load),
                optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
            ]
            fitting.assign([optimizer])

    def find_owner(self, optimizer: Optimizer) -> Fitting | None:
        """The fitting of the model that an optimizer trains, which adopts the optimizer."""
        if (fitting := self._owner(optimizer)) is None:
            trained = (each for each in self.fittings if trains(optimizer, each.models))
            if (fitting := next(trained, self.adopting)) is not None:
                self.adopt(fitting, optimizer)
        return fitting

    def job_of(self, optimizer: Optimizer) -> Job | None:
        fitting, device = self._owner(optimizer), device_of_optimizer(optimizer)
        if fitting is None or device is None or not is_measurable(device):
            return None
        job = fitting.job_on(device)
        # A graph must capture the step as it is.
        return None if job.device.is_capturing() else job

    def _owner(self, optimizer: Optimizer) -> Fitting | None:
        return next((each for each in self.fittings if optimizer in each.optimizers), None)

    def _update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Runs the update in parts if it must. The optimizer's own step then has nothing to do."""
        if torch.compiler.is_compiling() or (job := self.job_of(optimizer)) is None:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is not None and base_class_of(optimizer):
            # Lightning runs the forward and backward passes in the closure.
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {**kwargs, "closure": lambda: loss}
        if job.update(optimizer):
            args = narrowed(optimizer, []), *args[1:]
        return args, kwargs

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> Any:
        job = self.job_of(optimizer)
        return job and loading.before_load(job.offloader, optimizer, saved)

    def _after_load(self, optimizer: Optimizer) -> None:
        if (job := self.job_of(optimizer)) is not None:
            job.updates.finish_loading(optimizer)


class _Marker:
    """A model's one new attribute. It puts a deep copy of the model under the same budget."""

    def __init__(self, registry: Registry, model: nn.Module) -> None:
        self._registry, self._model = registry, weakref.ref(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        model = self._model()
        fitting = None if model is None else self._registry.fitting_of.get(model)
        if fitting is None or (copy := memo.get(id(model))) is None:
            return OrderedDict()
        # The copy is still empty, so its modules are surveyed when it is first called.
        fitting.models.add(copy)
        self._registry.fitting_of[copy] = fitting
        return _Marker(self._registry, copy)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must load without memstow, and with `weights_only=True`.
        return OrderedDict, ()
