"""Follows a forward pass: gives each saved tensor a slot, and makes room at each boundary."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from memstow.planning._growth import Forecast
from memstow.torch._fit import routing
from memstow.torch._fit.blocks import ModuleFacts, Role, is_compiled
from memstow.torch._fit.modes import Modes, never_compile
from memstow.torch._fit.replay import Replay, inputs_of, is_weight
from memstow.torch._fit.room import RoomKeeper
from memstow.torch._fit.snapshot import Snapshot
from memstow.torch._fit.tape import Call, Site, Slot, Tape, Tier
from memstow.torch._fit.tensors import (
    exact_copy,
    is_plain,
    span,
    storage_key,
    tensors_in,
    total_bytes,
    version_of,
)
from memstow.torch._fit.variables import Variables

# Smaller tensors are not worth evicting.
_LEAST_EVICTED_BYTES = 512


class Recorder(routing.Follower):
    """Records one call of a fitted model.

    If evictions are expected (`is_tight`), each block gets its trial as soon as it returns, while
    there is room for one. With `allows_runs`, containers can be replayed too.
    """

    def __init__(
        self,
        tape: Tape,
        keeper: RoomKeeper,
        forecast: Forecast,
        device: torch.device,
        *,
        is_tight: bool,
        allows_runs: bool,
    ) -> None:
        self._tape, self._keeper, self._forecast = tape, keeper, forecast
        self._device, self._is_tight, self._allows_runs = device, is_tight, allows_runs
        self.trace = 0
        """A hash of the calls that it has seen."""
        self._root: ModuleFacts | None = None
        self._call: Call | None = None
        self._site: Site | None = None
        self._variables = Variables()
        self._has_loss = False
        self._last_guess = 0
        self._new_modules: list[ModuleFacts] = []
        self._protected: list[tuple[ModuleFacts, Tensor, int]] = []
        self._copies: dict[int, tuple[weakref.ref[Tensor], int, weakref.ref[Slot]]] = {}

    def record(
        self, module: nn.Module, args: Any, kwargs: Any, unpack: Callable[[Slot], Tensor]
    ) -> Any:
        self._root = routing.known_modules[module]
        try:
            with saved_tensors_hooks(self.pack, unpack), routing.handled_by(self):
                return self.call(module, args, kwargs)
        finally:
            # Autograd holds the hooks, and so this object, for as long as the graph lives.
            self._call = self._site = None
            self._variables.clear()

    def pack(self, tensor: Tensor) -> Slot:
        if self._call is None:
            # The model's own hooks saved this, outside its `forward`.
            self._call = self._tape.open_call(ModuleFacts("hooks", Role.CONTAINER, 0), None)
            self._site = Site((self._call.facts, "after"), 0, self._forecast, self._call)
            slot, self._call = self._slot_for(tensor, is_saved=True), None
            return slot
        return self._slot_for(tensor, is_saved=True)

    def follow(
        self, call: routing.ModuleCall, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        facts, parent, keeper = call.facts, self._call, self._keeper
        inputs = inputs_of(args, kwargs)
        input_bytes = total_bytes(inputs, self._device)
        keeper.typical_input_bytes = keeper.typical_input_bytes or input_bytes
        if parent is not None and facts.role is Role.LAYER:
            self._enter((facts, "forward"), input_bytes, _guess_for_layer(call.module, input_bytes))
            with routing.handled_by(routing.INSIDE_BLOCK):
                result = forward(*args, **kwargs)
        else:
            is_block = facts.role is Role.BLOCK
            if is_block:
                keeper.typical_input_bytes = max(keeper.typical_input_bytes, input_bytes)
            # A new block is followed by its trial, which can take as much again.
            guess = (
                max(keeper.largest_block_growth, 4 * input_bytes) * is_block * (1 + facts.is_new)
            )
            self._enter((facts, "forward"), input_bytes, guess, is_block=is_block)
            result = self._record_call(call, forward, args, kwargs, inputs, is_block=is_block)
        output_bytes = total_bytes(tensors_in(result), self._device)
        # What follows may be a loss, which takes a few tensors the size of the output.
        guess = 4 * min(output_bytes, keeper.typical_input_bytes) + (
            0 if self._has_loss else output_bytes
        )
        self._enter((facts, "after"), output_bytes, guess)
        return result

    def before_loss(self, growth: int) -> None:
        """The loss by rows keeps its own tensor, so a replay must not reach it."""
        self.mark_unrepeatable(blocks_too=False)
        self._has_loss = True
        self._keeper.expect(growth)

    def after_loss(self) -> None:
        assert self._root is not None
        self._enter((self._root, "after the loss" if self._call else "after an outside loss"), 0, 0)

    def before_backward(self) -> None:
        """The backward pass begins with the part of the graph that was made outside the model."""
        key = self._root, "outside", "backward"
        self._keeper.reach(key, self._forecast, 0, self._last_guess, is_outside=True)

    def mark_unrepeatable(self, *, blocks_too: bool) -> None:
        """Notes that the forward pass is about to do something that a replay must not reach."""
        for call in self._call.lineage() if self._call else ():
            if blocks_too or call.facts.role is not Role.BLOCK:
                call.end_index = min(call.end_index, self._tape.slot_count)

    def end_probation(self) -> None:
        """Call this at the end of the pass. Its modules then no longer get the extra checks."""
        for facts, watch, version in self._protected:
            facts.copies_inputs |= version_of(watch) != version
        for facts in self._new_modules:
            facts.is_new = facts.failures == 1
        self._protected, self._new_modules = [], []

    def _enter(
        self, key: tuple[ModuleFacts, str], input_bytes: int, guess: int, *, is_block: bool = False
    ) -> None:
        call = self._call
        self.trace, self._last_guess = hash((self.trace, key)), guess
        self._keeper.reach(
            key,
            self._forecast,
            input_bytes,
            guess,
            is_block=is_block,
            is_outside=call is None and key[1] != "forward",
            is_repeatable=call is not None and bool(call.replay or is_block) and not self._has_loss,
        )
        if call is not None:
            self._site = Site(key, input_bytes, self._forecast, call)

    def _record_call(
        self,
        module_call: routing.ModuleCall,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        *,
        is_block: bool,
    ) -> Any:
        module, facts, includes_hooks = module_call
        parent = self._call
        slots = [self._slot_for(tensor, is_saved=False) for tensor in inputs]
        call = self._tape.open_call(facts, parent)
        is_container = facts.role is Role.CONTAINER and not is_compiled(module)
        if facts.is_replayable and (is_block or (is_container and self._allows_runs)):
            arguments = args, kwargs
            snapshot = Snapshot(
                module,
                arguments,
                inputs,
                self._variables,
                with_own_hooks=includes_hooks,
                thorough=facts.is_new,
            )
            call.replay = Replay(module, forward, snapshot, Modes(self._device), inputs, slots)
            if not is_block:
                # A container's replay comes late, when such weights would have been updated.
                is_safe = not snapshot.has_weights_that_step_in_backward()
                call.set_tier(Tier.RUN if is_safe else Tier.KEPT)
        if facts.is_new:
            self._new_modules.append(facts)
        self._call = call
        self._site = Site(
            (facts, "forward"), total_bytes(inputs, self._device), self._forecast, call
        )
        try:
            with routing.handled_by(self if is_container else routing.INSIDE_BLOCK):
                result = forward(*args, **kwargs)
        except BaseException:
            call.set_tier(Tier.KEPT)
            raise
        finally:
            self._call, call.is_open = parent, False
        if (replay := call.replay) is not None:
            self._finish(call, replay, inputs, is_block=is_block)
        return result

    def _finish(self, call: Call, replay: Replay, inputs: list[Tensor], *, is_block: bool) -> None:
        facts = call.facts
        reason = replay.obstacle()
        replay.finish()
        if reason:
            facts.refuse(reason)
        if reason or not (call.held_bytes or call.evicted_bytes):
            call.set_tier(Tier.KEPT)
            return
        call.slot_count = self._tape.slot_count - call.first_index
        if is_block:
            if self._is_tight and not self._keeper.try_out(call):
                return
            call.set_tier(Tier.BLOCK)
        if facts.is_new or facts.copies_inputs:
            for tensor, slot in zip(inputs, replay.inputs, strict=True):
                self._protect(tensor, slot, call)

    def _protect(self, tensor: Tensor, slot: Slot, call: Call) -> None:
        """Gives an input's slot a copy, in case the program writes to the input later.

        An input that autograd saved needs none, since autograd would refuse that write itself.
        """
        activation = self._tape.by_storage.get(storage_key(tensor))
        is_sparse_view = span(tensor) > 2 * tensor.numel()
        if (activation and activation.is_saved) or slot.tensor is not slot.watch or is_sparse_view:
            return
        original, version, holder = self._copies.get(id(tensor), (None, None, None))
        earlier = holder() if original and holder and original() is tensor else None
        if earlier is not None and earlier.tensor is not None and version == version_of(tensor):
            copy = earlier.tensor.detach()
        else:
            copy = exact_copy(tensor)
            self._copies[id(tensor)] = weakref.ref(tensor), version_of(tensor), weakref.ref(slot)
        if slot.activation is not None:
            slot.activation.slots.remove(weakref.ref(slot))
            slot.activation = None
        slot.hold(copy)
        if call.parent is not None:
            self._attach(slot, copy, call.parent, is_saved=False)
        self._protected.append((call.facts, slot.watch, slot.version))

    def _slot_for(self, tensor: Tensor, *, is_saved: bool) -> Slot:
        tape, call = self._tape, self._call
        slot = Slot(tensor, tape.slot_count, self._site if is_saved else None)
        tape.slot_count += 1
        # A leaf that is being trained lives on in any case.
        is_trained = tensor.grad_fn is None and tensor.requires_grad
        if call is not None and not is_trained and is_plain(tensor) and not is_weight(tensor):
            self._attach(slot, tensor, call, is_saved=is_saved)
        return slot

    def _attach(self, slot: Slot, tensor: Tensor, call: Call, *, is_saved: bool) -> None:
        storage = tensor.untyped_storage()
        key, nbytes = storage._cdata, storage.nbytes()
        is_state = call.replay is not None and key in call.replay.snapshot.storages
        if nbytes >= _LEAST_EVICTED_BYTES and tensor.device == self._device and not is_state:
            self._tape.attach(slot, key, nbytes, call, is_saved=is_saved)


def _guess_for_layer(layer: nn.Module, input_bytes: int) -> int:
    """A layer that has not been measured is expected to make a result as wide as its weight."""
    weight = layer._parameters.get("weight")
    if weight is None or nn.parameter.is_lazy(weight) or weight.dim() < 2:
        return 2 * input_bytes
    # An embedding's weight has a row for each token, and its input is indices of eight bytes.
    is_lookup = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    widening = weight.shape[1] / 2 if is_lookup else weight.shape[0] / max(weight.shape[1], 1)
    return int(input_bytes * (1 + widening))


never_compile(Recorder.pack)
