"""Decides which convolutions may return their result channels-last.

That saves converting between neighbouring layers, but some code behaves differently for it. So each
result is followed, in every call, until its layout stops mattering, as in the next convolution. If
it meets such code first, or outlives the call, its layer keeps to PyTorch's layout from then on.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from memstow._pickles import answer_to_old_names, recipe, rename_old_attributes
from memstow.torch._convs import extensions
from memstow.torch._convs.geometry import is_channels_last
from memstow.torch._convs.layout_rules import Effect, effect_of, has_layout
from memstow.torch._convs.ops import CONVOLUTION
from memstow.torch._tensors import tensors_in

# Those that counting takes. From Python 3.14 it takes fewer, so this is measured.
_OWN_REFERENCES = (lambda held: sys.getrefcount(held))(object())


class LayoutState:
    """Per-layer state that decides whether a convolution may return channels-last.

    `wish` is the user's `channels_last` argument. `is_noticed` is set once some code has depended
    on the layout of the layer's result.
    """

    is_noticed = was_in_model = False

    def __init__(self, wish: bool | None) -> None:
        self.wish = wish

    def __reduce__(self) -> tuple[Any, ...]:
        return *recipe("layout state", self.wish), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        rename_old_attributes("layout state", self)

    def chooses_channels_last(self, by_source: bool, by_weight: bool) -> bool:
        """Whether this call returns channels-last, given which of its operands are.

        PyTorch does so if either operand is, but the source may be channels-last only because an
        earlier tuned layer made it so.
        """
        if self.wish is not None or by_weight:
            return self.wish or by_source or by_weight
        # A checkpoint reruns the layer during backward, where it must choose as it did in forward.
        if torch._C._current_graph_task_id() < 0:
            self.was_in_model = _calls.model is not None
        if self.is_noticed or self.was_in_model:
            return not self.is_noticed
        # The layer was called outside its model, so no observer follows the result.
        return by_source


def mark_last_layer(model: nn.Module, layout_states: Mapping[nn.Module, LayoutState]) -> None:
    """The result of a sequence's last convolution is likely to leave the model.

    The observer would find that too, but only after the layer had been tuned for the wrong layout.
    """
    layers = list(_in_order(model)) if _is_sequence(model) else []
    last = next((each for each in reversed(layers) if not _keeps_shape(each)), None)
    if last is not None and last in layout_states:
        layout_states[last].is_noticed = True


def _keeps_shape(layer: nn.Module) -> bool:
    return type(layer).__module__.rpartition(".")[2] in ("activation", "batchnorm")


def _is_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _in_order(sequence: Any) -> Iterator[nn.Module]:
    for layer in sequence:
        yield from _in_order(layer) if _is_sequence(layer) else [layer]


class Observer(TorchFunctionMode):
    """Follows channels-last results through one call of a model, to see what notices them.

    A tensor is restored to PyTorch's layout just before it is noticed, so this call is right too.
    Restoring swaps the tensor's data, which its views would miss. So a view counts as noticing.
    """

    def __init__(self) -> None:
        super().__init__()
        self._followed: dict[int, tuple[weakref.ref[Tensor], frozenset[LayoutState]]] = {}

    def note_convolution(
        self, layout_state: LayoutState, source: Tensor, weight: Tensor, result: Tensor
    ) -> None:
        """Follows the result if it is channels-last, and PyTorch's own would not have been."""
        if result.dim() != 4 or not layout_state.was_in_model or layout_state.is_noticed:
            return
        if not is_channels_last(weight) and (self._follows(source) or not is_channels_last(source)):
            self._follow(result, frozenset([layout_state]))

    def _follow(self, result: Tensor, layout_states: frozenset[LayoutState]) -> None:
        self._followed[id(result)] = weakref.ref(result), layout_states

    def _follows(self, value: Tensor) -> bool:
        entry = self._followed.get(id(value))
        return entry is not None and entry[0]() is value

    def _notice(self, tensor: Tensor) -> None:
        """Restores a tensor, and keeps the layers that made it to PyTorch's layout."""
        if not tensor.is_contiguous():
            tensor.data = tensor.detach().contiguous()
        for layout_state in self._followed.pop(id(tensor))[1]:
            layout_state.is_noticed = True

    def notice_among(self, arguments: Any) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in filter(self._follows, tensors_in(arguments)):
                self._notice(tensor)

    def finish(self) -> None:
        """Notices what the program still holds: the outputs, and whatever a hook has kept."""
        for reference, _ in list(self._followed.values()):
            if _is_held_by_python(reference) and (tensor := reference()) is not None:
                self._notice(tensor)

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_in((args, kwargs)))
        followed = {id(each): each for each in tensors if self._follows(each)}
        if not followed:
            return function(*args, **kwargs)
        effect = effect_of(function, args, kwargs)
        # This happens in a custom autograd.Function, whose backward is not observed.
        is_hidden = not torch.is_grad_enabled() and any(t.requires_grad for t in followed.values())
        if is_hidden or effect in (Effect.NOTICES, Effect.VIEWS):
            self.notice_among(tensors)
            return function(*args, **kwargs)
        results = function(*args, **kwargs)
        if effect is Effect.PASSES_ON:
            sources = frozenset().union(*(self._followed[key][1] for key in followed))
            for result in tensors_in(results):
                # An operand that was written in place keeps the layout that it had.
                is_untouched = id(result) not in followed and any(result is t for t in tensors)
                if not is_untouched and has_layout(function, result):
                    self._follow(result, sources)
        return results


@functools.cache
def _hear_of_other_calls() -> None:
    """No mode hears of an export, of a call of TorchScript, or of the ops in that."""

    def heard(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if observer := _calls.observer:
                observer.notice_among((args, kwargs))
            return original(*args, **kwargs)

        return call

    for kind in (torch.ScriptFunction, torch.ScriptMethod):
        kind.__call__ = heard(kind.__call__)  # type: ignore[method-assign]
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = heard(torch.to_dlpack)  # type: ignore[attr-defined]


def _is_held_by_python(reference: weakref.ref[Tensor]) -> bool:
    count, is_shared = _references(reference)
    return count > (_references_if_only_saved() if is_shared else _OWN_REFERENCES)


def _references(reference: weakref.ref[Tensor]) -> tuple[int, bool]:
    """Python's count of references to a tensor, and whether C++ holds it too."""
    tensor: Any = reference()
    return (0, False) if tensor is None else (sys.getrefcount(tensor), tensor._use_count() > 1)


@functools.cache
def _references_if_only_saved() -> int:
    """Since torch 2.10, C++ has a reference of its own."""
    holder = torch.empty(0)
    holder.grad = torch.empty(0)
    reference = weakref.ref(holder.grad)
    return _references(reference)[0]


class _Calls(threading.local):
    """The model that this thread is running, and that call's observer."""

    model: "ModelWatch | None" = None
    observer: Observer | None = None


_calls = _Calls()


def current_observer() -> Observer | None:
    return _calls.observer


def leave_model() -> None:
    observer, _calls.observer, _calls.model = _calls.observer, None, None
    if observer:
        observer.__exit__(None, None, None)  # type: ignore[no-untyped-call]


class ModelWatch:
    """A tuned model's forward hooks, which observe each call."""

    def __reduce__(self) -> tuple[Any, ...]:
        return recipe("model watch")

    def enter(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if _is_being_traced():
            return
        # PyTorch runs no hook after a KeyboardInterrupt, so the last call may not have been left.
        if _calls.model is self:
            leave_model()
        if _calls.model is None and not extensions.is_any_loaded():
            _hear_of_other_calls()
            _calls.model = self
            _calls.observer = Observer().__enter__()  # type: ignore[no-untyped-call]

    def leave(self, model: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if _is_being_traced() or _calls.model is not self:
            return
        observer = _calls.observer
        leave_model()
        # After an error, the traceback holds tensors that the program will never use.
        if observer is not None and (output is not None or sys.exception() is None):
            observer.finish()


def _is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def spread_channels_last(module: GraphModule) -> None:
    """Turns on channels-last for each convolution in a Dynamo graph where nothing notices it."""
    sources: dict[Node, frozenset[Node]] = {}
    free = set()
    for node in module.graph.nodes:
        reaching = frozenset().union(*(sources.get(each, ()) for each in node.all_input_nodes))
        is_call = node.op in ("call_function", "call_method")
        effect = effect_of(node.target, node.args, node.kwargs) if is_call else Effect.NOTICES
        results = tree_leaves(node.meta.get("example_value"))
        if node.target is CONVOLUTION:
            if node.args[-1] < 0:
                sources[node] = frozenset([node])
                free.add(node)
        elif effect is Effect.NOTICES:
            free -= reaching
        elif effect is not Effect.FORGETS and any(has_layout(node.target, r) for r in results):
            sources[node] = reaching
    for node in free:
        node.update_arg(4, True)
    if free:
        module.recompile()


answer_to_old_names(__name__)
