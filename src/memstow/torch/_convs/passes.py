"""Runs a convolution, or one of its two gradients, by its tuned algorithm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from cachetools import FIFOCache
from torch import Tensor

from memstow._locks import ProcessLock
from memstow._pickles import recipe
from memstow.torch._convs import algorithms
from memstow.torch._convs.geometry import Geometry, Problem, is_channels_last, memory_format
from memstow.torch._device import interface_for
from memstow.tune._choice import Choice
from memstow.tune._registry import Tuner

_MOST_SHAPES = 4096
_BIAS_SLICE_BYTES = 4 * 2**20
_STEPS = {"forward": ("correlate", "scatter"), "input gradient": ("scatter", "correlate")}

_lock = ProcessLock()
_tunings: list["Tuning"] = []


class Tuning:
    """A registry, limit and mode, with the choices made under them.

    Ops refer to a Tuning by its number, so it is kept for the life of the process.
    """

    def __init__(self, registry: Tuner, limit: int | None, mode: str, number: int) -> None:
        self.settings = registry, limit, mode
        self.number = number
        self._choices: FIFOCache[tuple[Any, ...], tuple[Problem, Choice]] = FIFOCache(_MOST_SHAPES)

    def choices(self) -> list[tuple[Problem, Choice]]:
        with _lock():
            return list(self._choices.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return recipe("tuning", *self.settings)

    def __deepcopy__(self, _: object) -> "Tuning":
        return self


def tuning_for(registry: Tuner, limit: int | None, mode: str) -> Tuning:
    """The one Tuning for these settings, created on first use."""
    with _lock():
        for tuning in _tunings:
            if tuning.settings == (registry, limit, mode):
                return tuning
        _tunings.append(Tuning(registry, limit, mode, len(_tunings)))
        return _tunings[-1]


def _tuning(number: int) -> Tuning:
    """The Tuning with this number, which a traced graph may hold as `~number`.

    See `layouts.spread_channels_last`.
    """
    return _tunings[max(number, ~number)]


def run(
    name: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    shape: tuple[int, ...],
    numbers: tuple[int, ...],
    channels_last: bool,
    tuning_number: int,
) -> Tensor:
    """Runs the pass called `name`, and tunes it first if its shapes are new.

    `shape` is the result's shape, or empty for the forward pass.
    """
    if torch.is_autocast_enabled(first.device.type):
        # The operands have been cast already, and autocast must not reach a kernel that sums in
        # float32.
        with torch.autocast(first.device.type, enabled=False):
            return run(name, first, second, bias, shape, numbers, channels_last, tuning_number)
    tuning = _tuning(tuning_number)
    operands = first.shape, first.stride(), second.shape, second.stride(), first.dtype, first.device
    settings = interface_for(first.device).kernel_config()
    signature = name, operands, bias is None, shape, numbers, channels_last, settings
    with _lock():
        known = tuning._choices.get(signature)
    if known is None:
        problem = problem_of(name, first, second, shape, Geometry.of(numbers), channels_last)
        known = problem, _choose(tuning, name, problem, (first, second, bias))
        with _lock():
            tuning._choices[signature] = known
    result: Tensor = known[1](first, second, bias)
    return result


def sum_for_bias(gradient: Tensor, tuning_number: int) -> Tensor:
    """Sums a 16-bit gradient for the bias in slices. PyTorch would copy all of it to float32."""
    limit = _tuning(tuning_number).settings[1]
    room = min(_BIAS_SLICE_BYTES, _BIAS_SLICE_BYTES if limit is None else limit) // 8
    parts = [gradient]
    for axis in (0, 2, 3):
        length = max(room * parts[0].shape[axis] // parts[0].numel(), 1)
        parts = [piece for part in parts for piece in torch.split(part, length, axis)]
    total = gradient.new_zeros(gradient.shape[1], dtype=torch.float32)
    for part in parts:
        total += part.sum((0, 2, 3), dtype=torch.float32)
    return total.to(gradient.dtype)


def problem_of(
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
        device=interface_for(device),
    )


def _describe(shape: Sequence[int], mark: str) -> str:
    return "x".join(map(str, shape)) + mark


def _describe_tensor(tensor: Tensor) -> str:
    """A tensor's shape for a key, marked "c" if channels-last and "s" if in neither layout."""
    layout = is_channels_last(tensor)
    is_dense = tensor.is_contiguous(memory_format=memory_format(layout))
    return _describe(tensor.shape, "c" * layout + "s" * (not is_dense))


def _describe_layer(problem: Problem, has_bias: bool, device: torch.device) -> str:
    """A layer's settings for a key, leaving out those that have their usual value."""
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
        not algorithms.matrix_products_are_exact() and "no matmul",
        device.type != "cpu" and interface_for(device).hardware_name(),
    ]
    return "".join(f", {part}" for part in parts if part)
