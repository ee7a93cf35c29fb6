"""What a lever may ask of its job. No lever knows another except through these."""

from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer

from memstow.torch._device.stores import Store
from memstow.torch._fit.optimizer_state import Entry


class Room(Protocol):
    """The budget and what takes it up."""

    def limit(self) -> int:
        """The live bytes that the budget allows now."""

    def live_bytes(self) -> int: ...

    def offloaded_bytes(self) -> int: ...

    def evictable_bytes(self) -> int:
        """The live bytes that could be dropped or offloaded."""

    def require(self, nbytes: int) -> None:
        """Notes that the step needs this many bytes, whatever is evicted."""


class Homes(Protocol):
    """Where optimizer state stays between updates."""

    is_paged: bool
    """Whether any tensor can leave the device as it is, so that state needs no home."""
    movable_bytes: int
    """The state on the device that could leave it."""
    offloaded_bytes: int
    promised_bytes: int
    """The state that first updates will make, and that will have to stay on the device."""

    def store_for(self, optimizer: Optimizer) -> Store | None:
        """None if this optimizer's state must stay on the device."""

    def is_away(self, entry: Entry) -> bool: ...

    def evict(self, nbytes: int) -> None:
        """Moves at least this much state off the device, if there is so much."""

    def note_moved(self, optimizer: Optimizer, inward_bytes: int, *, is_new: bool = False) -> None:
        """Counts state that has come to the device, or with a negative figure has left it."""


class Snapshots(Protocol):
    """Saves a tensor's values for a backward pass, with no copy unless the program changes them."""

    def snapshot(self, tensor: Tensor) -> Tensor:
        """Returns what to save. It must be the next tensor that autograd saves."""

    def take(self, saved: Tensor) -> bool:
        """Whether nothing else needs the saved tensor, which may then be overwritten."""
