"""A flat list of calls, the assembler that builds it, and the loop that runs it."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from memstow.torch._compile import internals
from memstow.torch._compile.ir.program import Call, Kernel, Value, derivation


class Instruction(NamedTuple):
    """One call: `memory[destination] = function(*fetch(memory))`, and then `frees` are cleared."""

    function: Callable[..., Any]
    fetch: Callable[[list[Any]], Any]
    destination: int | slice
    frees: Sequence[int]


class Executable(NamedTuple):
    instructions: Sequence[Instruction]
    needs: frozenset[int]
    """The slots that must be filled before it starts."""
    gives: frozenset[int]
    """The slots that it fills for its caller."""
    kernels: Sequence[Kernel | None]
    """The kernel that each instruction runs, or None for one that only derives or moves a value."""


def run(instructions: Iterable[Instruction], memory: list[Any]) -> None:
    """Runs instructions with autograd and autocast off."""
    with internals.below_autograd():
        run_tracked(instructions, memory)


def run_tracked(instructions: Iterable[Instruction], memory: list[Any]) -> None:
    """Runs instructions with autograd left on, so that it tracks the views that they make."""
    for function, fetch, destination, frees in instructions:
        memory[destination] = function(*fetch(memory))
        for slot in frees:
            memory[slot] = None


class _Entry(NamedTuple):
    call: Call
    destination: int | slice
    kernel: Kernel | None


class Assembler:
    """Builds an Executable.

    It derives each value when first needed, and frees it after last use.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._derived: set[Value] = set()
        self._derived_from: dict[Value, list[Value]] = {}

    def derive(self, values: Iterable[Value]) -> None:
        for value in derivation(values, self._derived):
            assert value.recipe is not None
            self._entries.append(_Entry(value.recipe, value.slot, None))
            self._derived.add(value)
            for root in value.roots:
                self._derived_from.setdefault(root, []).append(value)

    def add(
        self,
        call: Call,
        destination: int | slice | None,
        results: Sequence[Value] = (),
        *,
        kernel: Kernel | None = None,
    ) -> None:
        self.derive(call.operands)
        if destination is None:
            # The list waits in the slot of its first item, which is therefore unpacked last.
            self._entries.append(_Entry(call, results[0].slot, kernel))
            for index, root in reversed(list(enumerate(results))):
                unpack = Call(operator.itemgetter(index), results[:1])
                self._entries.append(_Entry(unpack, root.slot, None))
        else:
            self._entries.append(_Entry(call, destination, kernel))
        for root in results:
            # A recomputed root needs new views, since an old view would keep the old copy alive.
            self._derived.difference_update(self._derived_from.pop(root, ()))

    def finish(self, kept: Iterable[int]) -> Executable:
        """Builds the executable that fills the `kept` slots, without unneeded pure calls."""
        kept = frozenset(kept)
        needed = set(kept)
        instructions, kernels = [], []
        for (function, operands, *_), destination, kernel in reversed(self._entries):
            written = (
                {*range(destination.start, destination.stop)}
                if isinstance(destination, slice)
                else {destination}
            )
            if (kernel is None or kernel.is_pure) and needed.isdisjoint(written):
                continue
            read = [value.slot for value in operands]
            frees = written.union(v.slot for v in operands if not v.is_constant) - needed
            needed.difference_update(written)
            needed.update(read)
            instructions.append(Instruction(function, _fetcher(read), destination, tuple(frees)))
            kernels.append(kernel)
        return Executable(instructions[::-1], frozenset(needed), kept - needed, kernels[::-1])


def _fetcher(slots: Sequence[int]) -> Callable[[list[Any]], Any]:
    """An itemgetter for these slots that returns a sequence even for fewer than two of them."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
