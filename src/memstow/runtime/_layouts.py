"""Shapes and element types, as any framework writes them."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex

from memstow._errors import ArgumentError
from memstow._sizes import MAX_BYTES
from memstow._text import listed, quoted

Size = SupportsIndex | float | str
ShapeLike = SupportsIndex | Iterable[SupportsIndex]

_MOST_AXES = 64


class DType(NamedTuple):
    name: str
    dlpack_code: int
    itemsize: int
    buffer_format: str = ""


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float32", 2, 4, "f"),
        DType("int64", 0, 8, "l"),
        DType("int32", 0, 4, "i"),
        DType("uint8", 1, 1, "B"),
        DType("float16", 2, 2, "e"),
        DType("bfloat16", 4, 2),
        DType("float64", 2, 8, "d"),
        DType("bool", 6, 1, "?"),
        DType("int8", 0, 1, "b"),
        DType("int16", 0, 2, "h"),
        DType("uint16", 1, 2, "H"),
        DType("uint32", 1, 4, "I"),
        DType("uint64", 1, 8, "L"),
        DType("complex32", 5, 4),
        DType("complex64", 5, 8, "Zf"),
        DType("complex128", 5, 16, "Zd"),
        DType("float8_e4m3fn", 10, 1),
        DType("float8_e4m3fnuz", 11, 1),
        DType("float8_e5m2", 12, 1),
        DType("float8_e5m2fnuz", 13, 1),
        DType("float8_e8m0fnu", 14, 1),
    )
}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    nbytes: int


def parse_dtype(dtype: Any) -> DType:
    """Looks up a dtype from a name such as "int32", or from NumPy's or PyTorch's object."""
    numpy = sys.modules.get("numpy")
    is_scalar_type = numpy and isinstance(dtype, type) and issubclass(dtype, numpy.generic)
    try:
        name = str(numpy.dtype(dtype) if numpy and is_scalar_type else dtype)
        return DTYPES[name.removeprefix("torch.")]
    except (KeyError, TypeError):
        raise ArgumentError(f"unknown dtype {quoted(dtype)}; try {listed(DTYPES)}") from None


def parse_layout(shape: Any, dtype: object) -> Layout:
    element = parse_dtype(dtype)
    try:
        given = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        sizes = tuple(map(operator.index, given))
    except TypeError:
        raise ArgumentError(f"shape must be whole numbers; got {quoted(shape)}") from None
    if len(sizes) > _MOST_AXES or bool in map(type, given) or min(sizes, default=0) < 0:
        raise ArgumentError(
            f"shape must be at most {_MOST_AXES} sizes from 0 up; got {quoted(shape)}"
        )
    # An empty tensor has strides too, and they must fit.
    if math.prod(filter(None, sizes)) * element.itemsize > MAX_BYTES:
        raise ArgumentError(f"shape {quoted(shape)} of {element.name} overflows 64 bits")
    return Layout(sizes, element, math.prod(sizes) * element.itemsize)
