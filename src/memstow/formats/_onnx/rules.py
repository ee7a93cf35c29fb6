"""What the libraries' inference leaves open or gets too small: bounds, and sizes from floats."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from memstow._text import words

Shape = tuple[int, ...]

FLOAT_OPS = words("Range Resize Upsample")
_NO_LARGER_THAN_INPUT = words("""
    Compress ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Slice Split TopK
""")
_LIKE_FIRST_INPUT = words("""
    BiasGelu DequantizeLinear Dropout FastGelu Gelu GroupNormalization InstanceNormalization LRN
    LayerNormalization MeanVarianceNormalization QuickGelu RotaryEmbedding
    SimplifiedLayerNormalization
""")


class Call(NamedTuple):
    """A node with what is known of its inputs. An absent input has the shape () and no value."""

    op: str
    attributes: dict[str, Any]
    shapes: Sequence[Shape]
    values: Sequence[np.ndarray | None]


def exact_shape(call: Call, output: int) -> Shape | None:
    """The shape of an output that inference gives no shape for, where the inputs' tell it."""
    first = call.shapes[0]
    if call.op == "BatchNormalization":
        return call.shapes[1] if output else first
    if call.op in _LIKE_FIRST_INPUT and (output == 0 or call.op == "Dropout"):
        return first
    if call.op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        return first if output in (0, 3) else (*first[:-1], 1)
    return None


def upper_bound(call: Call, output: int) -> Shape | None:
    """The largest shape of an output whose real one depends on data."""
    first, axis = call.shapes[0], call.attributes.get("axis")
    count = math.prod(first)
    match call.op:
        case "NonZero":
            return max(len(first), 1), count
        case "Unique" | "Compress" if axis is None:
            return (count,)
        case "Unique" if axis is not None:
            return (first[axis],) if output else first
        case "NonMaxSuppression":
            batches, classes, boxes = call.shapes[1]
            most = call.values[2] if len(call.values) > 2 else None
            return batches * classes * (boxes if most is None else min(boxes, int(most.max()))), 3
    if call.op.startswith("Reduce") and not call.attributes.get("keepdims", 1):
        return None
    return tuple(max(size, 1) for size in first) if call.op in _NO_LARGER_THAN_INPUT else None


def shape_from_floats(call: Call) -> Shape | None:
    """The shape as runtimes work it out, in float32. onnx's inference uses float64."""
    return _range(call) if call.op == "Range" else _resized(call)


def _resized(call: Call) -> Shape | None:
    shape = list(call.shapes[0])
    given = [value for value in call.values[1:3] if value is not None and value.size]
    # From opset 11 on, the second input is a region and the third holds the scales.
    scales = call.values[2] if len(call.values) > 2 else next(iter(given), None)
    scales = np.asarray(call.attributes.get("scales", () if scales is None else scales), np.float32)
    if not scales.size:
        return None
    for axis, scale in zip(call.attributes.get("axes", range(len(shape))), scales, strict=True):
        shape[axis] = int(np.float32(shape[axis]) * scale)
    return tuple(shape)


def _range(call: Call) -> Shape | None:
    start, limit, step = call.values
    if start is None or limit is None or step is None or start.dtype.kind != "f":
        return None
    counts = (limit - start) / step, (float(limit) - float(start)) / float(step)
    return (max(0, *map(math.ceil, map(float, (*counts, float(limit - start) / float(step))))),)
