"""Predicts from a recorded run the peaks that `fit` would reach, and what each would cost in time.

It replays the recorded blocks, with the lifetimes that each of `fit`'s savings would give them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from memstow._categories import (
    ACTIVATIONS,
    BACKWARD,
    FORWARD,
    GRADIENTS,
    STATE,
    TEMPORARIES,
    UPDATE,
)
from memstow.planning._trace import Columns, peak_of
from memstow.runtime._history import Run
from memstow.runtime._labels import BOUNDARY, Block

_POINTS = 8
# An update by parts holds this many tensors of the largest parameter's size, besides its state.
_UPDATE_TEMPORARIES = 2
# The loss by rows holds its slices beside the one copy of the logits.
_LOSS_SLICES_SHARE, _MOST_LOSS_SLICES_BYTES = 3 / 16, 12 * 2**20
# `fit` makes room for a tenth more than it expects a stretch to take, and keeps small tensors too.
# A budget that is too low ends in an error, so the margin is generous.
_MARGIN, _MARGIN_BYTES = 1.07, 2**18
_SECONDS_PER_OFFLOADED_BYTE = 1e-9

Life = tuple[int, int, int]
"""A size, and the times from which and up to which it is live."""


class Point(NamedTuple):
    budget: int
    slowdown: float
    """A step's time, as a multiple of the recorded one's."""


def predict(run: Run) -> list[Point]:
    """Budgets with their costs, from the highest to the least. Empty if no step was recorded."""
    model = _Model(run)
    if not model.has_step:
        return []
    counts = sorted({len(model.calls) * step // _POINTS for step in range(_POINTS + 1)})
    offloads = (False, True) if model.state_bytes and run.journal.steps_in_parts else (False,)
    points: list[Point] = []
    for point in sorted(
        (model.point(c, o) for c in counts for o in offloads), key=lambda p: p[::-1]
    ):
        if not points or point.budget < points[-1].budget:
            points.append(point)
    return points


class _Model:
    def __init__(self, run: Run) -> None:
        journal, categories = run.journal, run.trace.categories
        self._journal = journal
        self._fixed: list[Life] = []
        self._state: list[Life] = []
        self._updates: list[Life] = []
        self.calls: dict[str, dict[int, list[Block]]] = defaultdict(lambda: defaultdict(list))
        """The activations that recomputing would free, by block and then by call of the model."""
        losses: list[Block] = []
        for block, category in zip(run.blocks, categories, strict=True):
            born, died = journal.label_of(block.born), journal.label_of(block.died)
            is_inner = born.block and journal.marks[block.mark].category != BOUNDARY
            # A run that died has not freed its activations yet.
            is_saved = category == ACTIVATIONS and (died.phase == BACKWARD or block.died is None)
            if born.is_loss and category in (ACTIVATIONS, TEMPORARIES):
                losses.append(block)
            elif is_inner and is_saved and born.phase == FORWARD:
                self.calls[born.block][journal.call_of(block.born)].append(block)
            elif category == STATE:
                self._state.append(block[:3])
            elif born.phase == UPDATE and category == TEMPORARIES and journal.steps_in_parts:
                self._updates.append(block[:3])
            else:
                self._fixed.append(block[:3])
        self._fixed += self._by_rows(losses)
        self.has_step = journal.step_seconds > 0 and GRADIENTS in categories
        gradients = (b.size for b, c in zip(run.blocks, categories, strict=True) if c == GRADIENTS)
        self._largest_bytes = max(gradients, default=0)
        self.state_bytes = _peak(self._state)
        self._largest_state_bytes = sum(
            size for size, _, _ in self._state if size >= self._largest_bytes > 0
        )
        changes = list(run.trace.phases)
        ends = [
            *(time for time, _ in changes[1:]),
            max((b.upper for b in run.blocks), default=0) + 1,
        ]
        self._update_spans = [
            (t, end) for (t, phase), end in zip(changes, ends, strict=False) if phase == UPDATE
        ]

    def point(self, recomputed_count: int, offloads: bool) -> Point:
        lives = list(self._fixed)
        seconds = self.state_bytes * _SECONDS_PER_OFFLOADED_BYTE * offloads
        for position, (name, calls) in enumerate(self.calls.items()):
            is_recomputed = position < recomputed_count
            seconds += self._journal.block_seconds.get(name, 0) * is_recomputed
            for blocks in calls.values():
                lives += _recomputed(blocks) if is_recomputed else (block[:3] for block in blocks)
        part_bytes = min(_peak(self._updates), _UPDATE_TEMPORARIES * self._largest_bytes)
        if offloads:
            part_bytes += min(self.state_bytes, self._largest_state_bytes, 2 * self._largest_bytes)
        else:
            lives += self._state
        lives += [(part_bytes, *span) for span in self._update_spans]
        budget = int(_peak(lives) * _MARGIN) + _MARGIN_BYTES
        return Point(budget, 1 + seconds / self._journal.step_seconds)

    def _by_rows(self, blocks: Sequence[Block]) -> list[Life]:
        """Of the tensors that a cross-entropy takes, the first lasts as long as all did."""
        by_call: dict[int, list[Block]] = defaultdict(list)
        for block in blocks:
            by_call[self._journal.call_of(block.born)].append(block)
        lives = []
        for own in by_call.values():
            size = max(block.size for block in own)
            slices = min(int(size * _LOSS_SLICES_SHARE), _MOST_LOSS_SLICES_BYTES)
            lives.append((size + slices, min(b.lower for b in own), max(b.upper for b in own)))
        return lives


def _recomputed(blocks: Sequence[Block]) -> list[Life]:
    """A block's activations live during its forward pass, and again during its backward pass.

    Some are freed sooner. But advice that is too low ends in an error, so all count to the end.
    """
    forward_end = max(block.lower for block in blocks) + 1
    backward_start = max(min(block.upper for block in blocks) - 1, forward_end)
    backward_end = max(block.upper for block in blocks)
    first = [(block.size, block.lower, forward_end) for block in blocks]
    again = (b.size for b in blocks if b.upper > backward_start)
    return first + [(size, backward_start, backward_end) for size in again]


def _peak(lives: Iterable[Life]) -> int:
    rows = list(lives)
    return peak_of(Columns(*([row[index] for row in rows] for index in range(3))))[0]
