"""Turns a model's convolution layers into tuned ones, and back."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.nn.utils.parametrize import is_parametrized

from memstow._pickles import answer_to_old_names, recipe, rename_old_attributes
from memstow.torch._convs import layouts, ops, passes
from memstow.torch._convs.geometry import PADDING_MODES, Geometry, is_channels_last
from memstow.tune._choice import Choices

_STOCK = nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d
_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_PLAIN_TYPES = Tensor, nn.Parameter
# Older Dynamo cannot trace a union of types.
_SEQUENCES = tuple, list


class _Tuned:
    """A mixin that sends a convolution layer's calls to the tuner.

    It comes just before PyTorch's class in the MRO, so that a subclass's overrides still win.
    """

    _memstow_tuning: passes.Tuning | None = None

    def __reduce_ex__(self, _: object) -> Any:
        return *recipe("tuned layer", _stock_class(type(self))), self.__getstate__()

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        result = _convolve(self, input, weight, bias)
        return super()._conv_forward(input, weight, bias) if result is None else result  # type: ignore[misc]


class _TunedTranspose(_Tuned):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Any:
        extra = self.output_padding
        if output_size is not None:
            settings = self.stride, self.padding, self.kernel_size, len(self.stride), self.dilation
            extra = self._output_padding(input, output_size, *settings)
        is_fixed = (
            self.padding_mode == "zeros"
            and isinstance(extra, _SEQUENCES)
            and len(extra) == len(self.kernel_size)
        )
        result = _convolve(self, input, self.weight, self.bias, extra) if is_fixed else None
        return super().forward(input, output_size) if result is None else result  # type: ignore[misc]


@functools.cache
def _tuned_class(original: type) -> type:
    """The tuned subclass of a convolution layer's class."""
    bases: tuple[type, ...]
    if original in _STOCK:
        bases = _TunedTranspose if original in _STOCK[2:] else _Tuned, original
    else:
        bases = original, _tuned_class(next(kind for kind in _STOCK if issubclass(original, kind)))

    # This is not in the mixin, which a subclass's own `__setstate__` might never call.
    def set_state(layer: Any, state: object) -> None:
        original.__setstate__(layer, state)  # type: ignore[attr-defined]
        rename_old_attributes("tuned layer", layer)

    namespace = {
        "__module__": original.__module__,
        "__setstate__": set_state,
        "_memstow_original": original,
    }
    if after_lazy := getattr(original, "cls_to_become", None):
        namespace["cls_to_become"] = _tuned_class(after_lazy)
    return type(original.__name__, bases, namespace)


def _stock_class(kind: type) -> Any:
    return vars(kind).get("_memstow_original", kind)


def blank_layer(original: type) -> Any:
    """An empty instance of a tuned class, for a pickle or a copy to fill."""
    return object.__new__(_tuned_class(original))


def _convolve(
    layer: Any, source: Tensor, weight: Tensor, bias: Tensor | None, extra: Sequence[int] = (0, 0)
) -> Tensor | None:
    """Runs a layer's convolution by its tuned algorithm.

    Returns None for a call that is left to PyTorch, which includes every invalid one.
    """
    if torch.compiler.is_compiling():
        return _convolve_unobserved(layer, source, weight, bias, extra)
    try:
        # The observer would mistake these reads of the strides for the model's own.
        with torch._C.DisableTorchFunction():
            result = _convolve_unobserved(layer, source, weight, bias, extra)
            if result is not None and (observer := layouts.current_observer()):
                observer.note_convolution(layer._memstow_layout_state, source, weight, result)
    except KeyboardInterrupt:
        layouts.leave_model()
        raise
    return result


def _convolve_unobserved(
    layer: Any, source: Tensor, weight: Tensor, bias: Tensor | None, extra: Sequence[int]
) -> Tensor | None:
    tuning, rank = layer._memstow_tuning, len(layer.kernel_size)
    operands = [source, weight] if bias is None else [source, weight, bias]
    is_compiling = torch.compiler.is_compiling()
    if tuning is None or not _are_ordinary(operands, is_compiling) or weight.dim() != rank + 2:
        return None
    if (numbers := _numbers_of(layer, extra)) is None:
        return None
    if source.dim() != rank + 2:
        is_one = source.dim() == rank + 1
        batched = _convolve_unobserved(layer, source[None], weight, bias, extra) if is_one else None
        # A view could not be given PyTorch's layout later.
        return None if batched is None else batched.contiguous()[0]
    if torch.is_autocast_enabled(device := source.device.type):
        lower = torch.get_autocast_dtype(device)
        operands = [each.to(lower) if each.dtype in _DTYPES[:3] else each for each in operands]
        source, weight, bias = operands[0], operands[1], None if bias is None else operands[2]
    if rank == 1:
        source, weight = source.unsqueeze(2), weight.unsqueeze(2)
    kinds = [(each.dtype, each.device) for each in operands]
    shapes = source.shape, weight.shape, None if bias is None else bias.shape
    if not (_accepts if is_compiling else _accepts_cached)(numbers, *shapes, *kinds):
        return None
    layout_state = layer._memstow_layout_state if rank == 2 else None
    call = _traced if is_compiling else _eager
    result = call(layout_state, (source, weight, bias, numbers), tuning.number)
    return result.squeeze(2) if rank == 1 else result


def _accepts(numbers: Sequence[int], source: Any, weight: Any, bias: Any, *kinds: Any) -> bool:
    geometry = Geometry.of(numbers)
    return (
        kinds[0][0] in _DTYPES
        and all(kind == kinds[0] for kind in kinds)
        and geometry.accepts(source, weight)
        and (bias is None or tuple(bias) == geometry.output_shape(source, weight)[1:2])
    )


_accepts_cached = functools.lru_cache(4096)(_accepts)


def _traced(
    layout_state: layouts.LayoutState | None, operands: tuple[Any, ...], number: int
) -> Tensor:
    channels_last = layout_state is not None and (
        layout_state.wish or any(map(is_channels_last, operands[:2]))
    )
    # A negative number tells memstow's backend that it may change the layout.
    is_free = layout_state is not None and layout_state.wish is None
    result: Tensor = ops.CONVOLUTION(*operands, channels_last, ~number if is_free else number)
    return result


def _eager(
    layout_state: layouts.LayoutState | None, operands: tuple[Any, ...], number: int
) -> Tensor:
    by_source, by_weight = map(is_channels_last, operands[:2])
    channels_last = layout_state is not None and layout_state.chooses_channels_last(
        by_source, by_weight
    )
    return ops.convolve(*operands, channels_last, number)


def _are_ordinary(tensors: Sequence[Tensor], is_compiling: bool) -> bool:
    """Whether these are plain tensors, outside any export, JIT trace or functorch transform.

    In those cases the graph should hold PyTorch's own op.
    """
    is_special = _is_exporting() if is_compiling else torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return not (is_special or torch._C._are_functorch_transforms_active()) and all(
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and unpack_dual(tensor).tangent is None  # type: ignore[no-untyped-call]
        for tensor in tensors
    )


def _is_exporting() -> bool:
    """`torch.compiler.is_exporting()`, which older Dynamo takes for true whatever it compiles."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return bool(torch.compiler._is_exporting_flag)
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def _numbers_of(layer: Any, extra: Sequence[int]) -> tuple[int, ...] | None:
    """A layer's settings as the numbers that `Geometry.of` reads, or None if they are unusual.

    They are looked up at each call, since users change them.
    """
    rank = len(layer.kernel_size)
    padding = layer.stride if isinstance(layer.padding, str) else layer.padding
    for setting in (layer.stride, layer.dilation, padding):
        if not isinstance(setting, _SEQUENCES) or len(setting) != rank:
            return None
    numbers = [1, 1, 0, 0, 0] if rank == 1 else []
    for axis in range(rank):
        if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
            sides = layer._reversed_padding_repeated_twice[2 * (rank - 1 - axis) :][:2]
        else:
            sides = [layer.padding[axis]] * 2
        numbers += [layer.stride[axis], layer.dilation[axis], *sides, extra[axis]]
    numbers += [layer.groups, int(layer.transposed), PADDING_MODES.index(layer.padding_mode)]
    return tuple(numbers) if all(type(number) is int for number in numbers) else None


def _change_class(layer: Any, change: Any) -> None:
    """Replaces a layer's class with `change(class)`, keeping any parametrization."""
    if is_parametrized(layer):
        # Removing a parametrization restores the base class, so it is the base that must change.
        # Copies of the layer share the parametrized class, so a new one is made.
        kind = type(layer)
        layer.__class__ = type(kind.__name__, (change(kind.__bases__[0]),), dict(vars(kind)))
    else:
        layer.__class__ = change(type(layer))


def tune(model: nn.Module, tuning: passes.Tuning, channels_last: bool | None) -> None:
    untune(model)
    layout_states: dict[nn.Module, layouts.LayoutState] = {}
    for layer in model.modules():
        if isinstance(layer, _STOCK):
            _change_class(layer, _tuned_class)
            layout_state = layouts.LayoutState(channels_last)
            vars(layer).update(_memstow_tuning=tuning, _memstow_layout_state=layout_state)
            if len(layer.kernel_size) == 2:
                layout_states[layer] = layout_state
    if channels_last is None and layout_states and model not in layout_states:
        layouts.mark_last_layer(model, layout_states)
        watch = layouts.ModelWatch()
        model.register_forward_pre_hook(watch.enter, with_kwargs=True)
        model.register_forward_hook(watch.leave, with_kwargs=True, always_call=True, prepend=True)


def untune(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop("_memstow_tuning", None):
            del vars(module)["_memstow_layout_state"]
            _change_class(module, _stock_class)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for number, hook in list(hooks.items()):
                if isinstance(getattr(hook, "__self__", None), layouts.ModelWatch):
                    del hooks[number]


def choices_of(model: nn.Module) -> Choices:
    """The choices made so far that match the weight shapes of this model's tuned layers."""
    layers: list[Any] = [each for each in model.modules() if vars(each).get("_memstow_tuning")]
    # The shapes come from the layers' settings, since reading a parametrized weight has effects.
    sizes = {(1, *layer.kernel_size)[-2:] for layer in layers}
    widths = {layer.in_channels if layer.transposed else layer.out_channels for layer in layers}
    found = {
        choice.key: choice
        for tuning in {vars(layer)["_memstow_tuning"] for layer in layers}
        for problem, choice in tuning.choices()
        if problem.weight[0] in widths and problem.weight[2:] in sizes
    }
    return Choices(found.values())


answer_to_old_names(__name__)
