"""Follows a backward pass: makes room as it goes, and brings evicted tensors back when it asks."""

import contextlib
import math
from collections.abc import Iterator

from torch import Tensor

from memstow.torch._fit.blocks import Role
from memstow.torch._fit.modes import never_compile
from memstow.torch._fit.recomputer import Recomputer
from memstow.torch._fit.room import RoomKeeper
from memstow.torch._fit.tape import Site, Slot, Tape
from memstow.torch._fit.tensors import version_of


class Backward:
    def __init__(self, tape: Tape, keeper: RoomKeeper, recomputer: Recomputer) -> None:
        self._tape, self._keeper, self._recomputer = tape, keeper, recomputer
        self._is_inside_forward = False
        self.check_replays = recomputer.check_replays

    def unpack(self, slot: Slot) -> Tensor:
        """Autograd's hook for reading a saved tensor."""
        if slot.was_written():
            # Hooks turn off autograd's own check, so this repeats it, in its words.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {version_of(slot.watch)}; expected version "
                f"{slot.version} instead"
            )
        tape, site, tensor = self._tape, slot.site, slot.tensor
        assert site is not None
        if self._is_inside_forward and site.call.is_open and tensor is not None:
            if site.call.replay is not None:
                site.call.replay.read_in_forward.add(slot.index)
            return tensor.detach()
        tape.position = slot.index
        is_boundary, tape.site = tensor is None or site is not tape.site, site
        while (tensor := slot.tensor) is None:
            self._refill(slot, site)
        # Autograd may keep this very object, while evicting empties the slot's own. A second
        # tensor on the storage also stops it from being evicted as room is made.
        tensor = tensor if slot.activation is None else tensor.detach()
        if is_boundary:
            self._keeper.reach(
                (site.key, "backward"), site.forecast, site.input_bytes, self._guess(site)
            )
        return tensor

    def _guess(self, site: Site) -> int:
        """How far a stretch of the backward pass may grow if it has never been measured."""
        facts, phase = site.key
        measured = site.forecast.growth(site.key, site.input_bytes)
        forward_growth = measured.likely if measured else 0
        if phase != "forward" or facts.role is Role.CONTAINER:
            return 2 * forward_growth + 2 * min(site.input_bytes, self._keeper.typical_input_bytes)
        activations = 2 * site.input_bytes if facts.role is Role.LAYER else forward_growth
        return activations + facts.weight_bytes

    def _refill(self, slot: Slot, site: Site) -> None:
        """Recomputes the activation of an empty slot, and others that the same replay makes."""
        needed, keeper, recomputer = slot.activation, self._keeper, self._recomputer
        assert needed is not None
        assert needed.owner.replay is not None
        call, inputs = needed.owner, []
        for each in needed.owner.replay.inputs:
            while each.tensor is None:
                self._refill(each, site)
            inputs.append(each.tensor.detach())
        if needed.is_held:
            return
        least_bytes = sum(each.nbytes for each in recomputer.window(needed, 0))
        if call.facts.role is Role.BLOCK:
            measured = site.forecast.growth((call.facts, "forward"), 0)
            # This covers the block's backward pass too, when there will be no room for a trial.
            guess = (
                2 * max(least_bytes, measured.likely if measured else 0) + call.facts.weight_bytes
            )
            keeper.reach((call.facts, "replay"), site.forecast, least_bytes, guess, is_block=True)
            room = 0
        else:
            scratch_bytes = max(call.facts.replay_scratch_bytes, keeper.replay_scratch_bytes())
            keeper.expect(least_bytes + scratch_bytes)
            room = keeper.limit() - keeper.live_bytes() - scratch_bytes * 9 // 8
        window = recomputer.window(needed, room)
        recomputer.refill(window, inputs)
        if call.facts.role is not Role.BLOCK:
            window_bytes = sum(each.nbytes for each in window)
            growth = keeper.end_replay(optional_bytes=window_bytes - least_bytes)
            call.facts.replay_scratch_bytes = growth - window_bytes

    @contextlib.contextmanager
    def inside_forward(self) -> Iterator[None]:
        earlier, self._is_inside_forward = self._is_inside_forward, True
        try:
            yield
        finally:
            self._is_inside_forward = earlier
            self.leave()

    def leave(self) -> None:
        """Call this when a backward pass has ended."""
        if self._tape.site is not None:
            self._tape.site, self._tape.position = None, math.inf
            for call in self._tape.calls.values():
                call.window_start = math.inf


never_compile(Backward.unpack)
