"""A traced graph as kernels and the values that they pass, with views folded away.

A *root* is an input, a constant or a kernel's result. Every other value is *derived* from roots by
a recipe that allocates nothing, such as a view or arithmetic on sizes, and is made when needed.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memstow.torch._compile.ir.shapes import Layout, Symbols
from memstow.torch._device.base import TorchDevice

# A schedule has two ops that run no kernel: one between forward and backward, and one at the end.
TURN, END = "<turn>", "<end>"


class Call(NamedTuple):
    function: Callable[..., Any]
    operands: Sequence["Value"]


@dataclass(eq=False, repr=False)
class Value:
    slot: int
    """Its place in a running program's memory. Operands have lower slots than their results."""
    layout: Layout | None = None
    description: Hashable = None
    """All that a kernel's time and scratch can depend on."""
    recipe: Call | None = None
    roots: Sequence["Value"] = ()
    """What it needs, apart from constants."""
    base: "Value | None" = None
    """For a view, the root whose bytes it shows."""

    @property
    def storage(self) -> "Value":
        return self.base or self

    @property
    def is_constant(self) -> bool:
        return not self.roots and not self.recipe

    @property
    def name(self) -> str:
        return f"v{self.slot}"


@dataclass(eq=False, repr=False)
class Kernel:
    name: str
    kind: str
    call: Call
    results: Sequence[Value]
    destination: int | slice
    """The slots that take what the call returns."""
    signature: Hashable
    """Kernels that have the same one cost the same."""
    trial: Call | None = None
    """A call that costs as much and has no effect, if there is one."""
    is_known: bool = True
    remat: "Kernel | None" = None
    """What can write its results again: itself if it is pure."""
    after: Sequence["Kernel"] = ()
    in_place: Mapping[Value, Callable[..., Any]] = field(default_factory=dict)
    """By the root that is overwritten, what to call instead."""
    saved_in_eager: Sequence[Value] = ()
    """What eager would keep for it, and it does without."""
    reads: Sequence[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = roots_of(self.call.operands)

    @property
    def is_pure(self) -> bool:
        return self.remat is self


@dataclass(eq=False, repr=False)
class Program:
    symbols: Symbols
    memory: Sequence[Any]
    """Holds the constants, and None in every other slot."""
    shape: Value
    inputs: Sequence[Value]
    forward: Sequence[Kernel]
    outputs: Sequence[Value]
    device: TorchDevice
    """The device whose memory is planned."""
    is_on_device: bool
    """Whether every tensor is on that device."""
    is_training: bool
    tangents: Sequence[Value]
    backward: Sequence[Kernel]
    gradients: Sequence[Value]
    checkpointed: frozenset[Value]
    """What the user asked to have recomputed."""
    cheap_to_remat: frozenset[Value]
    """What takes less to make again than to keep."""

    @property
    def kernels(self) -> list[Kernel]:
        """With their stand-ins."""
        listed = [*self.forward, *self.backward]
        return listed + [k.remat for k in listed if k.remat and not k.is_pure]


def roots_of(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(root for value in values for root in value.roots))


def derivation(values: Iterable[Value], available: Container[Value] = ()) -> list[Value]:
    """The derived values to make, in order, to have these."""
    found, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.recipe and value not in found and value not in available:
            found.add(value)
            pending += value.recipe.operands
    return sorted(found, key=lambda value: value.slot)
