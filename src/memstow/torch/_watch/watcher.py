"""Says at each moment which module is running, and in which phase of a step.

A backward pass calls no module. So wherever a tensor enters or leaves a module in the forward pass,
its autograd node is told to announce the module that made it.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memstow import _core
from memstow._categories import BACKWARD, FORWARD, INPUTS, UPDATE, WEIGHTS
from memstow.runtime._labels import Journal, Label
from memstow.torch._events import CallModule, Listener, events
from memstow.torch._internals import is_in_backward, is_transformed, never_compile
from memstow.torch._tensors import tensors_in
from memstow.torch._watch.owners import GpuMarker, Owners


class _Place(NamedTuple):
    """A module's labels, by their numbers."""

    path: str
    forward: int
    backward: int
    recomputed: int


class _Thread(threading.local):
    place: _Place | None = None
    """That of the innermost module that is being called."""
    is_in_backward = False
    newest_node = -1
    """The sequence number of the last autograd node that was given a label."""


class Watcher(Listener):
    def __init__(self, journal: Journal, mark_on_gpu: GpuMarker) -> None:
        self.journal, self.owners = journal, Owners(journal, mark_on_gpu)
        self._places: dict[int, _Place] = {}
        self._call_counts: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._thread = _Thread()
        self._label = 0

    def install(self) -> None:
        events().add(self)
        nn.modules.module.register_module_parameter_registration_hook(self._note_parameter)
        never_compile(Watcher._note_parameter)

    def finish(self) -> None:
        """Marks what has not been marked yet, since the run may have ended in mid-step."""
        self.owners.mark_weights()
        self.owners.mark_gradients()
        self.owners.mark_state()

    @property
    def current_path(self) -> str:
        return self._thread.place.path if self._thread.place else ""

    def announce(self, label_number: int) -> None:
        self._label = label_number
        self.journal.announce(label_number)

    def restoring(self) -> Callable[[], None]:
        """A function that announces the present label again."""
        return functools.partial(self.announce, self._label)

    def call_module(self, proceed: CallModule, module: nn.Module, args: Any, kwargs: Any) -> Any:
        thread, label = self._thread, self._label
        outer = thread.place
        if outer is None and not self._begin_outermost(module, args, kwargs):
            return proceed(module, args, kwargs)
        if (place := self._places.get(id(module))) is None:
            return proceed(module, args, kwargs)
        is_traced = torch.is_grad_enabled() and not thread.is_in_backward
        if is_traced and outer is not None:
            self._label_newest_node(args, outer.backward)
        thread.place = place
        self.announce(place.recomputed if thread.is_in_backward else place.forward)
        try:
            result = proceed(module, args, kwargs)
        finally:
            thread.place = outer
            self.announce(label)
        if is_traced:
            self._label_newest_node(result, place.backward)
        return result

    def _begin_outermost(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Returns whether the call is to be followed."""
        if is_transformed() or torch.compiler.is_compiling() or type(module).__hash__ is None:
            return False
        self._thread.is_in_backward = is_in_backward()
        if self._thread.is_in_backward:
            return True
        count = self._call_counts[module] = self._call_counts.get(module, 0) + 1
        # Looking at every weight takes too long to do for each token of a generated text.
        if count.bit_count() == 1:
            self._name_modules(module)
        self.journal.call_count += 1
        inputs = ((each, "") for each in tensors_in((args, kwargs)) if type(each) is Tensor)
        self.owners.mark(INPUTS, inputs, replaces=False)
        return True

    def _name_modules(self, root: nn.Module) -> None:
        known = self._places.get(id(root))
        top = known.path if known else type(getattr(root, "_orig_mod", root)).__name__
        paths = {}
        for name, module in root.named_modules():
            path = paths[module] = ".".join(
                [top, *(p for p in name.split(".") if p and p != "_orig_mod")]
            )
            if id(module) not in self._places:
                weakref.finalize(module, self._places.pop, id(module), None).atexit = False
            labels = Label(FORWARD, path, True), Label(BACKWARD, path), Label(BACKWARD, path, True)
            self._places[id(module)] = _Place(path, *map(self.journal.number_of, labels))
        self.owners.add_modules(paths)

    def _label_newest_node(self, tensors: Any, label_number: int) -> None:
        """Nodes run from the newest to the oldest, so that one's label serves those before it."""
        thread, newest = self._thread, None
        if type(tensors) is tuple and len(tensors) == 1:
            tensors = tensors[0]
        # Most modules take and return one tensor, and searching for it would cost the most here.
        for tensor in (tensors,) if type(tensors) is Tensor else tensors_in(tensors):
            node = tensor.grad_fn if type(tensor) is Tensor else None
            if node is not None and (number := node._sequence_nr()) > thread.newest_node:
                newest, thread.newest_node = node, number
        if newest is not None:
            newest.register_prehook(functools.partial(_announce_quietly, self, label_number))

    def run_backward(self, proceed: Callable[[], Any]) -> Any:
        if is_transformed():
            return proceed()
        restore = self.restoring()
        self.announce(self.journal.number_of(Label(BACKWARD)))
        try:
            return proceed()
        finally:
            self.owners.mark_gradients()
            restore()

    def cross_entropy(self, proceed: Callable[..., Tensor], *args: Any) -> Tensor:
        if is_transformed():
            return proceed(*args)
        place, restore, number_of = self._thread.place, self.restoring(), self.journal.number_of
        label = Label(FORWARD, self.current_path)
        self._label_newest_node(args[:1], place.backward if place else number_of(Label(BACKWARD)))
        self.announce(number_of(label))
        try:
            loss = proceed(*args)
        finally:
            restore()
        self._label_newest_node(loss, number_of(label._replace(phase=BACKWARD)))
        return loss

    def before_step(self, optimizer: Optimizer) -> None:
        self.owners.add_optimizer(optimizer)
        self.journal.update_times.append(_core.advance_history())
        self.announce(self.journal.number_of(Label(UPDATE)))

    def after_step(self, optimizer: Optimizer) -> None:
        self.owners.mark_weights()
        self.owners.mark_state()
        self.announce(self.journal.number_of(Label(BACKWARD)) if is_in_backward() else 0)

    def _note_parameter(self, _: nn.Module, __: str, parameter: Tensor | None) -> None:
        """Marks a weight at once, in case the run ends before its model is called."""
        if not torch.compiler.is_dynamo_compiling():
            self.owners.mark(WEIGHTS, [(parameter, "")], replaces=False)


def _announce_quietly(watcher: Watcher, label_number: int, _: object) -> None:
    watcher.announce(label_number)


never_compile(_announce_quietly)
