"""Turns a forecast into commands that the user can paste."""

import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from memstow import _core
from memstow._sizes import format_size
from memstow.planning._trace import Trace
from memstow.report._forecast import Point, forecast, unit_for
from memstow.torch._offload_folders import usual_folders

# Each is the lowest budget whose slowdown is at most this.
_CHOICES = {"A cheap saving": 1.15, "A deeper one": 1.5, "The deepest that is worth it": 2.0}
# A forecast is given only if the log lacks less than this share of the memory.
_MOST_UNSEEN = 0.1


class Choice(NamedTuple):
    title: str
    point: Point
    command: str


class Advice(NamedTuple):
    fallback: str
    """The command that needs no forecast."""
    basis: str
    """What the forecast rests on, or else why there is none."""
    curve: Sequence[Point] = ()
    choices: Sequence[Choice] = ()
    has_steps: bool = False


def advise(program: _core.LoggedProgram | None, trace: Trace, words: Sequence[str]) -> Advice:
    """`words` follow the budget in a command that repeats the run."""

    def command(budget: str) -> str:
        return shlex.join(["memstow", "run", "--budget", budget, *words])

    fallback = command("auto")
    if program is None:
        return Advice(fallback, "that takes a model which runs on the CPU, uncompiled")
    if trace.refused is not None and not program.has_updates:
        return Advice(fallback, "it ran out of memory before its first step was over")
    if program.unseen_bytes >= _MOST_UNSEEN * program.peak_bytes:
        return Advice(fallback, "much of its memory was not made by PyTorch's ops")
    if (paces := _core.measure_paces([*map(os.fsencode, usual_folders())])) is None:
        return Advice(fallback, "no folder on a disk could be tried for offloading")
    _, *lower = curve = forecast(program, paces)
    titles: dict[Point, str] = {}
    for title, most in _CHOICES.items():
        if fitting := [point for point in lower if point.slowdown <= most]:
            titles.setdefault(fitting[-1], title)
    if not titles:
        return Advice(fallback, "no budget well below its peak would run at even half its speed")
    choices = [
        Choice(title, point, command(_word(point.budget))) for point, title in titles.items()
    ]
    part = "the first steps" if program.steps else "the first calls of the model"
    basis = f"{part}, whose peak was {format_size(program.peak_bytes)}"
    return Advice(fallback, basis, curve, choices, bool(program.steps))


def _word(nbytes: int) -> str:
    unit = unit_for(nbytes)
    return f"{nbytes // unit}{'MiB' if unit == 2**20 else 'KiB'}"
