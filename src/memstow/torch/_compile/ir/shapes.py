"""Sizes that may depend on the shapes of a graph's inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

from memstow.torch._compile import internals

Extent: TypeAlias = int | sympy.Expr

_SHAPE_CACHE_SIZE = 1024
# The size hint for a size that depends on data, unless a budget calls for its upper bound.
_SIZE_HINT = 1024


class Layout(NamedTuple):
    """A tensor's dtype, sizes and strides, any of which may be symbolic."""

    dtype: torch.dtype
    sizes: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    offset: Extent
    nbytes: Extent
    """The bytes from the start of its storage to the end of its last element."""
    element_count: Extent
    device: torch.device


class Shape:
    """The values of a graph's symbols in one call. Calling it evaluates a symbolic size."""

    def __init__(self, values: dict[sympy.Symbol, int]) -> None:
        self.key = tuple(values.values())
        self._values = {symbol: sympy.Integer(value) for symbol, value in values.items()}
        self._known: dict[Extent, int] = dict(values)

    def __call__(self, extent: Extent) -> int:
        if isinstance(extent, int):
            return extent
        if extent not in self._known:
            self._known[extent] = int(extent.xreplace(self._values))
        return self._known[extent]

    def empty(self, layout: Layout) -> torch.Tensor:
        count = self(layout.nbytes) // layout.dtype.itemsize
        return torch.empty(count, dtype=layout.dtype, device=layout.device).as_strided(
            [*map(self, layout.sizes)], [*map(self, layout.strides)], self(layout.offset)
        )

    def filled(self, layout: Layout, value: int) -> torch.Tensor:
        tensor = self.empty(layout)
        tensor.as_strided([self(layout.nbytes) // layout.dtype.itemsize], [1], 0).fill_(value)
        return tensor


class Symbols:
    """A graph's symbolic sizes, and how to read their values from its inputs.

    A symbol that depends on data cannot be read. It gets a size hint, or with `assumes_worst` its
    upper bound.
    """

    def __init__(self, fake_inputs: Sequence[object], *, assumes_worst: bool) -> None:
        self._assumes_worst = assumes_worst
        self._readers: dict[sympy.Symbol, tuple[int, Callable[[Any], int]]] = {}
        self._bounds: dict[sympy.Symbol, int | None] = {}
        self._layouts: dict[tuple[object, ...], Layout] = {}
        self._shape = functools.lru_cache(_SHAPE_CACHE_SIZE)(self._new_shape)
        for position, fake in enumerate(fake_inputs):
            for number, read in _sizes_of_input(fake):
                if isinstance(number, torch.SymInt) and not internals.is_ragged(number):
                    formula = internals.expression(number)
                    if formula.is_Symbol:
                        self._readers.setdefault(formula, (position, read))

    @property
    def are_bounded(self) -> bool:
        """Whether every size that depends on data has an upper bound."""
        return None not in self._bounds.values()

    @property
    def are_exact(self) -> bool:
        """Whether no size depends on data."""
        return not self._bounds

    def determine(self, *numbers: int | torch.SymInt) -> bool:
        """Whether the inputs' shapes alone decide these numbers."""
        return all(
            isinstance(number, int)
            or internals.expression(number).free_symbols <= self._readers.keys()
            for number in numbers
        )

    def extent(self, number: int | torch.SymInt) -> Extent:
        """A size as an int or a formula. Notes the bounds of its symbols that depend on data."""
        if isinstance(number, int):
            return number
        if not self.determine(number):
            bounds = internals.upper_bounds(number).items()
            self._bounds |= {key: bound for key, bound in bounds if key not in self._readers}
        return _as_extent(internals.expression(number))

    def layout(self, fake: object) -> Layout | None:
        """The layout of a fake tensor, or None if it is not a plain tensor."""
        if not is_plain(fake):
            return None
        assert isinstance(fake, torch.Tensor)
        sizes, strides = (tuple(map(self.extent, part)) for part in (fake.shape, fake.stride()))
        key = fake.dtype, sizes, strides, self.extent(fake.storage_offset()), fake.device
        if key not in self._layouts:
            self._layouts[key] = _make_layout(*key)
        return self._layouts[key]

    def bind(self, inputs: Sequence[object]) -> Shape:
        """The Shape of a call with these real inputs."""
        return self._shape(*(read(inputs[position]) for position, read in self._readers.values()))

    def _new_shape(self, *values: int) -> Shape:
        bounds = {
            key: _SIZE_HINT if bound is None else bound for key, bound in self._bounds.items()
        }
        if not self._assumes_worst:
            bounds = {key: min(bound, _SIZE_HINT) for key, bound in bounds.items()}
        return Shape(dict(zip(self._readers, values, strict=True)) | bounds)


def is_planned_device(device: torch.device) -> bool:
    """Whether the backend plans this device's tensors. Ops on any other run as they were traced."""
    return device.type in ("cpu", "cuda")


def is_plain(tensor: object) -> bool:
    """Whether it is an ordinary strided tensor on a device that the backend plans."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and is_planned_device(tensor.device)
        and not (tensor.is_nested or tensor.is_quantized)
    )


def has_symbols(description: object) -> bool:
    if isinstance(description, tuple):
        return any(map(has_symbols, description))
    return isinstance(description, sympy.Expr)


def _make_layout(
    dtype: torch.dtype,
    sizes: tuple[Extent, ...],
    strides: tuple[Extent, ...],
    offset: Extent,
    device: torch.device,
) -> Layout:
    count = _as_extent(sympy.expand(sympy.prod(sizes)))
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    nbytes = 0 if count == 0 else _as_extent(sympy.expand((last + 1) * dtype.itemsize))
    return Layout(dtype, sizes, strides, offset, nbytes, count, device)


def _as_extent(formula: sympy.Expr) -> Extent:
    return int(formula) if formula.is_Integer else formula


def _sizes_of_input(fake: object) -> list[tuple[object, Callable[[Any], Any]]]:
    """Each number that describes an input, with the way to read it from the real one."""
    if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided:
        return [(fake, int)]
    numbers: list[tuple[object, Callable[[Any], Any]]] = []
    for axis in range(fake.dim()):
        numbers.append((fake.size(axis), functools.partial(torch.Tensor.size, dim=axis)))
        numbers.append((fake.stride(axis), functools.partial(torch.Tensor.stride, dim=axis)))
    return [*numbers, (fake.storage_offset(), torch.Tensor.storage_offset)]
