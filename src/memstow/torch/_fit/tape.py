"""The tensors that autograd has saved for backward, grouped by the call that can recompute them.

    container  |------------------------------------------------|
    blocks         |---------|       |---------|
    slots        i   s  s  s     s i   s  s  s     s

Autograd holds a `Slot` in place of each saved tensor (s). A block's input (i) gets one too. Slots
are numbered in order, so a replay knows which of its tensors belongs in which. The slots of one
storage form an `Activation`, which is owned by the innermost `Call` that contains them all.
"""

import enum
import weakref
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from memstow.planning._growth import Forecast
from memstow.torch._fit.blocks import ModuleFacts
from memstow.torch._fit.tensors import strip_data, tensor_count, version_of

if TYPE_CHECKING:
    from memstow.torch._fit.replay import Replay


class Tier(enum.IntEnum):
    """How readily a call's activations are evicted."""

    KEPT = 0
    BLOCK = 1
    """One replay of the block brings them all back."""
    RUN = 2
    """A replay starts from the container's first line, so this is the last resort."""


class Site(NamedTuple):
    """A stretch of the forward pass. The backward pass has a boundary where its slots begin."""

    key: tuple[ModuleFacts, str]
    """A module, and whether this is its "forward" or the code "after" it."""
    input_bytes: int
    forecast: Forecast
    call: "Call"


class Slot:
    """What autograd holds in place of a saved tensor. A slot with no site holds a call's input."""

    __slots__ = "__weakref__", "activation", "index", "layout", "site", "tensor", "version", "watch"

    def __init__(self, tensor: Tensor, index: int, site: Site | None) -> None:
        # A saved result refers to the node that holds this slot, so it must be detached.
        is_saved_leaf = site is not None and tensor.grad_fn is None and tensor.requires_grad
        self.watch = tensor if is_saved_leaf else tensor.detach()
        """Shares the original's version counter, even after its data has been evicted."""
        self.tensor: Tensor | None = self.watch
        self.version = version_of(tensor)
        self.index = index
        self.site = site
        self.activation: Activation | None = None
        self.layout: Hashable = None

    def was_written(self) -> bool:
        return version_of(self.watch) != self.version

    def hold(self, replacement: Tensor | None) -> None:
        """Lets go of the original's memory, and holds a tensor with the same values, or nothing."""
        if self.tensor is self.watch:
            self.layout = layout_of(self.watch)
            strip_data(self.watch)
        self.tensor = replacement


def layout_of(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.device


class Activation:
    """A storage that slots share. Its memory is freed only if all of them let go."""

    __slots__ = (
        "__weakref__",
        "index",
        "is_held",
        "is_saved",
        "key",
        "nbytes",
        "owner",
        "sample",
        "slots",
    )

    def __init__(self, key: int, nbytes: int, index: int, owner: "Call") -> None:
        self.key, self.nbytes, self.index, self.owner = key, nbytes, index, owner
        self.slots: list[weakref.ref[Slot]] = []
        self.is_held = True
        self.is_saved = False
        """Whether autograd saved it. If not, only a replay needs it, as an input."""
        self.sample: tuple[int, Tensor] | None = None
        """A slot's index and a few of its elements, against which a replay is checked."""
        owner.adopt(self)

    def __del__(self) -> None:
        self.owner.count(self, -1)

    def live_slots(self) -> list[Slot]:
        return [slot for reference in self.slots if (slot := reference()) is not None]

    def is_used_elsewhere(self) -> bool:
        """Whether the program still holds the storage, so that evicting would free nothing."""
        return tensor_count(self.key) > len(self.live_slots())

    def change(self, *, is_held: bool, is_saved: bool, owner: "Call") -> None:
        self.owner.count(self, -1)
        self.is_held, self.is_saved = is_held, is_saved
        if owner is self.owner:
            owner.count(self, 1)
        else:
            self.owner = owner
            owner.adopt(self)


class Call:
    """One call of a block or container."""

    def __init__(self, tape: "Tape", facts: ModuleFacts, parent: "Call | None") -> None:
        self.tape, self.facts, self.parent = tape, facts, parent
        self.first_index = tape.slot_count
        self.replay: Replay | None = None
        self.tier = Tier.KEPT
        self.is_open = True
        self.slot_count = 0
        """Known once the call has returned."""
        self.held_bytes = self.evicted_bytes = self.peak_evicted_bytes = 0
        self.end_index: float = float("inf")
        """A replay must stop before this slot, because what follows cannot run twice."""
        self.window_start: float = float("inf")
        """The backward pass is about to read the slots from here on, so they are not evicted."""
        self._activations: list[weakref.ref[Activation]] = []

    def activations(self) -> list[Activation]:
        """Those that it owns, oldest first."""
        alive = (reference() for reference in self._activations)
        owned = [each for each in alive if each is not None and each.owner is self]
        return sorted(owned, key=lambda each: each.index)

    def adopt(self, activation: Activation) -> None:
        self._activations.append(weakref.ref(activation))
        self.count(activation, 1)

    def count(self, activation: Activation, sign: int) -> None:
        """Adds an activation's bytes to the totals, or with a sign of -1 takes them away."""
        nbytes, tape = sign * activation.nbytes, self.tape
        if activation.is_held:
            self.held_bytes += nbytes
            tape.held_bytes[self.tier] += nbytes
            tape.beyond_plain_bytes += 0 if activation.is_saved else nbytes
        else:
            self.evicted_bytes += nbytes
            tape.evicted_bytes[self.tier] += nbytes
            tape.beyond_plain_bytes -= nbytes if activation.is_saved else 0

    def set_tier(self, tier: Tier) -> None:
        tape = self.tape
        for sign, each in ((-1, self.tier), (1, tier)):
            tape.held_bytes[each] += sign * self.held_bytes
            tape.evicted_bytes[each] += sign * self.evicted_bytes
        self.tier = tier
        if tier is Tier.KEPT and not self.evicted_bytes:
            self.replay = None

    def lineage(self) -> Iterator["Call"]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


class Tape:
    """The calls whose graphs are alive, and totals of their activations' bytes."""

    def __init__(self) -> None:
        self.slot_count = 0
        self.calls: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()
        """Oldest first."""
        self.by_storage: weakref.WeakValueDictionary[int, Activation] = (
            weakref.WeakValueDictionary()
        )
        self.held_bytes = dict.fromkeys(Tier, 0)
        self.evicted_bytes = dict.fromkeys(Tier, 0)
        self.beyond_plain_bytes = 0
        """How much more is held than a run without `fit` would hold. Evicting makes it negative."""
        self.position: float = float("inf")
        """The index of the slot that the backward pass read last."""
        self.site: Site | None = None
        """Where the backward pass is."""
        self._call_count = 0

    def open_call(self, facts: ModuleFacts, parent: Call | None) -> Call:
        self._call_count += 1
        call = self.calls[self._call_count] = Call(self, facts, parent)
        return call

    def attach(self, slot: Slot, key: int, nbytes: int, call: Call, *, is_saved: bool) -> None:
        """Adds a slot, made during `call`, to the activation of the storage with this key."""
        activation = self.by_storage.get(key)
        owner = None
        if activation is not None:
            # An earlier call of the model may have saved the storage too. Then no call has both.
            related = set(activation.owner.lineage())
            owner = next((each for each in call.lineage() if each in related), None)
        if activation is None or owner is None:
            activation = self.by_storage[key] = Activation(key, nbytes, slot.index, call)
            owner = call
        if owner is not activation.owner or is_saved > activation.is_saved:
            activation.change(is_held=True, is_saved=is_saved or activation.is_saved, owner=owner)
        activation.slots.append(weakref.ref(slot))
        slot.activation = activation

    def evict(self, activation: Activation) -> None:
        if self.by_storage.get(activation.key) is activation:
            del self.by_storage[activation.key]
        for slot in activation.live_slots():
            slot.hold(None)
        activation.change(is_held=False, is_saved=activation.is_saved, owner=activation.owner)
