"""Decides how each step of an optimizer runs, and how much of its state stays on the device."""

from torch.optim import Optimizer

from memstow.planning._growth import Profiles
from memstow.torch._fit.accounts import Accounts
from memstow.torch._fit.backward import Backward
from memstow.torch._fit.offload import Offloader
from memstow.torch._fit.room import AMPLE_ROOM, RoomKeeper
from memstow.torch._fit.step_cost import base_class_of
from memstow.torch._fit.update import Update


class Updater:
    def __init__(
        self, keeper: RoomKeeper, offloader: Offloader, accounts: Accounts, backward: Backward
    ) -> None:
        self._keeper, self._offloader, self._accounts, self._backward = (
            keeper,
            offloader,
            accounts,
            backward,
        )
        self._ledger = accounts.ledger
        self._unknown_steps = Profiles().forecast(())
        self._backward_passes = 0

    def note_backward(self) -> None:
        """Checks, as soon as the gradients exist, that the budget has room for their update."""
        self._backward_passes += 1
        if self._is_tight():
            self._require_room()

    def update(self, optimizer: Optimizer) -> bool:
        """Makes room for an optimizer's step. Returns True if it has run the step, in parts."""
        offloader, keeper = self._offloader, self._keeper
        self._backward.leave()
        self._backward.check_replays()
        is_first = not offloader.has_stepped(optimizer)
        if is_first:
            offloader.optimizers.add(optimizer)
            self._accounts.take_stock()
        if base_class_of(optimizer) is None:
            keeper.reach(("update", id(optimizer)), self._unknown_steps, 0, 0)
            return False
        keeper.expect(0)
        if not is_first and not self._is_tight():
            offloader.needs_recount = offloader.has_new_state(optimizer)
            return False
        step_bytes = self._require_room()
        self._ledger.settle()
        allowance = keeper.allowance_for_state(step_bytes, len(offloader.optimizers))
        if offloader.movable_bytes() > allowance:
            offloader.evict(offloader.movable_bytes() - allowance)
        scratch_bytes = sum(each for *_, each in offloader.costs(optimizer))
        is_settled = not (
            is_first or offloader.offloaded_bytes or offloader.has_new_state(optimizer)
        )
        if is_settled and keeper.live_bytes() + scratch_bytes <= keeper.limit():
            return False
        offloader.needs_recount = True
        update = Update(optimizer, offloader, keeper)
        keeper.expect(update.least_bytes())
        offloader.note_stepped(optimizer)
        room = keeper.limit() - keeper.live_bytes()
        if update.can_run_whole(room, allowance):
            return False
        with self._accounts.refusing_when_out_of_memory():
            update.run(room, allowance)
        self._accounts.copy_seconds += update.copy_seconds
        if update.loaded_bytes:
            passes = max(1, self._backward_passes)
            offloader.seconds_per_byte = update.copy_seconds / update.loaded_bytes / passes
        return True

    def finish(self, optimizer: Optimizer) -> None:
        """Call this when an optimizer's step has returned."""
        if self._offloader.needs_recount or not base_class_of(optimizer):
            self._offloader.note_stepped(optimizer)
            self._offloader.recount()
        self._keeper.expect(0, is_outside=True)
        self._backward_passes = 0
        self._accounts.end_step()
        self._ledger.settle()

    def note_loaded(self, optimizer: Optimizer) -> None:
        """Moves state that `load_state_dict` has just brought in, if the steps need its room."""
        offloader = self._offloader
        offloader.optimizers.add(optimizer)
        offloader.recount()
        if (excess := offloader.movable_bytes() - self._keeper.last_allowance) > 0:
            offloader.evict(excess)
        self._accounts.publish(is_training=False)

    def _is_tight(self) -> bool:
        """Whether the budget is near enough to matter to an update."""
        is_ample = self._ledger.peak_bytes * AMPLE_ROOM <= self._keeper.limit()
        return not is_ample or bool(
            self._offloader.offloaded_bytes or self._offloader.promised_bytes
        )

    def _require_room(self) -> int:
        """Notes the least that the next update needs. Returns it, less the state that can move."""
        offloader, keeper = self._offloader, self._keeper
        floor = (
            keeper.live_bytes()
            - keeper.evictable_bytes()
            + offloader.update_bytes(only_with_gradients=True)
        )
        needed = floor + offloader.promised_bytes
        self._ledger.require(needed, needed=needed)
        return floor
