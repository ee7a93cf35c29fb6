"""Winograd's F(4, 3) down the rows, which halves the multiplications of a three-row kernel.

Six rows of the image are transformed into six others, each goes through a convolution one row high,
and the six results are transformed into four rows of the map. Channels-last rows are contiguous, so
each transform is one small matrix product.
"""

import itertools
import math

import torch
from torch import Tensor

from memstow.torch._convs.geometry import Problem, new_result, to_layout
from memstow.torch._convs.tiles import even_step

# With fewer channels, the transforms cost more than the multiplications that they save.
_LEAST_CHANNELS = 64
_TRANSFORMS = (
    # The transforms of the image, the weight and the result, for the interpolation points 0, 1, -1,
    # 2, -1/2 and infinity.
    [
        [1, 1.5, -2, -1.5, 1, 0],
        [0, -1, -2.5, -0.5, 1, 0],
        [0, 1, 0.5, -2.5, 1, 0],
        [0, -0.5, -1, 0.5, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 1, 1.5, -2, -1.5, 1],
    ],
    [
        [1, 0, 0],
        [-1 / 3, -1 / 3, -1 / 3],
        [1 / 3, -1 / 3, 1 / 3],
        [1 / 15, 2 / 15, 4 / 15],
        [-16 / 15, 8 / 15, -4 / 15],
        [0, 0, 1],
    ],
    [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -0.5, 0],
        [0, 1, 1, 4, 0.25, 0],
        [0, 1, -1, 8, -0.125, 1],
    ],
)


def suits(problem: Problem) -> bool:
    rows, columns = problem.geometry.axes
    fewer, more = sorted(problem.weight[:2])
    return (
        problem.step != "weigh"
        and problem.channels_last
        and problem.dtype in (torch.float32, torch.float64)
        and problem.geometry.groups == 1
        and fewer >= _LEAST_CHANNELS
        and more >= 2 * _LEAST_CHANNELS
        and problem.weight[2] == 3
        and all(axis.stride == axis.dilation == 1 for axis in (rows, columns))
        and problem.has_native_padding
        and rows.before < 3
        and columns.before < problem.weight[3]
    )


def scratch_bytes(problem: Problem, bands: int) -> int:
    """Estimates the scratch for this many bands at once. A band is four rows of the result."""
    by_band = 6 * problem.image[3] * (sum(problem.weight[:2]) + 2 * problem.result[1])
    return (bands * by_band + 4 * math.prod(problem.weight)) * problem.dtype.itemsize


def run(
    problem: Problem, most_bands: int, source: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    top, left = (axis.before for axis in problem.geometry.axes)
    of_source, of_weight, of_result = (source.new_tensor(matrix) for matrix in _TRANSFORMS)
    if problem.step == "scatter":
        # At stride 1, scattering is the same as correlating with the flipped weight.
        top, left = 2 - top, weight.shape[3] - 1 - left
        weight, of_weight = weight.transpose(0, 1).flip(3), of_weight.flip(1)
    outputs, inputs, _, taps = weight.shape
    weights = (of_weight @ weight.permute(2, 0, 3, 1).reshape(3, -1)).view(6, outputs, 1, taps, -1)
    del weight
    result = new_result(problem, source)
    source_rows, result_rows = (
        to_layout(t, True).permute(0, 2, 3, 1).flatten(2) for t in (source, result)
    )
    bands = list(itertools.product(range(len(result)), range(0, result.shape[2], 4)))
    step = even_step(len(bands), most_bands)
    for group in (bands[first : first + step] for first in range(0, len(bands), step)):
        mixed = source.new_empty(6, len(group), source_rows.shape[2])
        for index, (image, row) in enumerate(group):
            first, end = max(row - top, 0), min(row - top + 6, source.shape[2])
            inside = of_source[:, first - row + top : end - row + top]
            torch.mm(inside, source_rows[image, first:end], out=mixed[:, index])
        products = source.new_empty(6, len(group), result_rows.shape[2])
        for point in range(6):
            lines = mixed[point].view(1, len(group), -1, inputs).permute(0, 3, 1, 2)
            # The bias is added at the second point, which counts once in every row of the result.
            added = bias if point == 1 else None
            part = torch.conv2d(lines, weights[point].permute(0, 3, 1, 2), added, padding=(0, left))
            products[point] = part[0].permute(1, 2, 0).flatten(1)
        for index, (image, row) in enumerate(group):
            target = result_rows[image, row : row + 4]
            torch.mm(of_result[: len(target)], products[:, index], out=target)
        del mixed, products, lines, part
    return result
