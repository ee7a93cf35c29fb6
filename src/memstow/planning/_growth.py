"""Predicts how far memory will grow in a training step, from the steps that were measured.

A step is cut into stretches, such as one block's forward pass. A stretch's growth is its peak less
the live bytes at its start. Growth hardly depends on what has been evicted, so a frugal step
measures it for all later ones.
"""

import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from memstow.planning._eviction import Peaks

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The name and shape of each input of a model. A flag is a name with an empty shape."""

_MOST_PROFILES = 64


class Estimate(NamedTuple):
    """A prediction of bytes. The two figures differ for shapes larger than those measured."""

    likely: int
    """Memory grows in proportion to the inputs."""
    safe: float
    """Memory grows with their square, as attention's does."""


@dataclass(eq=False)
class Profile:
    """What was measured with one set of input shapes."""

    shapes: Shapes
    stretches: dict[Hashable, tuple[int, int]] = field(default_factory=dict)
    """Each stretch's greatest growth, and the bytes of its module's inputs at the time."""
    peaks: Peaks | None = None
    """From the model's call to the end of the backward pass, above the live bytes at the call."""


class Forecast:
    """Predicts for one call of a model, and records what that call measures in `profile`."""

    def __init__(self, profile: Profile, measured: list[Profile]) -> None:
        self.profile = profile
        self._measured = measured

    def growth(self, stretch: Hashable, input_bytes: int) -> Estimate | None:
        """The growth of a stretch, or None if nothing like it has been measured."""
        for ratio, profile in self._nearest_first():
            if found := profile.stretches.get(stretch):
                growth, measured_bytes = found
                # A module's inputs can outgrow the model's, as an expert's do when tokens favor it.
                return _scaled(growth, max(ratio, input_bytes / max(measured_bytes, 1)))
        return None

    def peaks(self) -> tuple[Estimate, Estimate] | None:
        """The demand and the floor of the whole call, or None if they are unknown."""
        for ratio, profile in self._nearest_first():
            if profile.peaks is not None:
                return _scaled(profile.peaks.demand, ratio), _scaled(profile.peaks.floor, ratio)
        return None

    def note_growth(self, stretch: Hashable, growth: int, input_bytes: int) -> None:
        known = self.profile.stretches
        known[stretch] = max(known.get(stretch, (0, 0)), (growth, input_bytes))

    def note_peaks(self, peaks: Peaks) -> None:
        self.profile.peaks = peaks.at_least(self.profile.peaks or peaks)

    def _nearest_first(self) -> Iterator[tuple[float, Profile]]:
        yield 1.0, self.profile
        yield from self._neighbors

    @functools.cached_property
    def _neighbors(self) -> list[tuple[float, Profile]]:
        """The comparable profiles. The smallest that covers these shapes comes first."""
        ratios = ((size_ratio(self.profile.shapes, each.shapes), each) for each in self._measured)
        comparable = [(ratio, each) for ratio, each in ratios if ratio is not None]
        return sorted(comparable, key=lambda pair: (pair[0], _element_count(pair[1].shapes)))


class Profiles:
    """The profiles of one model. The least recently used are forgotten, apart from the largest."""

    def __init__(self) -> None:
        self._by_shapes: dict[Shapes, Profile] = {}

    def forecast(self, shapes: Shapes) -> Forecast:
        profile = self._by_shapes.pop(shapes, None) or Profile(shapes)
        if len(self._by_shapes) >= _MOST_PROFILES:
            largest = max(self._by_shapes, key=_element_count)
            del self._by_shapes[next(each for each in self._by_shapes if each is not largest)]
        others = list(self._by_shapes.values())
        self._by_shapes[shapes] = profile
        return Forecast(profile, others)


def size_ratio(shapes: Shapes, measured: Shapes) -> float | None:
    """How many times larger than `measured` the inputs are, counting only dimensions that grew.

    The result is None if there is an input that `measured` lacks.
    """
    known = dict(measured)
    ratio = 1.0
    for name, shape in shapes:
        other = known.get(name)
        if other is None or len(other) != len(shape):
            return None
        pairs = zip(shape, other, strict=True)
        ratio = max(ratio, math.prod(max(1.0, new / max(old, 1)) for new, old in pairs))
    return ratio


def _scaled(nbytes: int, ratio: float) -> Estimate:
    return Estimate(int(nbytes * ratio), nbytes * ratio * ratio)


def _element_count(shapes: Shapes) -> int:
    return sum(math.prod(shape) for _, shape in shapes)
