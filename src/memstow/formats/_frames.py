"""What the call stacks in a memory snapshot say of each block: its source line and its category."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from memstow._categories import (
    ACTIVATIONS,
    BACKWARD,
    FORWARD,
    GRADIENTS,
    OTHER,
    OUTSIDE,
    STATE,
    TEMPORARIES,
    UPDATE,
    WEIGHTS,
)
from memstow._text import is_library, words
from memstow.formats._recording import Entry

_FRAMES_SEARCHED = 200
_LOADING = "loading"
_LOADERS = words("_apply from_pretrained load_state_dict")
_CALLS = words("_call_impl forward")


def _frames(record: Mapping[str, Any]) -> Iterator[tuple[str, int, str]]:
    """Each frame's file, line and function, the innermost first."""
    frames = record.get("frames")
    for frame in frames[:_FRAMES_SEARCHED] if isinstance(frames, list) else ():
        match frame:
            case {"filename": str(file), "line": int(line)}:
                name = frame.get("name")
                yield file[-400:], line % 2**32, name[:200] if isinstance(name, str) else ""


def origin_of(record: Mapping[str, Any]) -> str:
    """The innermost Python line of the user's own, or else outside PyTorch, or else inside it."""
    best, origin = 0, ""
    for file, line, _ in _frames(record):
        rank = file.endswith(".py") and 1 + ("/torch/" not in file) * (1 + (not is_library(file)))
        if rank > best:
            best, origin = rank, f"{file[-200:].rpartition('/')[2]}:{line}"
            if best == 3:
                break
    return origin


def _activity(record: Mapping[str, Any]) -> str:
    """A phase, or `_LOADING`."""
    frames = list(_frames(record))
    python = [(file, name) for file, _, name in frames if file.endswith(".py")]
    is_backward = any(
        "autograd::Engine" in name or name == "_engine_run_backward" for *_, name in frames
    )
    # A GPU's backward pass runs on a thread that Python does not know.
    if is_backward or (not python and isinstance(record.get("frames"), list)):
        return BACKWARD
    for file, name in python:
        if name in _CALLS:
            return FORWARD
        if "/optim/" in file or ("optim" in file.rpartition("/")[2] and name == "step"):
            return UPDATE
        if name in _LOADERS or (name == "__init__" and "/nn/modules/" in file):
            return _LOADING
    return OUTSIDE


def categories_of(entries: Sequence[Entry]) -> tuple[list[str], list[tuple[int, str]]]:
    """Each block's category, and the times at which the phase changes. Empty if no stack tells."""
    activities = [_activity(entry.allocation) for entry in entries]
    if not any(
        file.endswith(".py") for entry in entries for file, _, _ in _frames(entry.allocation)
    ):
        return [], []
    phases: list[tuple[int, str]] = []
    for time, activity in sorted(
        (e.lower, a) for e, a in zip(entries, activities, strict=True) if e.lower
    ):
        phase = OUTSIDE if activity == _LOADING else activity
        if phase != (phases[-1][1] if phases else OUTSIDE):
            phases.append((time, phase))
    starts = [time for time, _ in phases]

    def category(entry: Entry, activity: str) -> str:
        # The phases that begin while it is live.
        first, end = bisect_left(starts, entry.lower + 1), bisect_left(starts, entry.upper)
        later = {phase for _, phase in phases[first : min(end, first + 8)]}
        if activity == UPDATE:
            return STATE if FORWARD in later or not entry.free else TEMPORARIES
        if activity == BACKWARD and entry.lower:
            return GRADIENTS if later or not entry.free else TEMPORARIES
        if activity == OUTSIDE:
            return ACTIVATIONS if later == {BACKWARD} and entry.free else OTHER
        return {_LOADING: WEIGHTS, FORWARD: ACTIVATIONS}.get(activity, OTHER)

    return [*map(category, entries, activities)], phases
