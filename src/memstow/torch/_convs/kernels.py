"""The three passes on one tile, in two ways: by PyTorch's convolution, and by matrix products."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from memstow.torch._convs.geometry import Problem, strides_of, to_layout
from memstow.torch._convs.tiles import Extent, Tile, window_pixels

_BACKWARD = torch.ops.aten.convolution_backward.default
_ONLY_WEIGHT = [False, True, False]


class Kernel(Protocol):
    """One way to compute the three passes on a tile."""

    problem: Problem
    channels_last: bool
    """Whether it wants its windows channels-last."""
    dtype: torch.dtype
    """The dtype that it computes in."""
    pads_by_itself: bool

    def prepare(self, weight: Tensor) -> Tensor: ...
    def correlate(
        self, tile: Tile, window: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor: ...
    def scatter(self, tile: Tile, part: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...
    def weigh(self, tile: Tile, window: Tensor, part: Tensor, total: Tensor | None) -> Tensor:
        """The tile's part of the weight gradient, added to `total` if that is given."""

    def scratch_bytes(self, extent: Extent) -> int: ...


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Native:
    """Computes a tile with PyTorch's own convolution, in one layout."""

    pads_by_itself = True

    def __init__(self, problem: Problem, channels_last: bool) -> None:
        self.problem, self.channels_last, self.dtype = problem, channels_last, problem.dtype

    def prepare(self, weight: Tensor) -> Tensor:
        return to_layout(weight, self.channels_last)

    def settings_for(self, tile: Tile) -> tuple[Any, ...]:
        """The arguments of `torch.convolution` that follow the bias, for this tile."""
        problem, spans = self.problem, (tile.rows, tile.columns)
        axes, is_transposed = problem.geometry.axes, problem.step == "scatter"
        unreached = [
            span.length + 2 * span.kernel_padding - (span.size - 1) * axis.stride - axis.reach(taps)
            for span, axis, taps in zip(spans, axes, problem.weight[2:], strict=True)
        ]
        return (
            [axis.stride for axis in axes],
            [span.kernel_padding for span in spans],
            # Dilation means nothing for a single tap, and there it can crash oneDNN.
            [
                axis.dilation if taps > 1 else 1
                for axis, taps in zip(axes, problem.weight[2:], strict=True)
            ],
            is_transposed,
            unreached if is_transposed else [0, 0],
            problem.geometry.groups,
        )

    def call(self, first: Tensor, second: Tensor, bias: Tensor | None, settings: Any) -> Tensor:
        if self.problem.step != "weigh":
            return torch.convolution(first, second, bias, *settings)
        # Only the weight's shape and layout are read. A second derivative multiplies it by zero,
        # though, so there it must not hold NaNs.
        shape = self.problem.weight
        dummy_weight = first.new_empty_strided(shape, strides_of(shape, self.channels_last))
        if torch.is_grad_enabled():
            dummy_weight.zero_()
        gradient: Tensor = _BACKWARD(second, first, dummy_weight, None, *settings, _ONLY_WEIGHT)[1]
        return gradient

    def correlate(self, tile: Tile, window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.call(self.prepare(window), weight, bias, self.settings_for(tile))

    def scatter(self, tile: Tile, part: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.call(self.prepare(part), weight, bias, self.settings_for(tile))

    def weigh(self, tile: Tile, window: Tensor, part: Tensor, total: Tensor | None) -> Tensor:
        gradient = self.call(
            self.prepare(window), self.prepare(part), None, self.settings_for(tile)
        )
        return gradient if total is None else total.add_(gradient)

    def scratch_bytes(self, extent: Extent) -> int:
        """Estimates a tile's scratch. oneDNN may copy each tensor into blocks of 16 channels."""
        problem = self.problem
        image, part = (max(shape[1], 16) for shape in (problem.image, problem.map))
        elements = image * window_pixels(problem, extent) + part * math.prod(extent)
        weights = (4 if problem.step == "weigh" else 3) * math.prod(problem.weight)
        return (2 * elements + weights) * accumulation_dtype(self.dtype).itemsize


class Im2col:
    """Writes each pixel's window out as a column, which turns a pass into a matrix product."""

    pads_by_itself = channels_last = False

    def __init__(self, problem: Problem) -> None:
        self.problem, self.dtype = problem, accumulation_dtype(problem.dtype)
        self._groups = problem.geometry.groups

    def prepare(self, weight: Tensor) -> Tensor:
        dense = weight.to(self.dtype, memory_format=torch.contiguous_format)
        return dense.reshape(self._groups, len(weight) // self._groups, -1)

    def _taps(self, tile: Tile, window: Tensor) -> Tensor:
        """A view of the window by channel, tap row, tap column, image, row and column."""
        (images, channels, *_), (by_image, by_channel, *by_axis) = window.shape, window.stride()
        axes = list(zip(self.problem.geometry.axes, by_axis, strict=True))
        return window.as_strided(
            (channels, *self.problem.weight[2:], images, tile.rows.size, tile.columns.size),
            (
                by_channel,
                *(axis.dilation * step for axis, step in axes),
                by_image,
                *(axis.stride * step for axis, step in axes),
            ),
        )

    def _by_group(self, tensor: Tensor) -> Tensor:
        """Copies a tensor whose last three axes are the pixels into one matrix for each group."""
        dense = tensor.new_empty(tensor.shape, dtype=self.dtype).copy_(tensor)
        return dense.view(self._groups, -1, math.prod(tensor.shape[-3:]))

    def correlate(self, tile: Tile, window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        taps = self._taps(tile, window)
        part = torch.bmm(weight, self._by_group(taps)).view(-1, *taps.shape[-3:]).transpose(0, 1)
        return part if bias is None else part.add_(bias[:, None, None])

    def scatter(self, tile: Tile, part: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        shape = len(part), self.problem.image[1], tile.rows.length, tile.columns.length
        window = part.new_zeros(shape, dtype=self.dtype)
        taps = self._taps(tile, window)
        columns = torch.bmm(weight.mT, self._by_group(part.transpose(0, 1))).view(taps.shape)
        # Taps overlap each other, but no tap overlaps itself.
        for row in range(taps.shape[1]):
            for column in range(taps.shape[2]):
                taps[:, row, column].add_(columns[:, row, column])
        return window if bias is None else window.add_(bias[:, None, None])

    def weigh(self, tile: Tile, window: Tensor, part: Tensor, total: Tensor | None) -> Tensor:
        total = part.new_zeros(self.problem.weight, dtype=self.dtype) if total is None else total
        rows, columns = (
            self._by_group(part.transpose(0, 1)),
            self._by_group(self._taps(tile, window)),
        )
        total.view(*rows.shape[:2], -1).baddbmm_(rows, columns.mT)
        return total

    def scratch_bytes(self, extent: Extent) -> int:
        """An upper bound on a tile's scratch, not counting any copy of the weight."""
        channels, taps = self.problem.image[1], math.prod(self.problem.weight[2:])
        columns = (channels * taps + 2 * self.problem.map[1]) * math.prod(extent)
        return (3 * channels * window_pixels(self.problem, extent) + columns) * self.dtype.itemsize
