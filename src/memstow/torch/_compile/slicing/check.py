"""Checks a loop against the tensors that it is given. It shares no code with what made the loop.

Building a body has already had PyTorch confirm the sizes of every piece.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch

from memstow._errors import PlanError
from memstow.torch._compile.ir.program import Program
from memstow.torch._compile.ir.sized import Spec
from memstow.torch._compile.slicing.loop import Loop, Part, Slice


def check_loop(loop: Loop, operands: Sequence[Spec], extents: Sequence[int]) -> None:
    """Raises PlanError unless every element of each result is written, or summed, exactly once.

    `extents` has the length of the sliced dimension for each result.
    """
    tensors = [*operands, *(total.spec for total in loop.totals)]
    writes = [_written_inputs(program) for program, _ in loop.bodies]
    for each in loop.slices:
        _check_inputs(each, loop.bodies[each.body][0], tensors)
        written = [each.inputs[position] for position in writes[each.body]]
        _check_writes(written, each, loop, len(operands))
    for index, extent in enumerate(extents):
        shares = [each.shares[index] for each in loop.slices]
        is_tiled = all(one.stop == other.start for one, other in pairwise(shares))
        if not is_tiled or (shares[0].start, shares[-1].stop) != (0, extent):
            raise PlanError(f"the slices of result {index} do not cover it exactly once")


def _written_inputs(program: Program) -> list[int]:
    """A body's only kernels without a tensor for a result are those that write to a total."""
    sinks = (kernel for kernel in program.forward if not kernel.is_functional)
    return [list(program.inputs).index(kernel.call.operands[0].storage) for kernel in sinks]


def _check_inputs(each: Slice, program: Program, tensors: Sequence[Spec]) -> None:
    for part, value in zip(each.inputs, program.inputs, strict=True):
        if isinstance(part, Part):
            whole = tensors[part.tensor]
            try:
                view = part.of(torch.empty_strided(whole.sizes, whole.strides, device="meta"))
            except (RuntimeError, IndexError) as error:
                raise PlanError(f"a slice lies outside its tensor: {error}") from error
            if value.layout is None or (tuple(view.shape), whole.dtype) != (
                value.layout.sizes,
                value.layout.dtype,
            ):
                raise PlanError(
                    f"a slice of the sizes {list(view.shape)} does not suit its program"
                )


def _check_writes(written: Sequence[Part | int], each: Slice, loop: Loop, first: int) -> None:
    parts = sorted((part for part in written if isinstance(part, Part)), key=lambda p: p.tensor)
    expected = [
        first + i for i, total in enumerate(loop.totals) if total.sum_type or total.result.nbytes
    ]
    if [part.tensor for part in parts] != expected:
        raise PlanError("a slice must write once to each result, and to nothing else")
    for part in parts:
        if part.axis is not None and part.span != each.shares[part.tensor - first]:
            raise PlanError(f"a slice writes to {part.span}, which is not its share")
