"""The candidate algorithms for one pass of a convolution. Each takes two tensors and a bias:

correlate: image, weight      scatter: map, weight      weigh: image, map
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from memstow.torch._convs import tiles, winograd
from memstow.torch._convs.geometry import (
    Problem,
    is_channels_last,
    memory_format,
    new_result,
    strides_of,
    to_layout,
)
from memstow.torch._convs.kernels import Im2col, Kernel, Native, accumulation_dtype
from memstow.torch._convs.tiles import Extent
from memstow.tune._algorithms import Algorithm

_NAMES = {False: "default", True: "channels-last"}
# Larger slices are no faster, and fall out of the processor's cache.
_SLICE_BYTES = 16 * 2**20
_SMALL_SLICE_BYTES = 2**20
# With more tiles than this, Python's overhead dominates, so the algorithm is only a fallback.
_MOST_TIMED_TILES = 512


def candidates(
    problem: Problem, first: Tensor, second: Tensor, limit: int | None
) -> list[Algorithm]:
    """Lists the algorithms for a problem, starting with the one that PyTorch would use."""
    usual = is_channels_last(first) or (problem.step != "weigh" and is_channels_last(second))
    natives = {_NAMES[layout]: Native(problem, layout) for layout in (usual, not usual)}
    found = [Algorithm(name, _untiled(kernel)) for name, kernel in natives.items()]
    room = math.inf if limit is None else limit
    is_exact = first.device.type != "cpu" or matrix_products_are_exact()
    if is_exact and _is_pointwise(problem):
        found.append(Algorithm("matmul", partial(_run_pointwise, problem)))
    if is_exact and first.device.type == "cpu" and winograd.suits(problem):
        fixed, one = (winograd.scratch_bytes(problem, bands) for bands in (0, 1))
        if (bands := int(min(room - fixed, 2 * _SLICE_BYTES) // (one - fixed))) > 0:
            found.append(Algorithm("Winograd", partial(winograd.run, problem, bands)))
    for name, kernel in natives.items():
        budget = min(room, kernel.scratch_bytes((0, 0, 0)) + _SLICE_BYTES)
        extent = tiles.largest_within(problem, kernel.scratch_bytes, int(budget))
        if extent != tiles.whole(problem) and kernel.scratch_bytes(extent) <= room:
            cut = "batch" if extent[1:] == problem.map[2:] else "row"
            found.append(_tiled(f"{cut} slices, {name}", kernel, extent))

    im2col = Im2col(problem)
    copies_weight = im2col.dtype != problem.dtype or (
        problem.channels_last if problem.step == "weigh" else not second.is_contiguous()
    )
    fixed = math.prod(problem.weight) * im2col.dtype.itemsize * copies_weight
    for name, size in (("im2col", _SLICE_BYTES), ("im2col, small", _SMALL_SLICE_BYTES)):
        extent = tiles.largest_within(problem, im2col.scratch_bytes, int(min(room - fixed, size)))
        needed = fixed + im2col.scratch_bytes(extent)
        is_fallback = size == _SMALL_SLICE_BYTES or not is_exact
        found.append(_tiled(name, im2col, extent, needed if needed > room else None, is_fallback))
    return found


def matrix_products_are_exact() -> bool:
    """Whether float32 matrix products on the CPU run at full precision.

    If not, they are avoided: `set_float32_matmul_precision` is not meant to affect convolutions.
    """
    settings = getattr(torch.backends.mkldnn, "matmul", None)
    return getattr(settings, "fp32_precision", "ieee") in ("ieee", "none")


def _untiled(kernel: Native) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """A function that runs the pass in one piece: `run_tiled` with its setup done beforehand."""
    problem = kernel.problem
    if not problem.has_native_padding:
        return partial(run_tiled, kernel, tiles.whole(problem))
    settings = kernel.settings_for(next(tiles.tiles_of(problem, tiles.whole(problem), True)))

    def run(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        result = kernel.call(kernel.prepare(first), kernel.prepare(second), bias, settings)
        return to_layout(result, problem.channels_last)

    return run


def _tiled(
    name: str, kernel: Kernel, extent: Extent, workspace: int | None = None, fallback: bool = False
) -> Algorithm:
    fallback |= tiles.count_of(kernel.problem, extent) > _MOST_TIMED_TILES
    return Algorithm(name, partial(run_tiled, kernel, extent), workspace, fallback=fallback)


def run_tiled(
    kernel: Kernel, extent: Extent, first: Tensor, second: Tensor, bias: Tensor | None
) -> Tensor:
    """Runs the kernel's pass in tiles of size `extent`."""
    problem = kernel.problem
    run = {"correlate": _correlate, "scatter": _scatter, "weigh": _weigh}[problem.step]
    result = run(kernel, extent, first, second, bias)
    layout = memory_format(problem.channels_last)
    return to_layout(result.to(problem.dtype, memory_format=layout), problem.channels_last)


def _correlate(
    kernel: Kernel, extent: Extent, image: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    problem, weight = kernel.problem, kernel.prepare(weight)

    def part_for(tile: tiles.Tile) -> Tensor:
        window = tile.window(image, kernel.channels_last, kernel.dtype)
        return kernel.correlate(tile, window, weight, bias)

    every_tile = tiles.tiles_of(problem, extent, kernel.pads_by_itself)
    if extent == tiles.whole(problem) and kernel.pads_by_itself:
        return part_for(next(every_tile))
    result = new_result(problem, image)
    for tile in every_tile:
        tile.of_map(result).copy_(part_for(tile))
    return result


def _scatter(
    kernel: Kernel, extent: Extent, whole_map: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    problem, weight = kernel.problem, kernel.prepare(weight)
    every_tile = tiles.tiles_of(problem, extent, kernel.pads_by_itself)
    has_native_padding = kernel.pads_by_itself and problem.has_native_padding
    if has_native_padding and extent == tiles.whole(problem):
        return kernel.scatter(next(every_tile), whole_map, weight, bias)
    result = new_result(problem, whole_map)
    if has_native_padding and extent[1:] == problem.map[2:]:
        for tile in every_tile:
            result[tile.images] = kernel.scatter(tile, tile.of_map(whole_map), weight, bias)
        return result
    # Windows overlap, so they are summed.
    result = result.zero_() if bias is None else result.copy_(bias[:, None, None])
    for tile in every_tile:
        tile.add_to_image(kernel.scatter(tile, tile.of_map(whole_map), weight, None), result)
    return result


def _weigh(kernel: Kernel, extent: Extent, image: Tensor, whole_map: Tensor, _: object) -> Tensor:
    problem, total = kernel.problem, None
    if extent != tiles.whole(problem):
        total = image.new_zeros(problem.weight, dtype=accumulation_dtype(problem.dtype))
    for tile in tiles.tiles_of(problem, extent, kernel.pads_by_itself):
        window = tile.window(image, kernel.channels_last, kernel.dtype)
        total = kernel.weigh(tile, window, tile.of_map(whole_map), total)
        del window
    assert total is not None
    return total


def _is_pointwise(problem: Problem) -> bool:
    return (
        problem.weight[2:] == (1, 1)
        and problem.geometry.groups == 1
        and all(axis.before == axis.after == 0 for axis in problem.geometry.axes)
        and problem.has_native_padding
        and (problem.step != "scatter" or problem.image[2:] == problem.map[2:])
    )


def _run_pointwise(problem: Problem, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    """Runs a 1x1 convolution as a plain matrix product, in either layout."""
    if problem.step != "scatter" and problem.image[2:] != problem.map[2:]:
        rows, columns = problem.geometry.axes
        first = first[:, :, :: rows.stride, :: columns.stride]
    if problem.step == "weigh":
        result = new_result(problem, first)
        torch.mm(_by_pixel(second).T, _by_pixel(first), out=result.squeeze((2, 3)))
        return result
    matrix = second.flatten(1) if problem.step == "correlate" else second.flatten(1).T
    if problem.channels_last:
        products = functional.linear(_by_pixel(first), matrix, bias)
        return products.as_strided(problem.result, strides_of(problem.result, True))
    result = new_result(problem, first)
    for source, target in zip(first, result, strict=True):
        torch.mm(matrix, source.flatten(1), out=target.flatten(1))
    return result if bias is None else result.add_(bias[:, None, None])


def _by_pixel(tensor: Tensor) -> Tensor:
    """A matrix with one row per pixel. It is a view if the tensor is channels-last."""
    return tensor.permute(0, 2, 3, 1).flatten(0, 2)
