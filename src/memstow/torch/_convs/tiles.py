"""Cuts a convolution into tiles of its map, each of which needs one window of the image."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from memstow.torch._convs.geometry import Problem, memory_format

Extent = tuple[int, int, int]
"""A tile's size: its numbers of images, rows and columns."""


class _Run(NamedTuple):
    """A stretch of a window along one axis, and the stretch of the image that fills it.

    A source of one element is repeated, and None stands for zeros.
    """

    place: slice
    source: slice | None
    is_reversed: bool = False


class Span(NamedTuple):
    """A tile along one axis."""

    pixels: slice
    """The pixels of the map that it covers."""
    length: int
    """The length of its window."""
    runs: list[_Run]
    kernel_padding: int = 0
    """The padding that is not in the window, and that the kernel must add."""

    @property
    def size(self) -> int:
        return int(self.pixels.stop - self.pixels.start)


class Tile(NamedTuple):
    images: slice
    rows: Span
    columns: Span

    def of_map(self, whole: Tensor) -> Tensor:
        return whole[self.images, :, self.rows.pixels, self.columns.pixels]

    def window(self, image: Tensor, channels_last: bool, dtype: torch.dtype) -> Tensor:
        """The padded part of the image that this tile reads. It is a view if it has no padding."""
        image, pieces = image[self.images], self._pieces()
        if len(pieces) == 1 and all(_is_verbatim(run) for run in pieces[0]):
            return image[:, :, pieces[0][0].source, pieces[0][1].source].to(dtype)
        shape = *image.shape[:2], self.rows.length, self.columns.length
        window = torch.empty(
            shape, dtype=dtype, device=image.device, memory_format=memory_format(channels_last)
        )
        for row, column in pieces:
            part = window[:, :, row.place, column.place]
            if row.source is None or column.source is None:
                part.zero_()
            else:
                part.copy_(_flipped(image[:, :, row.source, column.source], row, column))
        return window

    def add_to_image(self, window: Tensor, image: Tensor) -> None:
        """The reverse of `window`: adds each element to the pixel that it would come from."""
        for row, column in self._pieces():
            if row.source is not None and column.source is not None:
                target = image[self.images, :, row.source, column.source]
                part = _flipped(window[:, :, row.place, column.place], row, column)
                target.add_(part.sum_to_size(target.shape))

    def _pieces(self) -> list[tuple[_Run, _Run]]:
        return list(itertools.product(self.rows.runs, self.columns.runs))


def _is_verbatim(run: _Run) -> bool:
    source, length = run.source, run.place.stop - run.place.start
    return source is not None and not run.is_reversed and source.stop - source.start == length


def _flipped(part: Tensor, row: _Run, column: _Run) -> Tensor:
    axes = [axis for axis, run in ((2, row), (3, column)) if run.is_reversed]
    return part.flip(axes) if axes else part


def whole(problem: Problem) -> Extent:
    return problem.map[0], problem.map[2], problem.map[3]


def count_of(problem: Problem, extent: Extent) -> int:
    return math.prod(-(-size // step) for size, step in zip(whole(problem), extent, strict=True))


def window_pixels(problem: Problem, extent: Extent) -> int:
    axes = zip(problem.geometry.axes, extent[1:], problem.weight[2:], strict=True)
    return extent[0] * math.prod((n - 1) * axis.stride + axis.reach(taps) for axis, n, taps in axes)


def largest_within(problem: Problem, cost: Callable[[Extent], int], budget: int) -> Extent:
    """The largest tile whose `cost` is within the budget.

    It holds whole images if it can, and else whole rows. It is one pixel if nothing fits.
    """
    extent = list(whole(problem))
    for index, size in enumerate(extent):
        if cost((extent[0], extent[1], extent[2])) <= budget:
            break
        low, high = 1, size
        while low < high:
            extent[index] = (low + high + 1) // 2
            if cost((extent[0], extent[1], extent[2])) <= budget:
                low = extent[index]
            else:
                high = extent[index] - 1
        extent[index] = even_step(size, low)
    return extent[0], extent[1], extent[2]


def even_step(size: int, most: int) -> int:
    """The step that cuts `size` into the fewest parts of at most `most`, as evenly as it can.

    With even parts a kernel is built for few shapes, and the last part is not tiny.
    """
    parts = -(-size // most)
    return -(-size // parts)


def tiles_of(problem: Problem, extent: Extent, kernel_pads: bool) -> Iterator[Tile]:
    rows, columns = (_spans(problem, i, extent[1 + i], kernel_pads) for i in range(2))
    images = (slice(first, first + extent[0]) for first in range(0, problem.map[0], extent[0]))
    return itertools.starmap(Tile, itertools.product(images, rows, columns))


def _spans(problem: Problem, index: int, step: int, kernel_pads: bool) -> list[Span]:
    axis, taps = problem.geometry.axes[index], problem.weight[2 + index]
    size, pixels = problem.image[2 + index], problem.map[2 + index]
    if step >= pixels and kernel_pads and problem.pads_natively(index):
        return [Span(slice(0, pixels), size, [_Run(slice(0, size), slice(0, size))], axis.before)]
    spans = []
    for first in range(0, pixels, step):
        end = min(first + step, pixels)
        start = first * axis.stride - axis.before
        stop = (end - 1) * axis.stride - axis.before + axis.reach(taps)
        runs = _runs(start, stop, size, problem.geometry.padding_mode)
        spans.append(Span(slice(first, end), stop - start, runs))
    return spans


def _runs(start: int, stop: int, size: int, mode: str) -> list[_Run]:
    """Splits the window from `start` to `stop` into the image itself and the padding around it."""
    runs = []
    for side, (low, high) in enumerate([(start, 0), (0, size), (size, stop)], -1):
        low, high = max(low, start), min(high, stop)
        if low >= high:
            continue
        place, edge = slice(low - start, high - start), 0 if side < 0 else size - 1
        if side == 0 or mode == "circular":
            runs.append(_Run(place, slice(low - side * size, high - side * size)))
        elif mode == "reflect":
            runs.append(_Run(place, slice(2 * edge - high + 1, 2 * edge - low + 1), True))
        else:
            runs.append(_Run(place, slice(edge, edge + 1) if mode == "replicate" else None))
    return runs
