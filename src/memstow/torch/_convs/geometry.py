"""A convolution's shapes.

Every convolution links an *image* to a smaller *map*, whose pixels each see a window of it. An
ordinary one goes from image to map and a transposed one back, so three passes serve both:

    pass        makes    ordinary           transposed
    correlate   map      forward            input gradient
    scatter     image    input gradient     forward
    weigh       weight   weight gradient    weight gradient

A 1-D convolution is a 2-D one of height 1.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Axis(NamedTuple):
    """A convolution's settings along one axis.

    `before` and `after` are the padding on each side.
    """

    stride: int
    dilation: int
    before: int
    after: int
    output_padding: int

    def reach(self, taps: int) -> int:
        """How many pixels a kernel with this many taps spans, given the dilation."""
        return self.dilation * (taps - 1) + 1

    def map_size(self, image: Any, taps: int) -> Any:
        return (image + self.before + self.after - self.reach(taps)) // self.stride + 1

    def image_size(self, map_size: Any, taps: int) -> Any:
        padding = self.before + self.after - self.output_padding
        return (map_size - 1) * self.stride + self.reach(taps) - padding


class Geometry(NamedTuple):
    """A convolution's settings. They cross PyTorch's dispatcher as a flat list of numbers."""

    axes: tuple[Axis, Axis]
    groups: int
    is_transposed: bool
    padding_mode: str

    @classmethod
    def of(cls, numbers: Sequence[int]) -> "Geometry":
        groups, is_transposed, mode = numbers[10:]
        axes = Axis(*numbers[:5]), Axis(*numbers[5:10])
        return cls(axes, groups, bool(is_transposed), PADDING_MODES[mode])

    @staticmethod
    def says_transposed(numbers: Sequence[int]) -> bool:
        return bool(numbers[11])

    def output_shape(self, source: Sequence[Any], weight: Sequence[int]) -> tuple[Any, ...]:
        size = Axis.image_size if self.is_transposed else Axis.map_size
        channels = weight[1] * self.groups if self.is_transposed else weight[0]
        return source[0], channels, *map(size, self.axes, source[2:], weight[2:])

    def accepts(self, source: Sequence[int], weight: Sequence[int]) -> bool:
        """Whether these shapes are valid: PyTorch would accept them, and no tensor is empty."""
        channels = weight[0] if self.is_transposed else weight[1] * self.groups
        spare = {"reflect": 1, "circular": 0}.get(self.padding_mode)
        return (
            all(
                min(axis) >= 0
                and axis.output_padding < max(axis.stride, axis.dilation)
                and min(axis.stride, axis.dilation) > 0
                and (spare is None or max(axis.before, axis.after) + spare <= size)
                for axis, size in zip(self.axes, source[2:], strict=True)
            )
            and source[1] == channels
            and weight[0] % self.groups == 0
            and min(*source, *weight, *self.output_shape(source, weight)) > 0
        )


class Problem(NamedTuple):
    """One pass of one convolution."""

    geometry: Geometry
    step: str
    """Which pass it is: "correlate", "scatter" or "weigh"."""
    image: tuple[int, ...]
    map: tuple[int, ...]
    weight: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    """Whether the result must be channels-last."""

    @property
    def result(self) -> tuple[int, ...]:
        return {"correlate": self.map, "scatter": self.image, "weigh": self.weight}[self.step]

    @property
    def has_native_padding(self) -> bool:
        """Whether PyTorch's kernels can pad both axes themselves."""
        return self.pads_natively(0) and self.pads_natively(1)

    def pads_natively(self, index: int) -> bool:
        """Whether PyTorch's kernels can pad this axis themselves."""
        axis, taps = self.geometry.axes[index], self.weight[2 + index]
        return (
            axis.before == axis.after
            and (self.geometry.padding_mode == "zeros" or axis.before == 0)
            and axis.map_size(self.image[2 + index], taps) == self.map[2 + index]
        )


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def new_result(problem: Problem, like: Tensor) -> Tensor:
    return like.new_empty_strided(problem.result, strides_of(problem.result, problem.channels_last))


def strides_of(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    _, channels, height, width = shape
    if channels_last:
        return channels * height * width, 1, width * channels, channels
    return channels * height * width, height * width, width, 1


def to_layout(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor with exactly the strides of this layout, copied only if need be.

    An axis of size 1 may have any stride, but kernels choose their path by it, so it is set too.
    """
    strides = strides_of(tensor.shape, channels_last)
    if tensor.stride() == strides:
        return tensor
    dense = tensor.contiguous(memory_format=memory_format(channels_last))
    return dense if dense.stride() == strides else dense.as_strided(dense.shape, strides)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether a 4-D tensor's channels lie nearer each other in memory than its pixels do."""
    return bool(tensor.shape[1] > 1 and tensor.stride(1) == 1 and tensor.stride(3) > 1)
