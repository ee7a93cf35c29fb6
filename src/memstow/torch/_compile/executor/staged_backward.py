"""Hands each gradient over as soon as it is ready, as eager does.

A compiled backward is one autograd node, and returns all gradients at once. Where they are to be
added to `.grad`, that holds a second copy of them all. So the inputs pass through *stages*, which
are nodes too. The compiled node returns nothing, and each stage runs just enough of the executable:

    loss -> compiled node -> stage 3 -> .grad += | stage 2 -> .grad += | stage 1 -> .grad +=
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from memstow.torch._compile import internals
from memstow.torch._compile.lowering.executable import Executable, Instruction, run

# Each stage costs a call, so small inputs such as biases join the previous stage, up to this many
# bytes.
_STAGE_MERGE_BYTES = 16 * 1024


class _SuspendedBackward:
    """A backward pass that runs only as far as is needed for the next gradient."""

    def __init__(self, executable: Executable, memory: list[Any]) -> None:
        self._remaining = iter(executable.instructions)
        self._memory = memory

    def take(self, slot: int) -> Any:
        if self._memory[slot] is None:
            run(self._until(slot), self._memory)
        gradient, self._memory[slot] = self._memory[slot], None
        return gradient

    def _until(self, slot: int) -> Iterator[Instruction]:
        for instruction in self._remaining:
            yield instruction
            if instruction.destination == slot:
                return


class StagedBackward:
    """Connects the stages of one call of a graph to that call's backward pass."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}
        """Maps a staged argument's position to the slot where its gradient will appear."""
        self._backwards: dict[int, tuple[_SuspendedBackward, frozenset[int]]] = {}

    def staged(self, arguments: Sequence[Any], stages: Sequence[Sequence[int]]) -> list[Any]:
        """Passes the arguments through their stages, which autograd will run in reverse order."""
        staged = list(arguments)
        for positions in stages:
            tensors = _Stage.apply(self, positions, *(arguments[p] for p in positions))  # type: ignore[no-untyped-call]
            for position, tensor in zip(positions, tensors, strict=True):
                staged[position] = tensor
        return staged

    def connect(self, position: int, slot: int) -> None:
        self._slots[position] = slot

    def start(self, executable: Executable, memory: list[Any], slots: Sequence[int]) -> list[Any]:
        """Begins a backward pass, and leaves the rest of it for the stages to run.

        Returns the gradients that no stage will ask for, and None for the others.
        """
        backward, key = _SuspendedBackward(executable, memory), internals.backward_id()
        written = executable.gives
        self._backwards[key] = backward, written
        internals.after_backward(lambda: self._backwards.pop(key))
        direct = written - set(self._slots.values())
        return [backward.take(slot) if slot in direct else None for slot in slots]

    def gradient(self, position: int) -> Any:
        """Runs the backward pass until this argument's gradient is ready, and returns it."""
        backward, written = self._backwards.get(internals.backward_id(), (None, frozenset()))
        slot = self._slots.get(position)
        if backward is None or slot is None or slot not in written:
            return None
        if not torch.is_grad_enabled():
            return backward.take(slot)
        with torch.no_grad():
            gradient = backward.take(slot).detach().requires_grad_()
        return _FirstOrderOnly.apply(gradient)  # type: ignore[no-untyped-call]


def plan_stages(module: GraphModule, inputs: Sequence[Any]) -> list[list[int]]:
    """Groups the positions of the inputs that need a gradient into stages.

    They are in order of first use, since the input that is used first gets its gradient last.
    """
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    first_use = {
        position: min(order[user] for user in node.users)
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if node.users and getattr(inputs[position], "requires_grad", False)
    }
    stages: list[list[int]] = []
    room = 0
    for position in sorted(first_use, key=first_use.__getitem__):
        room -= internals.nbytes_hint(inputs[position])
        if room < 0 or not stages:
            stages.append([])
            room = _STAGE_MERGE_BYTES
        stages[-1].append(position)
    return stages


class _Stage(torch.autograd.Function):
    """An identity on some inputs, whose backward fetches their gradients from a StagedBackward."""

    @staticmethod
    def forward(
        ctx: Any, staged_backward: StagedBackward, positions: Sequence[int], *tensors: Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.staged_backward, ctx.positions = staged_backward, positions
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        pairs = zip(ctx.positions, given, strict=True)
        return None, None, *(ctx.staged_backward.gradient(p) if g is None else g for p, g in pairs)


class _FirstOrderOnly(torch.autograd.Function):
    """An identity that raises if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError("torch.compile does not support double backward")
