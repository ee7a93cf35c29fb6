"""Turns a prediction into a command that the user can paste."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from memstow.report._prediction import Point

# Advice that saves less than this share of the peak is not given.
_LEAST_SAVING = 0.1
_KIB, _MIB = 2**10, 2**20


class Advice(NamedTuple):
    title: str
    point: Point
    command: str


def advise(points: Sequence[Point], peak_bytes: int, program: Sequence[str]) -> list[Advice]:
    """The least budget, and before it the lowest that costs at most half as much, if that helps."""
    useful = [_rounded(p) for p in points if p.budget <= peak_bytes * (1 - _LEAST_SAVING)]
    if not useful:
        return []
    least = useful[-1]
    cheap = [
        p
        for p in useful
        if p.slowdown - 1 <= (least.slowdown - 1) / 2 and p.budget > 1.1 * least.budget
    ]
    chosen = {"A cheaper saving": cheap[-1]} if cheap else {}
    return [
        Advice(
            title,
            point,
            shlex.join(["memstow", "run", "--budget", _size_word(point.budget), *program]),
        )
        for title, point in (chosen | {"The least": least}).items()
    ]


def _unit(nbytes: int) -> int:
    return _MIB if nbytes >= 64 * _MIB else _KIB


def _rounded(point: Point) -> Point:
    unit = _unit(point.budget)
    return point._replace(budget=-(-point.budget // unit) * unit)


def _size_word(nbytes: int) -> str:
    return f"{nbytes // _MIB}MiB" if _unit(nbytes) == _MIB else f"{nbytes // _KIB}KiB"
