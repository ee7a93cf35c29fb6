"""Runs a module's call again, to recompute the tensors that it saved for backward."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from memstow.torch._fit import routing
from memstow.torch._fit.blocks import Role, is_compiled
from memstow.torch._fit.modes import Modes, collective_count, never_compile
from memstow.torch._fit.snapshot import Snapshot, stand_in_for
from memstow.torch._fit.tape import Slot
from memstow.torch._fit.tensors import is_plain, tensors_in

Visitor = Callable[[Slot, Tensor], None]


def inputs_of(args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors among a call's arguments that get a slot. Parameters and the like need none."""
    unique = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
    return [each for each in unique.values() if is_plain(each) and not is_weight(each)]


def is_weight(tensor: Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, nn.Parameter)


class _Finished(BaseException):
    """Ends a replay once it has made all that is wanted. `except Exception` does not catch it."""


class Replay:
    """All that is needed to repeat one call, apart from the values of its inputs."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        snapshot: Snapshot,
        modes: Modes,
        inputs: list[Tensor],
        slots: list[Slot],
    ) -> None:
        self._module, self._forward = module, forward
        self.snapshot = snapshot
        self.modes = modes
        self.inputs = slots
        self._input_facts = [(vars(each).copy(), each.requires_grad) for each in inputs]
        self._collective_count = collective_count()
        self._is_finished = False
        self.read_in_forward: set[int] = set()
        """The slots that the call itself reads, as it does if it calls `torch.autograd.grad`."""

    def obstacle(self) -> str | None:
        """Why the call, as far as it has run, must not be repeated. None if it may be."""
        if self.snapshot.obstacle:
            return self.snapshot.obstacle
        if any(slot.was_written() and slot.tensor is slot.watch for slot in self.inputs):
            return "it writes to its input"
        if self._is_finished:
            return None
        if collective_count() != self._collective_count:
            return "it communicates with other devices"
        if self.snapshot.was_written():
            return "it writes to a parameter, a large buffer or a cache, or adds a hook"
        return None

    def finish(self) -> None:
        """Call this when the module has returned."""
        self.snapshot.finish()
        self._is_finished = True

    def run(
        self,
        values: list[Tensor],
        first_index: int,
        wanted: Mapping[int, Slot],
        visit: Visitor,
        *,
        role: Role,
    ) -> bool:
        """Repeats the call on inputs with these values, and gives `visit` each wanted tensor.

        It returns whether the call got as far as the last of them.
        """
        follower = _Follower(first_index, wanted, visit, self.read_in_forward)
        handler = follower if role is Role.CONTAINER else routing.INSIDE_BLOCK
        # The cache decides the order in which a backward pass inside the call sums gradients, and
        # compiled code would be traced again if the setting changed.
        needs_cache = bool(self.read_in_forward) or any(map(is_compiled, self._module.modules()))
        with self.modes.restored(needs_cast_cache=needs_cache):
            inputs = [
                stand_in_for(tensor, attributes, requires_grad=requires_grad)
                for tensor, (attributes, requires_grad) in zip(
                    values, self._input_facts, strict=True
                )
            ]
            with (
                self.snapshot.restored(inputs) as (args, kwargs),
                routing.handled_by(handler),
                saved_tensors_hooks(follower.pack, _unpack),
                contextlib.suppress(_Finished),
            ):
                self._forward(*args, **kwargs)
        return follower.is_done


class _Follower(routing.Follower):
    """Numbers the tensors of a replay as the recorder numbered those of the forward pass."""

    def __init__(
        self, first_index: int, wanted: Mapping[int, Slot], visit: Visitor, read: set[int]
    ) -> None:
        self._index, self._last_index = first_index, max(wanted)
        self._wanted, self._visit, self._read = wanted, visit, read

    @property
    def is_done(self) -> bool:
        return self._index > self._last_index

    def pack(self, tensor: Tensor) -> Tensor | None:
        index = self._index
        self._index += 1
        if (slot := self._wanted.get(index)) is not None:
            self._visit(slot, tensor)
        if self.is_done:
            raise _Finished
        return tensor.detach() if index in self._read else None

    def follow(
        self, call: routing.ModuleCall, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if call.facts.role is not Role.LAYER:
            for tensor in inputs_of(args, kwargs):
                self.pack(tensor)
        with routing.handled_by(
            self if call.facts.role is Role.CONTAINER else routing.INSIDE_BLOCK
        ):
            return forward(*args, **kwargs)


def _unpack(tensor: Any) -> Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise RuntimeError("a tensor that escaped from a recomputed block has no gradient")
    return tensor


never_compile(_Follower.pack)
never_compile(_unpack)
