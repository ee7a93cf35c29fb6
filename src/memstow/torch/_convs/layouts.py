"""Decides which convolutions may hand on their result channels-last.

That saves converting between neighbours, but some code can tell: `view` fails on it, and dropout
draws another mask. A result is followed until its layout is lost, as in the next convolution. If
it meets such code first, or leaves the model, its layer keeps to PyTorch's layout.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from memstow._text import words
from memstow.torch._convs.ops import CONVOLUTION

# Their result's layout does not depend on their input's.
_FORGETFUL = words("addmm baddbmm bmm contiguous embedding layer_norm linear matmul mm")
_SENSITIVE = words("""
    __array__ __dlpack__ as_strided as_strided_ bernoulli bernoulli_ data_ptr is_contiguous
    multinomial normal normal_ numpy poisson rand_like randint_like randn_like resize_ resize_as_
    storage stride uniform_ untyped_storage view view_as view_as_complex
""")
_RANDOM_IN_TRAINING = words("alpha_dropout dropout dropout_ native_dropout rrelu rrelu_")
_GLOBAL_POOLS = words("adaptive_avg_pool2d adaptive_max_pool2d mean sum amax")
_NEUTRAL_LAYERS = (
    *(nn.AvgPool2d, nn.BatchNorm2d, nn.Dropout2d, nn.ELU, nn.GELU, nn.GroupNorm, nn.Hardswish),
    *(nn.Identity, nn.InstanceNorm2d, nn.LeakyReLU, nn.MaxPool2d, nn.Mish, nn.PReLU, nn.ReLU),
    *(nn.ReLU6, nn.ReflectionPad2d, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Upsample, nn.ZeroPad2d),
)
_MOST_SIGNATURES = 256


class Habit:
    """What is known of one layer's surroundings."""

    def __init__(self, wish: bool | None) -> None:
        self.wish = wish
        self.feeds_a_neighbour = self.follows_a_neighbour = False
        self.is_noticed = False

    def chooses_channels_last(self, by_source: bool, by_weight: bool) -> bool:
        """PyTorch does so if either operand is, but the source may be so by our doing."""
        if self.wish is not None or by_weight:
            return self.wish or by_source or by_weight
        if self.is_noticed:
            return False
        return bool(
            _calls.model or self.feeds_a_neighbour or (by_source and not self.follows_a_neighbour)
        )


def mark_neighbours(model: nn.Module, habits: Mapping[nn.Module, Habit]) -> None:
    """What `nn.Sequential` shows by itself, which holds too when the model is run in pieces."""
    for container in model.modules():
        previous: Habit | None = None
        for layer in _in_order(container) if _is_sequence(container) else ():
            if previous and layer in habits:
                previous.feeds_a_neighbour = habits[layer].follows_a_neighbour = True
            if type(layer) not in _NEUTRAL_LAYERS:
                previous = habits.get(layer)
        # The observer would find this too, but only after it was tuned in the other layout.
        if previous and container is model:
            previous.is_noticed = True


def _is_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _in_order(sequence: Any) -> Iterator[nn.Module]:
    for layer in sequence:
        yield from _in_order(layer) if _is_sequence(layer) else [layer]


def _name_of(function: object) -> str:
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    return name.partition(".")[0]


def _is_sensitive(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    name = _name_of(function)
    if name in _RANDOM_IN_TRAINING:
        rate = args[1] if len(args) > 1 else kwargs.get("p")
        is_training = args[2] if len(args) == 3 else kwargs.get("training", kwargs.get("train"))
        return rate != 0 and is_training is not False
    # Someone's own op may take its input to be contiguous.
    module = getattr(function, "__module__", None) or ""
    namespace = getattr(function, "namespace", module.partition("torch._ops.")[2])
    return name in _SENSITIVE or namespace not in ("", "aten", "memstow")


def _keeps_layout(function: object, result: object) -> bool:
    if not isinstance(result, Tensor) or result.dim() < 2 or _name_of(function) in _FORGETFUL:
        return False
    is_flat = result.dim() == 2 or all(type(n) is int and n == 1 for n in result.shape[2:])
    return not (is_flat and _name_of(function) in _GLOBAL_POOLS)


class Observer(TorchFunctionMode):
    """Watches one call of a model, and on the spot puts right what would go wrong in it."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: Any = WeakIdKeyDictionary()

    def follow(self, result: Tensor, habit: Habit) -> None:
        self._sources[result] = frozenset([habit])

    def follows(self, tensor: Tensor) -> bool:
        return tensor in self._sources

    def restore(self, tree: Any) -> Any:
        """Gives it the layout that its layers will keep to from now on."""
        if not self._sources_of(tree):
            return tree
        return tree_map_only(Tensor, self._restored, tree)

    def _restored(self, tensor: Tensor) -> Tensor:
        if not self.follows(tensor):
            return tensor
        for habit in self._sources.pop(tensor):
            habit.is_noticed = True
        if tensor._is_view():
            return tensor.contiguous()
        # In place, so that a write through a view of it still reaches it.
        tensor.data = tensor.detach().contiguous()
        return tensor

    def _sources_of(self, tree: object) -> frozenset[Habit]:
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
        return frozenset().union(*(self._sources.get(tensor, ()) for tensor in tensors))

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (sources := self._sources_of((args, kwargs))):
            return function(*args, **kwargs)
        if _is_sensitive(function, args, kwargs) and not _is_safe_view(function, args, kwargs):
            args, kwargs = self.restore((args, kwargs))
            return function(*args, **kwargs)
        results = function(*args, **kwargs)
        for result in tree_leaves(results):
            if _keeps_layout(function, result):
                self._sources[result] = sources
        return results


def _is_safe_view(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """It works on a tensor whose channels are not contiguous, and so will at any other size."""
    if _name_of(function) != "view" or args[0].is_contiguous():
        return False
    try:
        function(*args, **kwargs)
    except RuntimeError:
        return False
    return True


class _Calls(threading.local):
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
    """A model's two hooks. Each kind of call is observed the first time that it is made."""

    def __init__(self) -> None:
        self._seen: set[tuple[Any, ...]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelWatch, ()

    def enter(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if _is_being_traced():
            return
        # PyTorch runs no hook after a KeyboardInterrupt.
        if _calls.model is self:
            leave_model()
        if _calls.model is None:
            _calls.model = self
            if _signature(model, args, kwargs) not in self._seen:
                _calls.observer = Observer().__enter__()  # type: ignore[no-untyped-call]

    def leave(self, model: nn.Module, args: Any, kwargs: Any, output: Any = None) -> Any:
        if _is_being_traced() or _calls.model is not self:
            return None
        observer = _calls.observer
        leave_model()
        if observer is None or output is None:
            return None
        if len(self._seen) >= _MOST_SIGNATURES:
            self._seen.clear()
        self._seen.add(_signature(model, args, kwargs))
        return observer.restore(output)


def _is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def _signature(model: nn.Module, args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """What is likely to decide the path that a call takes, and whether a view works."""

    def outline(value: object) -> object:
        if isinstance(value, Tensor):
            return tuple(size == 1 for size in value.shape)
        return value if isinstance(value, bool | str | None) else type(value)

    return model.training, *kwargs, *map(outline, [*args, *kwargs.values()])


def spread_channels_last(module: GraphModule) -> None:
    """The same decision for a graph from Dynamo, in which every result starts as PyTorch's."""
    sources: dict[Node, frozenset[Node]] = {}
    free = set()
    for node in module.graph.nodes:
        reaching = frozenset().union(*(sources.get(each, ()) for each in node.all_input_nodes))
        if node.target is CONVOLUTION:
            if node.args[-1] < 0:
                sources[node] = frozenset([node])
                free.add(node)
        elif node.op not in ("call_function", "call_method") or _is_sensitive(
            node.target, node.args, node.kwargs
        ):
            free -= reaching
        elif any(
            _keeps_layout(node.target, r) for r in tree_leaves(node.meta.get("example_value"))
        ):
            sources[node] = reaching
    for node in free:
        node.update_arg(4, True)
    if free:
        module.recompile()
