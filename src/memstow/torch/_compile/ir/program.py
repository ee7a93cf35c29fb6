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
    target: Any = None
    """The op that was traced, if `function` does just what that does."""
    keywords: tuple[str, ...] = ()
    """The names of the last operands, which `target` takes by keyword."""


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, number or constant that a Program reads or makes."""

    slot: int
    """Its index in a running program's memory. Operands have lower slots than their results."""
    layout: Layout | None = None
    description: Hashable = None
    """All about this operand that can affect a kernel's time and scratch."""
    recipe: Call | None = None
    """For a derived value, the call that makes it."""
    roots: Sequence["Value"] = ()
    """The roots that it is derived from, apart from constants. A root lists itself."""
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


class Source(NamedTuple):
    """Where a kernel was traced: its module's path in the compiled one, and the user's line."""

    module: str = ""
    line: str = ""


@dataclass(eq=False, repr=False)
class Kernel:
    """One call that the scheduler orders, and may run in place or recompute."""

    name: str
    kind: str
    call: Call
    results: Sequence[Value]
    destination: int | slice | None
    """The slots that receive what the call returns. None if it returns a list of the results, and
    their slots are not side by side."""
    signature: Hashable
    """The key for profiling: kernels with equal signatures cost the same."""
    trial: Call | None = None
    """The call to profile, which costs as much but has no side effect. None if there is none."""
    is_known: bool = True
    is_functional: bool = False
    """Whether it is a known op that writes to no operand and draws no random numbers."""
    is_check: bool = False
    """Whether it may run only for the error that it can raise, as an assertion does."""
    remat: "Kernel | None" = None
    """The kernel that recomputes these results, if any. A pure kernel is its own."""
    after: Sequence["Kernel"] = ()
    """The kernels that must run first because of side effects."""
    in_place: Mapping[Value, Callable[..., Any]] = field(default_factory=dict)
    """Maps each root that it may overwrite to the function that does so."""
    saved_in_eager: Sequence[Value] = ()
    """The tensors that eager would save for it, and that a graph pass has made needless."""
    source: Source = field(default_factory=Source)
    reads: Sequence[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = roots_of(self.call.operands)

    @property
    def is_pure(self) -> bool:
        return self.remat is self


@dataclass(eq=False, repr=False)
class Program:
    """The forward and backward kernels of one graph, valid for every shape of its inputs."""

    symbols: Symbols
    memory: Sequence[Any]
    """The initial memory of a run: the constants, and None in every other slot."""
    shape: Value
    """The value that holds the Shape of the current call."""
    inputs: Sequence[Value]
    forward: Sequence[Kernel]
    outputs: Sequence[Value]
    device: TorchDevice
    """The device whose memory is planned."""
    is_on_device: bool
    """Whether every tensor is on that device, or else on the CPU."""
    is_training: bool
    tangents: Sequence[Value]
    backward: Sequence[Kernel]
    gradients: Sequence[Value]
    parameters: frozenset[Value]
    """The inputs that are being trained."""
    checkpointed: frozenset[Value]
    """The values that the user's checkpoints ask to have recomputed."""
    cheap_to_remat: frozenset[Value]
    """The values that are always recomputed, since that costs less than saving them."""
    weights: Sequence[Value] = ()
    """In inference, the inputs that are a module's parameters and buffers."""
    outputs_share_storage: bool = False
    """Whether some outputs are views of one result. Autograd then sums their gradients itself."""

    @property
    def kernels(self) -> list[Kernel]:
        """All forward and backward kernels, and then the remat kernels of those not pure."""
        listed = [*self.forward, *self.backward]
        return listed + [k.remat for k in listed if k.remat and not k.is_pure]


def roots_of(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(root for value in values for root in value.roots))


def derivation(values: Iterable[Value], available: Container[Value] = ()) -> list[Value]:
    """Lists the derived values to make, in order, to get `values` from roots and `available`."""
    found, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.recipe and value not in found and value not in available:
            found.add(value)
            pending += value.recipe.operands
    return sorted(found, key=lambda value: value.slot)
