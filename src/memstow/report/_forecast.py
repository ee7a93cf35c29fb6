"""Finds what ever lower budgets would cost a logged program. csrc/forecast/ runs fit's policy."""

from typing import NamedTuple

from memstow import _core

# Each budget is this share of the one before.
_RATIO = 0.85
_MOST_SLOWDOWN = 2.0
_KIB, _MIB = 2**10, 2**20


class Point(NamedTuple):
    budget: int
    slowdown: float
    """The time, as a multiple of that without a budget."""
    bytes_read: int = 0
    bytes_written: int = 0
    """These two are for one step, if the program has steps."""


def unit_for(nbytes: int) -> int:
    """Budgets are whole numbers of this, so that a command can give them exactly."""
    return _MIB if nbytes >= 32 * _MIB else _KIB


def forecast(program: _core.LoggedProgram, paces: _core.Paces) -> list[Point]:
    """From the program's own peak down to where ops no longer fit, or it gets very slow."""
    # The program itself pays for some fresh pages.
    usual_seconds = program.run(2 * program.peak_bytes + 64 * _MIB, paces).paging_seconds
    points, steps = [Point(program.peak_bytes, 1.0)], max(program.steps, 1)
    while points[-1].slowdown < _MOST_SLOWDOWN:
        budget = int(points[-1].budget * _RATIO)
        budget -= budget % unit_for(budget)
        outcome = program.run(budget, paces)
        if not (budget and outcome.do_ops_fit and outcome.peak_bytes <= budget):
            break
        seconds = outcome.recomputing_seconds + max(0, outcome.paging_seconds - usual_seconds)
        traffic = outcome.bytes_read // steps, outcome.bytes_written // steps
        points.append(Point(budget, 1 + seconds / program.seconds, *traffic))
    return points
