"""A Program's calls at one shape, with named arguments and plain numbers for sizes."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from memstow.torch._compile import internals
from memstow.torch._compile.ir import ops
from memstow.torch._compile.ir.program import Call, Program, Value
from memstow.torch._compile.ir.shapes import Shape


class Spec(NamedTuple):
    """All about a tensor but its values."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def nbytes(self) -> int:
        """The bytes of its elements, each counted once."""
        axes = zip(self.sizes, self.strides, strict=True)
        return math.prod(size for size, stride in axes if stride or not size) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill their storage with no gap and no overlap."""
        return self.has_strides(self.resized(self.sizes).strides)

    def has_strides(self, strides: Sequence[int]) -> bool:
        axes = zip(self.sizes, self.strides, strides, strict=True)
        return all(size == 1 or own == other for size, own, other in axes)

    def resized(self, sizes: Sequence[int]) -> "Spec":
        """A dense tensor of these sizes, with its dimensions in the same order in memory."""
        strides, step = [0] * len(sizes), 1
        for dim in sorted(range(len(sizes)), key=lambda dim: (self.strides[dim], -dim)):
            strides[dim], step = step, step * sizes[dim]
        return self._replace(sizes=tuple(sizes), strides=tuple(strides))

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=self.device)


@dataclass(eq=False, slots=True)
class Use:
    """One place where a call takes or returns a tensor. `x @ x` has two uses of `x`."""

    value: Value
    spec: Spec

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.spec.sizes

    @property
    def rank(self) -> int:
        return len(self.spec.sizes)


@dataclass(eq=False)
class Operation:
    """A kernel or a view. Indexing it by an argument's name gives that argument, or its default."""

    target: Any
    arguments: dict[str, Any]
    """The arguments that were given, with a Use for each tensor."""
    positional_count: int
    results: list[Use | None]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name] if name in self.arguments else _defaults(self.target).get(name)

    @functools.cached_property
    def name(self) -> str:
        name: str = self.target.__name__.partition(".")[0]
        return name

    @functools.cached_property
    def operands(self) -> list[Use]:
        return [each for each in ops.leaves([*self.arguments.values()]) if isinstance(each, Use)]

    @property
    def result(self) -> Use:
        """The first result that is a tensor."""
        return next(each for each in self.results if each)

    def with_operands(self, replace: Callable[[Use], Any]) -> dict[str, Any]:
        """The arguments, with each tensor replaced."""

        def replaced(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return [*map(replaced, item)]
            return replace(item) if isinstance(item, Use) else item

        return {name: replaced(item) for name, item in self.arguments.items()}

    def split(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Divides named arguments into those that are passed by position, and the rest."""
        items = list(arguments.items())
        count = self.positional_count
        return [item for _, item in items[:count]], dict(items[count:])


class _NotKnownError(Exception):
    """An argument is a number or an object that exists only while the program runs."""


class SizedProgram:
    def __init__(self, program: Program, shape: Shape) -> None:
        self.program, self.shape = program, shape
        self._specs: dict[Value, Spec] = {}

    def spec(self, value: Value) -> Spec:
        if value not in self._specs:
            layout = value.layout
            assert layout is not None
            sizes, strides = (tuple(map(self.shape, part)) for part in layout[1:3])
            self._specs[value] = Spec(sizes, strides, layout.dtype, layout.device)
        return self._specs[value]

    def operation(self, call: Call, results: Sequence[Value]) -> Operation | None:
        """None if the call is not of a traced op, or if shapes do not decide its arguments."""
        if call.target is None or not self.program.symbols.are_exact:
            return None
        count = len(call.operands) - len(call.keywords)
        try:
            given = [*map(self.argument, call.operands)]
        except _NotKnownError:
            return None
        names = [*list(_defaults(call.target))[:count], *call.keywords]
        made = [Use(value, self.spec(value)) if value.layout else None for value in results]
        return Operation(call.target, dict(zip(names, given, strict=True)), count, made)

    def argument(self, value: Value) -> Any:
        if value.layout is not None:
            return Use(value, self.spec(value))
        if value.is_constant:
            constant = self.program.memory[value.slot]
            if not isinstance(constant, torch.Tensor):
                return constant
        elif isinstance(value.description, int | sympy.Expr):
            return self.shape(value.description)
        elif value.recipe and value.recipe.target is list:
            return [*map(self.argument, value.recipe.operands)]
        raise _NotKnownError


@functools.cache
def _defaults(target: Any) -> dict[str, Any]:
    """Each argument's name, in order, with its default or None."""
    if isinstance(target, internals.OpOverload):
        return internals.default_arguments(target)
    return dict.fromkeys(inspect.signature(target).parameters)
