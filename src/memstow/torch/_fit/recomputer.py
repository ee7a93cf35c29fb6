"""Evicts activations once a trial has shown that they can be recomputed, and brings them back."""

import time
from collections import Counter
from typing import NoReturn

import torch
from torch import Tensor

from memstow._errors import RecomputeError
from memstow.planning._eviction import Candidate, refill_count
from memstow.torch._device import TorchDevice
from memstow.torch._fit.blocks import ModuleFacts, Role
from memstow.torch._fit.fingerprints import can_sample, same_bits, samples_differ, samples_of
from memstow.torch._fit.replay import Replay, Visitor
from memstow.torch._fit.tape import Activation, Call, Slot, Tape, Tier, layout_of
from memstow.torch._fit.tensors import exact_copy, is_plain, storage_key

# Each replay of a container brings back at least this share of its activations, so a step replays
# it at most eight times.
_LEAST_WINDOW = 1 / 8
# Timing a GPU makes the program wait for it, so only a module's first replays are timed there.
_TIMED_REPLAYS = 2


class Recomputer:
    def __init__(self, tape: Tape, device: TorchDevice) -> None:
        self._tape, self._device = tape, device
        self._checks: list[tuple[ModuleFacts, Tensor]] = []
        self.may_try_runs = True
        """Whether there is room now for the trial of a container."""
        self.counts: Counter[str] = Counter()
        """The replays of each module in this step."""
        self.seconds = 0.0
        """The time that they took."""
        self.seconds_per_byte = 1e-9
        """The recent cost of recomputing blocks."""

    def candidates(self, tier: Tier) -> tuple[list[Call], list[Candidate]]:
        """The calls of a tier that hold activations, oldest first, and what evicting each costs."""
        site = self._tape.site
        calls = [
            call for call in self._tape.calls.values() if call.tier is tier and call.held_bytes
        ]
        if tier is Tier.BLOCK and site is not None:
            calls = [call for call in calls if call is not site.call]
        return calls, [Candidate(call.held_bytes, self._cost(call)) for call in calls]

    def _cost(self, call: Call) -> float:
        if call.first_index > self._tape.position:
            # The backward pass has been here, and `retain_graph` kept the tensors.
            return 0
        if call.tier is Tier.BLOCK:
            return call.facts.seconds_per_byte
        # A replay runs from the container's start, and its time goes with the number of slots.
        held = [each for each in call.activations() if each.is_held]
        return (held[-1].index - call.first_index + 1) / call.held_bytes if held else 0

    def evict(self, call: Call, nbytes: int) -> None:
        """Evicts all of a block's activations, or at least `nbytes` of a container's oldest."""
        position = self._tape.position
        chosen = [
            each
            for each in call.activations()
            if each.is_held
            and not call.window_start <= each.index <= position
            and not each.is_used_elsewhere()
            and all(slot.index < call.end_index for slot in each.live_slots())
        ]
        if call.tier is Tier.RUN:
            chosen = self._oldest(call, chosen, nbytes)
        if not chosen or not self.verify(call, chosen if call.tier is Tier.RUN else None):
            return
        self._take_samples(chosen)
        for activation in chosen:
            self._tape.evict(activation)

    def _oldest(self, call: Call, held: list[Activation], nbytes: int) -> list[Activation]:
        """Chooses what to evict from a container. What backward has finished with goes first."""
        held.sort(key=lambda each: each.index <= self._tape.position)
        chosen, total = [], 0
        for activation in held:
            if total >= nbytes:
                break
            chosen.append(activation)
            total += activation.nbytes
        if not chosen or not self.needs_trial(call, chosen):
            return chosen
        # A trial replays the container from its start, so each one must cover much more.
        is_enough = sum(each.nbytes for each in held) >= call.evicted_bytes * _LEAST_WINDOW
        return (
            held
            if is_enough and self.may_try_runs
            else [each for each in chosen if not self.needs_trial(call, [each])]
        )

    def needs_trial(self, call: Call, chosen: list[Activation] | None = None) -> bool:
        """Whether no call like this one has been replayed as far as `chosen`, or else its end."""
        assert call.replay is not None
        if chosen is not None:
            return max(_slots_of(chosen)) - call.first_index >= call.facts.verified_saves
        return (call.slot_count, call.replay.modes.autocast) not in call.facts.verified

    def verify(self, call: Call, chosen: list[Activation] | None = None) -> bool:
        """Whether a replay can bring back these activations, or else all of the call's.

        A call that fails its trial is kept from then on.
        """
        if (replay := call.replay) is None:
            return False
        reason = replay.obstacle()
        if reason is None and self.needs_trial(call, chosen):
            has_inputs = all(slot.tensor is not None for slot in replay.inputs)
            if not (has_inputs and replay.snapshot.weights_are_present()):
                return False
            reason = self._try_out(call, replay, chosen or call.activations())
        if reason:
            call.facts.refuse(reason)
            call.set_tier(Tier.KEPT)
        else:
            call.facts.kept_because = None
        return reason is None

    def _try_out(self, call: Call, replay: Replay, chosen: list[Activation]) -> str | None:
        """Replays a call and compares every bit. Returns what went wrong, if anything did."""
        facts = call.facts
        slots = {i: slot for i, slot in _slots_of(chosen).items() if i < call.end_index}
        if not slots:
            return "it runs a backward pass of its own"
        differences = []

        def compare(slot: Slot, tensor: Tensor) -> None:
            held = slot.tensor
            is_alike = (
                held is not None and is_plain(tensor) and layout_of(held) == layout_of(tensor)
            )
            differences.append(not (held is not None and is_alike and same_bits(held, tensor)))

        values = [slot.tensor for slot in replay.inputs if slot.tensor is not None]
        try:
            is_complete = self._run(
                call, replay, values, slots, compare, sum(each.nbytes for each in chosen)
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"it raised {type(error).__name__} when it was called again"
        if not is_complete or any(differences):
            return "it gave a different result when it was called again"
        if call.tier is Tier.RUN:
            facts.verified_saves = max(slots) - call.first_index + 1
        else:
            facts.verified.add((call.slot_count, replay.modes.autocast))
        return None

    def _take_samples(self, activations: list[Activation]) -> None:
        """Notes a few values of each, to catch a replay that differs although its trial did not."""
        firsts = [(each, each.live_slots()[-1]) for each in activations if each.sample is None]
        found = [(each, slot, slot.tensor) for each, slot in firsts if slot.tensor is not None]
        found = [entry for entry in found if can_sample(entry[2])]
        samples = samples_of([tensor for _, _, tensor in found])
        for (activation, slot, _), sample in zip(found, samples, strict=True):
            activation.sample = slot.index, sample

    def window(self, needed: Activation, room: int) -> list[Activation]:
        """The evicted activations to bring back together with one that is needed now."""
        call = needed.owner
        evicted = [each for each in reversed(call.activations()) if not each.is_held]
        if call.facts.role is Role.BLOCK:
            return evicted
        upcoming = evicted[evicted.index(needed) :]
        sizes = [each.nbytes for each in upcoming]
        call.peak_evicted_bytes = max(call.peak_evicted_bytes, call.evicted_bytes)
        least_bytes = int(call.peak_evicted_bytes * _LEAST_WINDOW)
        call.window_start = upcoming[refill_count(sizes, 0, least_bytes) - 1].index
        return upcoming[: refill_count(sizes, room, least_bytes)]

    def refill(self, activations: list[Activation], inputs: list[Tensor]) -> None:
        """Recomputes evicted activations, all of which one call owns, from that call's inputs."""
        call = activations[0].owner
        replay, facts, slots = call.replay, call.facts, _slots_of(activations)
        assert replay is not None
        if replay.snapshot.weights_were_written():
            _fail(
                facts,
                "one of its parameters, buffers or attributes was modified by an inplace operation",
            )
        if not replay.snapshot.weights_are_present():
            _fail(facts, "its parameters have been freed")
        made: dict[int, Tensor] = {}

        def keep(slot: Slot, tensor: Tensor) -> None:
            if layout_of(tensor) != slot.layout:
                _fail(facts, "it made a tensor of another shape or type")
            # The program wrote to this input after the block had read it, and so will the replay.
            made[slot.index] = exact_copy(tensor) if slot.was_written() else tensor.detach()

        nbytes = sum(each.nbytes for each in activations)
        if not self._run(call, replay, inputs, slots, keep, nbytes):
            _fail(facts, "it saved fewer tensors")
        self.counts[facts.name] += 1
        samples = [each.sample for each in activations if each.sample and each.sample[0] in made]
        if samples:
            actual = samples_of([made[index] for index, _ in samples])
            exact = self._device.is_deterministic
            self._checks.append(
                (facts, samples_differ([s for _, s in samples], actual, exact=exact))
            )
        for index, tensor in made.items():
            slots[index].hold(tensor)
        for activation in activations:
            activation.key = storage_key(made[activation.live_slots()[0].index])
            activation.change(is_held=True, is_saved=activation.is_saved, owner=call)

    def check_replays(self) -> None:
        """Raises `RecomputeError` if any replay since the last check made other values."""
        checks, self._checks = self._checks, []
        if checks:
            outcomes = torch.stack([differs for _, differs in checks]).tolist()
            for (facts, _), differs in zip(checks, outcomes, strict=True):
                if differs:
                    _fail(facts, "it gave other values than in the forward pass")

    def _run(
        self,
        call: Call,
        replay: Replay,
        values: list[Tensor],
        slots: dict[int, Slot],
        visit: Visitor,
        nbytes: int,
    ) -> bool:
        facts = call.facts
        if any(slot.was_written() and slot.tensor is slot.watch for slot in replay.inputs):
            facts.copies_inputs = True
            _fail(facts, "one of its inputs was modified by an inplace operation", keep=False)
        is_timed = not self._device.is_asynchronous or facts.timed_replays < _TIMED_REPLAYS
        if is_timed:
            self._device.synchronize()
        start = time.perf_counter()
        is_complete = replay.run(values, call.first_index, slots, visit, role=facts.role)
        if is_timed:
            self._device.synchronize()
            facts.seconds_per_byte = (time.perf_counter() - start) / nbytes
            facts.timed_replays += 1
        self.seconds += facts.seconds_per_byte * nbytes
        if facts.role is Role.BLOCK:
            self.seconds_per_byte += (facts.seconds_per_byte - self.seconds_per_byte) / 8
        return is_complete


def _slots_of(activations: list[Activation]) -> dict[int, Slot]:
    return {slot.index: slot for activation in activations for slot in activation.live_slots()}


def _fail(facts: ModuleFacts, reason: str, *, keep: bool = True) -> NoReturn:
    if keep:
        facts.refuse(reason, for_good=True)
    raise RecomputeError(
        f"memstow.fit could not recompute {facts.name} for the backward pass: {reason}. Zero the "
        "gradients and run the step again: fit now allows for this."
    )
