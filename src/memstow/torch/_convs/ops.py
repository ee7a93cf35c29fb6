"""A convolution and its two gradients as PyTorch ops, each of which runs its tuned algorithm."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memstow._locks import ProcessLock
from memstow.torch._convs import algorithms, tiles
from memstow.torch._convs.geometry import Geometry, Problem, is_channels_last, memory_format
from memstow.torch._convs.kernels import Native
from memstow.tune._choice import Choice
from memstow.tune._registry import Tuner

_MOST_SHAPES = 4096
_STEPS = {"forward": ("correlate", "scatter"), "input gradient": ("scatter", "correlate")}

_lock = ProcessLock()
_tunings: list["Tuning"] = []


class Tuning:
    """One registry, limit and mode. An op is given its number, so it lasts as the process does."""

    def __init__(self, registry: Tuner, limit: int | None, mode: str, number: int) -> None:
        self.settings = registry, limit, mode
        self.number = number
        self.choices: dict[tuple[Any, ...], tuple[Problem, Choice]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled models name this function, so it cannot move.
        return tuning_for, self.settings

    def __deepcopy__(self, _: object) -> "Tuning":
        return self


def tuning_for(registry: Tuner, limit: int | None, mode: str) -> Tuning:
    with _lock():
        for tuning in _tunings:
            if tuning.settings == (registry, limit, mode):
                return tuning
        _tunings.append(Tuning(registry, limit, mode, len(_tunings)))
        return _tunings[-1]


def _run(
    name: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    numbers: Sequence[int],
    channels_last: bool,
    tuning_number: int,
) -> Tensor:
    """`shape` is the result's, or empty for the forward pass."""
    tuning = _tunings[max(tuning_number, ~tuning_number)]
    signature = (
        *(name, first.shape, first.stride(), second.shape, second.stride(), bias is None),
        *(*shape, *numbers, channels_last, first.dtype, first.device, *_kernel_settings()),
    )
    if (known := tuning.choices.get(signature)) is None:
        problem = _problem(name, first, second, shape, Geometry.of(numbers), channels_last)
        known = problem, _choose(tuning, name, problem, (first, second, bias))
        with _lock():
            if len(tuning.choices) >= _MOST_SHAPES:
                del tuning.choices[next(iter(tuning.choices))]
            tuning.choices[signature] = known
    result: Tensor = known[1](first, second, bias)
    return result


def _kernel_settings() -> tuple[int, bool]:
    return torch.get_num_threads(), bool(torch.backends.mkldnn.enabled)


def _problem(
    name: str,
    first: Tensor,
    second: Tensor,
    shape: Sequence[int],
    geometry: Geometry,
    channels_last: bool,
) -> Problem:
    result = tuple(shape or geometry.output_shape(first.shape, second.shape))
    given, other = tuple(first.shape), tuple(second.shape)
    step = _STEPS[name][geometry.is_transposed] if name in _STEPS else "weigh"
    image, pixels, weight = {
        "correlate": (given, result, other),
        "scatter": (result, given, other),
        "weigh": (given, other, result),
    }[step]
    return Problem(geometry, step, image, pixels, weight, first.dtype, channels_last)


def _choose(
    tuning: Tuning, name: str, problem: Problem, operands: tuple[Tensor, Tensor, Tensor | None]
) -> Choice:
    (first, second, bias), (registry, limit, mode) = operands, tuning.settings
    device = first.device
    layer = _describe_layer(problem, bias is not None, device)
    result = _describe(problem.result, "c" if problem.channels_last else "")
    return registry.find_or_register(
        f"{name} {_describe_tensor(first)}, {_describe_tensor(second)} to {result}{layer}",
        algorithms.candidates(problem, first, second, limit),
        limit,
        mode,
        args=operands,
        output_bytes=math.prod(problem.result) * problem.dtype.itemsize,
        family=(name, problem.weight, layer),
        synchronize=None if device.type == "cpu" else partial(_synchronize, device),
    )


def _synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def _describe(shape: Sequence[int], mark: str) -> str:
    return "x".join(map(str, shape)) + mark


def _describe_tensor(tensor: Tensor) -> str:
    """Marked "c" if it is channels-last, and "s" if it is in neither layout."""
    layout = is_channels_last(tensor)
    is_dense = tensor.is_contiguous(memory_format=memory_format(layout))
    return _describe(tensor.shape, "c" * layout + "s" * (not is_dense))


def _describe_layer(problem: Problem, has_bias: bool, device: torch.device) -> str:
    """All that is not as usual."""
    geometry = problem.geometry
    stride, dilation, before, after, _ = zip(*geometry.axes, strict=True)
    padding = before if before == after else before + after
    pairs = {"stride": (stride, 1), "dilation": (dilation, 1), "padding": (padding, 0)}
    parts = [
        *(
            f"{word} {values[0] if len(set(values)) == 1 else _describe(values, '')}"
            for word, (values, usual) in pairs.items()
            if set(values) != {usual}
        ),
        geometry.padding_mode != "zeros" and geometry.padding_mode,
        geometry.groups > 1 and f"groups {geometry.groups}",
        geometry.is_transposed and "transposed",
        has_bias and "bias",
        problem.dtype != torch.float32 and str(problem.dtype).removeprefix("torch."),
        not torch.backends.mkldnn.enabled and "no oneDNN",
        device.type != "cpu" and _device_name(device),
    ]
    return "".join(f", {part}" for part in parts if part)


def _device_name(device: torch.device) -> str:
    read_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(read_name(device) if read_name else device.type)


def _forward(source: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return _run("forward", source, weight, bias, (), *settings)


def _gradient(name: str, first: Tensor, second: Tensor, *settings: Any) -> Tensor:
    return _run(name, first, second, None, *settings)


def _fake_gradient(
    first: Tensor, _: Tensor, shape: Any, __: Any, channels_last: bool, *___: Any
) -> Tensor:
    layout = memory_format(channels_last)
    return torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=layout)


def _fake_forward(source: Tensor, weight: Tensor, _: Any, numbers: Any, *rest: Any) -> Tensor:
    shape = Geometry.of(numbers).output_shape(source.shape, weight.shape)
    return _fake_gradient(source, weight, shape, numbers, *rest)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    source, weight, _, ctx.numbers, _, ctx.tuning_number = inputs
    ctx.outlines = [(list(each.shape), is_channels_last(each)) for each in (source, weight)]
    ctx.save_for_backward(
        source if weight.requires_grad else None, weight if source.requires_grad else None
    )


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    source, weight = ctx.saved_tensors
    geometry, (for_source, for_weight, for_bias) = (
        Geometry.of(ctx.numbers),
        ctx.needs_input_grad[:3],
    )

    def run(name: str, op: Any, first: Tensor, second: Tensor, outline: Any) -> Tensor:
        shape, channels_last = outline
        if not torch.is_grad_enabled():
            result: Tensor = op(first, second, shape, ctx.numbers, channels_last, ctx.tuning_number)
            return result
        # For a second derivative, PyTorch's own kernels, which autograd can follow.
        problem = _problem(name, first, second, shape, geometry, channels_last)
        kernel = Native(problem, is_channels_last(first))
        return algorithms.run_tiled(kernel, tiles.whole(problem), first, second, None)

    image, pixels = (gradient, source) if geometry.is_transposed else (source, gradient)
    source_outline, weight_outline = ctx.outlines
    return (
        run("input gradient", INPUT_GRADIENT, gradient, weight, source_outline)
        if for_source
        else None,
        run("weight gradient", WEIGHT_GRADIENT, image, pixels, weight_outline)
        if for_weight
        else None,
        gradient.sum((0, 2, 3)) if for_bias else None,
        *[None] * 3,
    )


_library = torch.library.Library("memstow", "FRAGMENT")  # type: ignore[no-untyped-call]


def _define(name: str, operands: str, function: Any, fake: Any) -> Any:
    schema = f"({operands}, int[] geometry, bool channels_last, int tuning) -> Tensor"
    torch.library.define(f"memstow::{name}", schema, lib=_library)
    _library.impl(name, function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"memstow::{name}", fake, lib=_library)
    return getattr(torch.ops.memstow, name).default


CONVOLUTION = _define(
    "convolution", "Tensor input, Tensor weight, Tensor? bias", _forward, _fake_forward
)
INPUT_GRADIENT = _define(
    "convolution_input_gradient",
    "Tensor gradient, Tensor weight, SymInt[] shape",
    partial(_gradient, "input gradient"),
    _fake_gradient,
)
WEIGHT_GRADIENT = _define(
    "convolution_weight_gradient",
    "Tensor image, Tensor map, SymInt[] shape",
    partial(_gradient, "weight gradient"),
    _fake_gradient,
)
torch.library.register_autograd(CONVOLUTION, _backward, setup_context=_save, lib=_library)
