"""Says at each moment which module is running, and in which phase of a step.

A backward pass calls no module. So wherever a tensor enters or leaves a module in the forward pass,
its autograd node is told to announce the module that made it.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.jit._builtins import _register_builtin
from torch.optim import optimizer as optimizers

from memstow import _core
from memstow._categories import BACKWARD, FORWARD, INPUTS, UPDATE, WEIGHTS
from memstow.runtime._labels import BOUNDARY, Journal, Label
from memstow.torch._fit.blocks import Role, survey
from memstow.torch._fit.modes import is_in_backward, is_transformed, never_compile
from memstow.torch._fit.step_cost import base_class_of, is_probe
from memstow.torch._fit.tensors import tensors_in
from memstow.torch._watch.owners import GpuMarker, Owners

_is_compiler_on = torch._C._dynamo.eval_frame.get_eval_frame_callback


class _Place(NamedTuple):
    """A module's labels, by their numbers."""

    path: str
    block: str
    forward: int
    backward: int
    recomputed: int


class _Thread(threading.local):
    place: _Place | None = None
    """That of the innermost module that is being called."""
    is_in_backward = False
    newest_node = -1
    """The sequence number of the last autograd node that was given a label."""


class Watcher:
    def __init__(self, journal: Journal, mark_on_gpu: GpuMarker) -> None:
        self.journal, self.owners = journal, Owners(journal, mark_on_gpu)
        self._places: dict[int, _Place] = {}
        self._call_counts: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._thread = _Thread()
        self._label = 0
        self._pass_start: float | None = None
        self._pass_seconds = self._update_start = 0.0

    def install(self) -> None:
        nn.Module.__call__ = self._wrap_call(nn.Module.__call__)  # type: ignore[method-assign]
        autograd: Any = torch.autograd
        autograd._engine_run_backward = self._wrap_backward(autograd._engine_run_backward)
        kernels: Any = torch._C._nn
        kernels.cross_entropy_loss = self._wrap_loss(kernels.cross_entropy_loss)
        optimizers.register_optimizer_step_pre_hook(self._before_update)
        optimizers.register_optimizer_step_post_hook(self._after_update)
        nn.modules.module.register_module_parameter_registration_hook(self._note_parameter)
        for method in (Watcher._before_update, Watcher._after_update, Watcher._note_parameter):
            never_compile(method)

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

    def _wrap_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or _is_compiler_on():
                return original(module, *args, **kwargs)
            thread, label = self._thread, self._label
            outer = thread.place
            if outer is None and not self._begin_outermost(module, args, kwargs):
                return original(module, *args, **kwargs)
            if (place := self._places.get(id(module))) is None:
                return original(module, *args, **kwargs)
            is_traced = torch.is_grad_enabled() and not thread.is_in_backward
            if is_traced and outer is not None:
                self._label_newest_node(args, outer.backward)
            thread.place, start = place, time.perf_counter() if is_traced else 0
            self.announce(place.recomputed if thread.is_in_backward else place.forward)
            try:
                result = original(module, *args, **kwargs)
            finally:
                thread.place = outer
                self.announce(label)
            if is_traced:
                self._label_newest_node(result, place.backward)
                if place.block == place.path:
                    self.journal.block_seconds[place.path] = time.perf_counter() - start
                    outputs = ((each, "") for each in tensors_in(result) if type(each) is Tensor)
                    self.owners.mark(BOUNDARY, outputs, replaces=False)
            return result

        never_compile(call, nor_its_callees=False)
        return call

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
        if torch.is_grad_enabled() and self._pass_start is None:
            self._pass_start = time.perf_counter()
        self.journal.call_count += 1
        inputs = ((each, "") for each in tensors_in((args, kwargs)) if type(each) is Tensor)
        self.owners.mark(INPUTS, inputs, replaces=False)
        return True

    def _name_modules(self, root: nn.Module) -> None:
        known = self._places.get(id(root))
        top = known.path if known else type(getattr(root, "_orig_mod", root)).__name__
        facts, paths, block = survey(root), {}, known.block if known else ""
        for name, module in root.named_modules():
            path = paths[module] = ".".join(
                [top, *(p for p in name.split(".") if p and p != "_orig_mod")]
            )
            if not block or not f"{path}.".startswith(f"{block}."):
                is_block = module is not root and facts[module].role is Role.BLOCK
                block = path if is_block and facts[module].is_replayable else ""
            if id(module) not in self._places:
                weakref.finalize(module, self._places.pop, id(module), None).atexit = False
            labels = (
                Label(FORWARD, path, block, True),
                Label(BACKWARD, path, block),
                Label(BACKWARD, path, block, True),
            )
            self._places[id(module)] = _Place(path, block, *map(self.journal.number_of, labels))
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

    def _wrap_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if is_in_backward() or is_transformed():
                return original(*args, **kwargs)
            restore = self.restoring()
            self.announce(self.journal.number_of(Label(BACKWARD)))
            try:
                return original(*args, **kwargs)
            finally:
                self.owners.mark_gradients()
                restore()
                if self._pass_start is not None:
                    self.journal.step_seconds = self._pass_seconds = (
                        time.perf_counter() - self._pass_start
                    )
                    self._pass_start = None

        never_compile(run_backward)
        return run_backward

    def _wrap_loss(self, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def cross_entropy_loss(*args: Any, **kwargs: Any) -> Tensor:
            if torch.compiler.is_dynamo_compiling() or _is_compiler_on() or is_transformed():
                return original(*args, **kwargs)
            place, restore, number_of = self._thread.place, self.restoring(), self.journal.number_of
            # `fit` computes such a loss by rows.
            is_simple = len(args) == 6 and args[2] is None and not args[5] and args[0].dim() == 2
            label = Label(
                FORWARD, self.current_path, place.block if place else "", is_loss=is_simple
            )
            self._label_newest_node(
                args[:1], place.backward if place else number_of(Label(BACKWARD))
            )
            self.announce(number_of(label))
            try:
                loss = original(*args, **kwargs)
            finally:
                restore()
            self._label_newest_node(loss, number_of(label._replace(phase=BACKWARD)))
            return loss

        never_compile(cross_entropy_loss)
        # TorchScript compiles `F.cross_entropy` from its source, and must know what that calls.
        _register_builtin(cross_entropy_loss, "aten::cross_entropy_loss")
        return cross_entropy_loss

    def _before_update(self, optimizer: optimizers.Optimizer, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and not is_probe(optimizer):
            self.owners.add_optimizer(optimizer)
            self.journal.steps_in_parts &= base_class_of(optimizer) is not None
            self._update_start = time.perf_counter()
            self.journal.update_times.append(_core.advance_history())
            self.announce(self.journal.number_of(Label(UPDATE)))

    def _after_update(self, optimizer: optimizers.Optimizer, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and not is_probe(optimizer):
            self.owners.mark_weights()
            self.owners.mark_state()
            self.announce(self.journal.number_of(Label(BACKWARD)) if is_in_backward() else 0)
            self.journal.step_seconds = (
                self._pass_seconds + time.perf_counter() - self._update_start
            )

    def _note_parameter(self, _: nn.Module, __: str, parameter: Tensor | None) -> None:
        """Marks a weight at once, in case the run ends before its model is called."""
        if not torch.compiler.is_dynamo_compiling():
            self.owners.mark(WEIGHTS, [(parameter, "")], replaces=False)


def _announce_quietly(watcher: Watcher, label_number: int, _: object) -> None:
    watcher.announce(label_number)


never_compile(_announce_quietly)
