"""Decides which convolutions may return their result channels-last.

That saves converting between neighbouring layers, but some code behaves differently for it. So each
result is followed until its layout stops mattering, as in the next convolution. If it meets such
code first, or leaves the model, its layer keeps to PyTorch's layout.
"""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from cachetools import FIFOCache
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from memstow._locks import ProcessLock
from memstow._pickles import answer_to_old_names, recipe, rename_old_attributes
from memstow.torch._convs.layout_rules import RESHAPES, Effect, effect_of, has_layout, name_of
from memstow.torch._convs.ops import CONVOLUTION

_NEUTRAL_LAYERS = (
    *(nn.AvgPool2d, nn.BatchNorm2d, nn.Dropout2d, nn.ELU, nn.GELU, nn.Hardswish),
    *(nn.Identity, nn.LeakyReLU, nn.MaxPool2d, nn.Mish, nn.PReLU, nn.ReLU),
    *(nn.ReLU6, nn.ReflectionPad2d, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Upsample, nn.ZeroPad2d),
)
_MOST_SIGNATURES = 256
_OUTPUT_DEPTH = 6

_seen_lock = ProcessLock()


class LayoutState:
    """Per-layer state that decides whether a convolution may return channels-last.

    `wish` is the user's `channels_last` argument. `is_noticed` is set once some code has depended
    on the layout of the layer's result.
    """

    is_noticed = was_in_model = feeds_a_neighbour = follows_a_neighbour = False

    def __init__(self, wish: bool | None) -> None:
        self.wish = wish

    def __reduce__(self) -> tuple[Any, ...]:
        return *recipe("layout state", self.wish), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        rename_old_attributes("layout state", self)

    def chooses_channels_last(self, by_source: bool, by_weight: bool, batch: int) -> bool:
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
        # The layer was called outside its model, so no observer follows the result. With a batch of
        # one, though, the usual views work in either layout.
        is_alone = batch == 1
        return (is_alone and self.feeds_a_neighbour) or (
            by_source and not (is_alone and self.follows_a_neighbour)
        )


def mark_neighbours(model: nn.Module, layout_states: Mapping[nn.Module, LayoutState]) -> None:
    """Marks the convolutions that feed each other within an `nn.Sequential`.

    This needs no observed call, so it also holds when the model is run in pieces.
    """
    for container in model.modules():
        previous: LayoutState | None = None
        for layer in _in_order(container) if _is_sequence(container) else ():
            if previous and layer in layout_states:
                previous.feeds_a_neighbour = layout_states[layer].follows_a_neighbour = True
            if type(layer) not in _NEUTRAL_LAYERS:
                previous = layout_states.get(layer)
        # The last layer's result leaves the model. The observer would find that too, but only after
        # the layer had been tuned for the wrong layout.
        if previous and container is model:
            previous.is_noticed = True


def _is_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _in_order(sequence: Any) -> Iterator[nn.Module]:
    for layer in sequence:
        yield from _in_order(layer) if _is_sequence(layer) else [layer]


class Observer(TorchFunctionMode):
    """Follows channels-last results through one call of a model, to see what notices them.

    A tensor is restored to PyTorch's layout just before it is noticed, so this call is right too.
    Restoring swaps the tensor's data, which its views would miss. So a tensor is also restored
    before any view of it is made, and is then followed as if it had not been.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sources: Any = WeakIdKeyDictionary()
        self._changed: Any = WeakIdKeyDictionary()

    def follow(self, result: Tensor, layout_state: LayoutState) -> None:
        self._sources[result] = frozenset([layout_state])
        self._changed[result] = True

    def follows(self, tensor: Tensor) -> bool:
        return tensor in self._sources

    def notice(self, tensors: Iterable[Tensor]) -> None:
        """Restores these tensors, and keeps the layers that made them to PyTorch's layout."""
        for tensor in tensors:
            self._restore(tensor)
            for layout_state in self._sources.pop(tensor, ()):
                layout_state.is_noticed = True

    def _restore(self, tensor: Tensor) -> None:
        if self._changed.pop(tensor, False) and not tensor.is_contiguous():
            tensor.data = tensor.detach().contiguous()

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        followed = [leaf for leaf in leaves if isinstance(leaf, Tensor) and self.follows(leaf)]
        if not followed:
            return function(*args, **kwargs)
        effect = self._effect(function, args, kwargs, followed)
        if effect is Effect.NOTICES:
            self.notice(followed)
        elif effect is Effect.VIEWS:
            for tensor in followed:
                self._restore(tensor)
        results = function(*args, **kwargs)
        if effect in (Effect.PASSES_ON, Effect.VIEWS):
            sources = frozenset().union(*(self._sources[tensor] for tensor in followed))
            is_changed = any(tensor in self._changed for tensor in followed)
            for result in tree_leaves(results):
                if has_layout(function, result):
                    self._sources[result] = sources
                    if is_changed and not result._is_view():
                        self._changed[result] = True
        return results

    def _effect(self, function: Any, args: Any, kwargs: Any, followed: list[Tensor]) -> Effect:
        effect = effect_of(function, args, kwargs)
        # This happens in a custom autograd.Function, whose backward is not observed.
        if not torch.is_grad_enabled() and any(tensor.requires_grad for tensor in followed):
            return Effect.NOTICES
        if name_of(function) in RESHAPES and args and args[0] in self._changed:
            effect = Effect.VIEWS if _stays_a_view(function, args, kwargs) else effect
        # A checkpoint would recompute this view without the observer, and so in the other layout.
        return Effect.NOTICES if effect is Effect.VIEWS and _saves_through_hooks() else effect


def _stays_a_view(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether this reshape of a channels-last tensor is a view, as it is in PyTorch's layout.

    If it is at this size, it is at any other.
    """
    if args[0].dim() != 4 or args[0].is_contiguous():
        return False
    try:
        return bool(function(*args, **kwargs).data_ptr() == args[0].data_ptr())
    except RuntimeError:
        return False


def _saves_through_hooks() -> bool:
    read = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return read is None or read(True) is not None


def _tensors_in(value: object, depth: int = _OUTPUT_DEPTH) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth > 0 and not callable(value):
        # Asking the garbage collector covers containers, attributes and slots alike.
        for part in gc.get_referents(value):
            yield from _tensors_in(part, depth - 1)


class _Calls(threading.local):
    """The model that this thread is running, and its observer if the call has one."""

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
    """A tuned model's forward hooks, which observe the first call of each signature."""

    def __init__(self) -> None:
        self._seen: FIFOCache[tuple[Any, ...], None] = FIFOCache(_MOST_SIGNATURES)

    def __reduce__(self) -> tuple[Any, ...]:
        return recipe("model watch")

    def enter(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if _is_being_traced():
            return
        # PyTorch runs no hook after a KeyboardInterrupt, so the last call may not have been left.
        if _calls.model is self:
            leave_model()
        if _calls.model is None:
            _calls.model = self
            signature = _signature(model, args, kwargs)
            with _seen_lock():
                is_new = signature not in self._seen
            if is_new:
                _calls.observer = Observer().__enter__()  # type: ignore[no-untyped-call]

    def leave(self, model: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if _is_being_traced() or _calls.model is not self:
            return
        observer = _calls.observer
        leave_model()
        if observer is None or output is None:
            return
        signature = _signature(model, args, kwargs)
        with _seen_lock():
            self._seen[signature] = None
        observer.notice(_tensors_in(output))


def _is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def _signature(model: nn.Module, args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """A key for a call, from what is likely to decide its path and whether its views work."""

    def summary(value: object) -> object:
        if isinstance(value, Tensor):
            return tuple(size == 1 for size in value.shape)
        return value if isinstance(value, bool | str | None) else type(value)

    return model.training, *kwargs, *map(summary, [*args, *kwargs.values()])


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
