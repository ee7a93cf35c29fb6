"""The terms in which a rule says how an op can be sliced."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memstow.torch._compile.ir.sized import Operation, Use
from memstow.torch._compile.ir.sketch import Ref, Sketch


class Axis(NamedTuple):
    """Where the sliced dimension lies in one tensor. A reshape may have merged it with others.

    The tensor's dimension `dim` is then made of three: `outer`, the sliced one, and `inner`.
    """

    dim: int
    outer: int = 1
    inner: int = 1

    def extent(self, sizes: Sequence[int]) -> int:
        return sizes[self.dim] // (self.outer * self.inner)

    def sliced(self, sizes: Sequence[int], length: int) -> tuple[int, ...]:
        """The sizes of a slice of this length."""
        return (*sizes[: self.dim], self.outer * length * self.inner, *sizes[self.dim + 1 :])


class Whole(enum.Enum):
    """A result that lacks the sliced dimension."""

    SUMMED = enum.auto()
    """It is the sum of the slices' results."""
    SAME = enum.auto()
    """Every slice gives the same."""


@dataclass
class Piece:
    """One slice's share of an op, while it is being written down."""

    sketch: Sketch
    op: Operation
    arguments: dict[str, Any]
    """The op's arguments, with the needed part of each tensor."""
    span: range
    sizes: tuple[int, ...]
    """The sizes that its first result must have."""
    number: Callable[[int], Ref]
    """Passes a number as an input, so that slices which differ only in it can share their code."""

    def call(self, /, **changes: Any) -> list[Ref]:
        return self.sketch.apply(self.op, self.arguments | changes)


@dataclass(eq=False)
class Way:
    """One dimension along which an op can be sliced."""

    operands: Mapping[Use, int]
    """That dimension in each operand that has it. Every slice reads all of any other operand."""
    results: Sequence[int | Whole]
    write: Callable[[Piece], Sequence[Ref]] = Piece.call
    """Writes down the calls that make a piece's results."""
    needs: Mapping[Use, Callable[[range], range]] = field(default_factory=dict)
    """The span of an operand that a span of the op needs, where the two differ."""
    blanks: Mapping[Use, int] = field(default_factory=dict)
    """The operands of which only the shape is read, each with its sliced dimension."""
    takes_any_strides: bool = False
    """Whether the kernel honours strides. Some assume the layout that autograd would give them."""
    divisor: int | Use | None = None
    """What the first result's sum is divided by: a count, or another summed result."""
    add_into: Callable[[Piece, Ref], object] | None = None
    """Adds a piece's one result to a total of its own type, without making that result."""
    is_product: bool = False
    """Whether it is a matrix product, which a GPU runs much faster in half precision."""
    has_offsets: bool = False
    """Whether it counts positions along the dimension, which then cannot be a merged one."""

    def size(self, op: Operation) -> int:
        """The size of the sliced dimension, in the results or else in the first operand."""
        for result, dim in zip(op.results, self.results, strict=True):
            if result and isinstance(dim, int):
                return result.sizes[dim]
        operand, dim = next(iter(self.operands.items()))
        return operand.sizes[dim]

    def needed(self, operand: Use, span: range) -> range:
        return self.needs[operand](span) if operand in self.needs else span


Rule = Callable[[Operation], Sequence[Way]]
