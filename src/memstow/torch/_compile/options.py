"""The `options` of `torch.compile(backend="memstow")`, checked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from memstow._errors import ArgumentError
from memstow._sizes import parse_size
from memstow._text import listed, quoted
from memstow.torch._compile import internals

MIN_BUDGET = "min"
EAGER, INDUCTOR = "eager", "inductor"


class Options(NamedTuple):
    budget: int | str | None
    """Bytes, `MIN_BUDGET` or None."""
    cache: bool
    """Whether measurements and schedules are kept in the cache folder for later processes."""
    exact: bool
    """Whether the results must have eager's bits."""
    kernels: str
    """`EAGER` or `INDUCTOR`."""
    freeze: bool
    """Whether Inductor may keep its own copy of the weights of an inference graph."""


def parse_options(given: Mapping[str, Any], mode: str | None) -> Options:
    if mode is not None:
        raise ArgumentError(f"memstow's backend has no modes; got mode={quoted(mode)}")
    if unknown := [name for name in given if name not in Options._fields]:
        raise ArgumentError(
            f"the options of memstow's backend are {listed(Options._fields)}; got {listed(unknown)}"
        )
    cache, exact = _flag(given, "cache", True), _flag(given, "exact", True)
    kernels, freeze = given.get("kernels", EAGER), _flag(given, "freeze", False)
    if not isinstance(kernels, str) or kernels not in (EAGER, INDUCTOR):
        raise ArgumentError(
            f'the option "kernels" must be "{EAGER}" or "{INDUCTOR}"; got {quoted(kernels)}'
        )
    if kernels == INDUCTOR and exact:
        raise ArgumentError(f'"kernels": "{INDUCTOR}" changes rounding, so it needs "exact": False')
    if freeze and kernels != INDUCTOR:
        raise ArgumentError(f'the option "freeze" needs "kernels": "{INDUCTOR}"')
    if kernels == INDUCTOR and "freeze" not in given:
        freeze = internals.is_freezing_asked_for()
    return Options(_parse_budget(given.get("budget")), cache, exact, kernels, freeze)


def _flag(given: Mapping[str, Any], name: str, default: bool) -> bool:
    if not isinstance(value := given.get(name, default), bool):
        raise ArgumentError(f'the option "{name}" must be True or False; got {quoted(value)}')
    return value


def _parse_budget(budget: Any) -> int | str | None:
    if budget is None or (isinstance(budget, str) and budget.strip().lower() == MIN_BUDGET):
        return budget and MIN_BUDGET
    return parse_size(budget, f'a budget other than "{MIN_BUDGET}"')
