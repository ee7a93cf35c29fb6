"""Runs a chain: one small program for each slice, which fills or adds to the chain's results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memstow.torch._compile.ir.program import Program
from memstow.torch._compile.ir.sized import Spec
from memstow.torch._compile.lowering.executable import Executable, run_tracked
from memstow.torch._compile.slicing.ways import Axis


class Part(NamedTuple):
    """A view of one of a loop's tensors. Those are its operands, and then its totals."""

    tensor: int
    axis: Axis | None = None
    """None for the whole tensor."""
    span: range = range(0)

    def of(self, tensor: Tensor) -> Tensor:
        if self.axis is None:
            return tensor
        dim, outer, inner = self.axis
        if outer == 1:
            return tensor.narrow(dim, self.span.start * inner, len(self.span) * inner)
        # Such a part is not evenly spaced, so it has one more dimension than the tensor.
        split = torch.unflatten(tensor, dim, (outer, -1))
        return split.narrow(dim + 1, self.span.start * inner, len(self.span) * inner)

    def spec(self, whole: Spec) -> Spec:
        if self.axis is None:
            return whole
        dim, outer, inner = self.axis
        sizes, strides = list(whole.sizes), list(whole.strides)
        sizes[dim] = len(self.span) * inner
        if outer > 1:
            sizes.insert(dim, outer)
            strides.insert(dim, strides[dim] * whole.sizes[dim] // outer)
        return whole._replace(sizes=tuple(sizes), strides=tuple(strides))


class Total(NamedTuple):
    """Where one of a loop's results is put together."""

    result: Spec
    sum_type: torch.dtype | None = None
    """If the result is a sum over the slices, the type in which that is added up."""
    divisor: int | None = None
    """A number by which the sum is divided in the end."""
    weights: int | None = None
    """The position of another total, by which it is divided instead."""

    @property
    def spec(self) -> Spec:
        return self.result._replace(dtype=self.sum_type or self.result.dtype)


class Slice(NamedTuple):
    body: int
    """Its position among the loop's bodies."""
    inputs: Sequence[Part | int]
    shares: Sequence[range]
    """For each total, the span that this slice fills or sums over."""


@dataclass(frozen=True, eq=False)
class Loop:
    totals: Sequence[Total]
    slices: Sequence[Slice]
    bodies: Sequence[tuple[Program, Executable]]

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        totals = [t.spec.empty().zero_() if t.sum_type else t.spec.empty() for t in self.totals]
        tensors = [*operands, *totals]
        for body, inputs, _ in self.slices:
            program, executable = self.bodies[body]
            memory: list[Any] = list(program.memory)
            for value, part in zip(program.inputs, inputs, strict=True):
                is_number = isinstance(part, int)
                memory[value.slot] = number(part) if is_number else part.of(tensors[part.tensor])  # type: ignore[arg-type,union-attr]
            run_tracked(executable.instructions, memory)
        for total, tensor in zip(self.totals, totals, strict=True):
            if total.divisor or total.weights is not None:
                tensor.div_(total.divisor or totals[total.weights or 0])
        return [
            tensor if total.spec == total.result else total.result.empty().copy_(tensor)
            for total, tensor in zip(self.totals, totals, strict=True)
        ]


def number(value: int) -> Tensor:
    """An op on any device takes such a tensor as a plain number."""
    return torch.tensor(value, dtype=torch.int64, device="cpu")


NUMBER = Spec((), (), torch.int64, torch.device("cpu"))
