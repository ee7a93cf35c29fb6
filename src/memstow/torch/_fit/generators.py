"""Rewinds random number generators for a replay, and puts them back afterwards.

Small NumPy arrays are treated the same way, since they too are changed in place.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

_MOST_ARRAY_BYTES = 256 * 2**10


class _State(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    value: Any

    def has_moved(self) -> bool:
        now = self.read()
        return not torch.equal(now, self.value) if torch.is_tensor(now) else bool(now != self.value)


class Generators:
    """The states that some generators had before a module's call, the global ones included."""

    def __init__(self) -> None:
        self._states: dict[int, _State] = {}
        self._is_finished = False
        self.is_reseeded = False
        """Whether the call may set a generator's state, and so use one that ends where it began."""
        self.add(torch.default_generator)
        self.add(random._inst)
        if numpy_random := sys.modules.get("numpy.random"):
            self.add(numpy_random.mtrand._rand)

    def add(self, value: Any) -> bool:
        """Records the state of `value` if it is a generator, and says whether it is."""
        if id(value) in self._states:
            return True
        if (access := _access(value)) is None:
            return False
        self._states[id(value)] = _State(*access, access[0]())
        return True

    def finish(self) -> None:
        """Forgets the generators that the call did not use, which other threads may be using."""
        self._states = {key: state for key, state in self._states.items() if self._is_used(state)}
        self._is_finished = True

    def _is_used(self, state: _State) -> bool:
        return self.is_reseeded or state.has_moved()

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        used = [
            state for state in self._states.values() if self._is_finished or self._is_used(state)
        ]
        present = [state.read() for state in used]
        try:
            for state in used:
                state.write(state.value)
            yield
        finally:
            for state, value in zip(used, present, strict=True):
                state.write(value)


def _access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """The functions that read and write a generator's state. NumPy's is pickled to compare it."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    numpy: Any = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray and value.flags.writeable:
        is_small = value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject
        return (
            (
                value.tobytes,
                lambda state: numpy.copyto(value, numpy.ndarray(value.shape, value.dtype, state)),
            )
            if is_small
            else None
        )
    if (numpy_random := sys.modules.get("numpy.random")) is None:
        return None
    if isinstance(value, numpy_random.RandomState):
        return (
            lambda: pickle.dumps(value.get_state(legacy=False)),
            lambda state: value.set_state(pickle.loads(state)),
        )
    if isinstance(value, numpy_random.Generator):
        return (
            lambda: pickle.dumps(value.bit_generator.state),
            lambda state: setattr(value.bit_generator, "state", pickle.loads(state)),
        )
    return None
