"""Works out symbolic sizes, such as "past + 1" or sympy's "Mul(Integer(4), Symbol('s0'))".

The text is parsed and never run. Whole numbers are exact, and what the program computes in floating
point is computed so here, since it may round the other way.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from memstow._errors import FormatError
from memstow._text import quoted

_MOST_CHARACTERS = 20_000
_MOST_BITS = 256
_MOST_LISTED = 50


Number = Fraction | float


def _power(base: Number, exponent: Number) -> Number:
    if exponent != int(exponent) or abs(int(exponent)) > _MOST_BITS:
        raise ValueError
    return base ** int(exponent)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": max,
    "Min": min,
    "Abs": abs,
    "CeilDiv": lambda a, b: -(-a // b),
    "ModularIndexing": lambda a, b, c: a // b % c,
    **dict.fromkeys(("Integer", "Identity"), operator.pos),
    **dict.fromkeys(("Float", "ToFloat"), float),
    **dict.fromkeys(("Pow", "PowByNatural"), _power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    "Rational": operator.truediv,
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: float(a / b)),
    "FloatPow": math.pow,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    "RoundToInt": round,
    "TruncToFloat": lambda a: float(math.trunc(a)),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    "TruncToInt": math.trunc,
}


class Dimensions:
    """Evaluates sizes from the user's dimension values, and notes which were used or missing."""

    def __init__(self, given: Mapping[str, int]) -> None:
        self._given = given
        self._results: dict[str, int | None] = {}
        self.used: dict[str, int] = {}
        self.missing: dict[str, str] = {}
        """For each name with no value, where it was first needed."""

    def is_given(self, name: str) -> bool:
        return name in self._given

    def assume(self, defaults: Mapping[str, int]) -> None:
        """Sets values for those of these names that the user gave none."""
        self._given = {**defaults, **self._given}

    def named(self, name: str, place: str) -> int | None:
        if name in self._given:
            self.used[name] = self._given[name]
        else:
            self.missing.setdefault(name, place)
        return self._given.get(name)

    def evaluate(self, text: str, place: str) -> int | None:
        """The value of an expression, or None if a name in it has no value.

        Text that is not an expression is taken as one name.
        """
        if text in self._given:
            return self.named(text, place)
        if text not in self._results:
            self._results[text] = self._evaluate(text, place)
        return self._results[text]

    def require_all(self, problems: Sequence[str] = ()) -> None:
        """Raises one error for all the missing dimensions, and any other problems."""
        if self.missing:
            names = list(self.missing.items())[:_MOST_LISTED]
            problems = [
                "these dimensions need values (--dim NAME=N): "
                + ", ".join(f"{quoted(name)} ({place})" for name, place in names),
                *problems,
            ]
        if problems:
            raise FormatError("; ".join(problems[:_MOST_LISTED]))

    def _evaluate(self, text: str, place: str) -> int | None:
        absent: list[str] = []
        try:
            if len(text) > _MOST_CHARACTERS:
                raise ValueError
            value = self._value(ast.parse(text, mode="eval").body, absent)
        except (
            SyntaxError,
            ValueError,
            TypeError,
            KeyError,
            ArithmeticError,
            RecursionError,
            MemoryError,
        ):
            value = None
        if value is not None and not absent and value == int(value):
            return int(value)
        for name in absent or [text]:
            self.missing.setdefault(name, place)
        return None

    def _value(self, node: ast.expr, absent: list[str]) -> Number:
        match node:
            case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                if name not in self._given:
                    absent.append(name)
                    return Fraction(1)  # goes on, to find the other names too
                result: Any = self.named(name, "")
            case ast.Constant(int(number)):
                result = number
            case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
                result = float(digits)
            case ast.UnaryOp(ast.USub(), operand):
                result = -self._value(operand, absent)
            case ast.BinOp(left, op, right):
                result = _OPERATORS[type(op)](self._value(left, absent), self._value(right, absent))
            case ast.Call(ast.Name(function), arguments):
                result = _FUNCTIONS[function](*(self._value(a, absent) for a in arguments))
            case _:
                raise ValueError
        value = Fraction(result)
        if max(value.numerator.bit_length(), value.denominator.bit_length()) > _MOST_BITS:
            raise OverflowError
        return result if isinstance(result, float) else value
