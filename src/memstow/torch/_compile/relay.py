"""Hands each gradient over as soon as it is ready, as eager does.

A compiled backward is one autograd node, and returns all gradients at once. Where they are to be
added to `.grad`, that holds a second copy of them all. So each input passes through a *stage*, a
node of its own. The compiled node returns nothing, and each stage runs just enough of the routine:

    loss -> compiled node -> stage 3 -> .grad += | stage 2 -> .grad += | stage 1 -> .grad +=
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memstow.torch._compile import internals
from memstow.torch._compile.routine import Instruction, Routine, run


class _Suspended:
    def __init__(self, routine: Routine, memory: list[Any]) -> None:
        self._remaining = iter(routine.instructions)
        self._memory = memory

    def take(self, slot: int) -> Any:
        if self._memory[slot] is None:
            run(self._until(slot), self._memory)
        gradient, self._memory[slot] = self._memory[slot], None
        return gradient

    def _until(self, slot: int) -> Iterator[Instruction]:
        for instruction in self._remaining:
            yield instruction
            if instruction.place == slot:
                return


class Relay:
    """For one call of a graph."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}
        """By stage, where its gradient will appear."""
        self._backwards: dict[int, tuple[_Suspended, set[int]]] = {}

    def staged(self, arguments: Sequence[Any], order: Sequence[int]) -> list[Any]:
        """Autograd runs the stages in the reverse of `order`."""
        staged = list(arguments)
        for stage in order:
            staged[stage] = _Stage.apply(arguments[stage], self, stage)  # type: ignore[no-untyped-call]
        return staged

    def connect(self, stage: int, slot: int) -> None:
        self._slots[stage] = slot

    def start(self, routine: Routine, memory: list[Any], slots: Sequence[int]) -> list[Any]:
        """Returns the gradients that no stage will ask for, and None for the rest."""
        backward, key = _Suspended(routine, memory), internals.backward_id()
        written = {i.place for i in routine.instructions if isinstance(i.place, int)}
        self._backwards[key] = backward, written
        internals.after_backward(lambda: self._backwards.pop(key))
        direct = written - set(self._slots.values())
        return [backward.take(slot) if slot in direct else None for slot in slots]

    def gradient(self, stage: int) -> Any:
        backward, written = self._backwards.get(internals.backward_id(), (None, set()))
        slot = self._slots.get(stage)
        return backward.take(slot) if backward and slot is not None and slot in written else None


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, relay: Relay, stage: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.relay, ctx.stage = relay, stage
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, None, None]:
        if gradient is None:
            with torch.no_grad():
                gradient = ctx.relay.gradient(ctx.stage)
            if gradient is not None and torch.is_grad_enabled():
                gradient = _FirstOrderOnly.apply(gradient.detach().requires_grad_())  # type: ignore[no-untyped-call]
        return gradient, None, None


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError("torch.compile does not support double backward")
