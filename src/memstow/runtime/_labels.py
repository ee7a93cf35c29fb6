"""What a recorded program is doing at each moment, and what its long-lived blocks turn out to be.

A block gets a *tag* when it is allocated and another when it is freed: the label of that moment,
and a count of the model's calls. A *mark* is put on it later, once it is known to be a weight, say.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from memstow._categories import (
    ACTIVATIONS,
    BACKWARD,
    FORWARD,
    INPUTS,
    OTHER,
    OUTSIDE,
    TEMPORARIES,
    UPDATE,
)

_LABEL_BITS = 32


class Label(NamedTuple):
    phase: str = OUTSIDE
    module: str = ""
    is_call: bool = False
    """Whether a module is being called. In the backward pass, it is being recomputed."""
    origin: str = ""
    """The source line, where the Python stack cannot show it."""


class Mark(NamedTuple):
    category: str = ""
    module: str = ""


class Block(NamedTuple):
    """A recorded block. `died` is None if it was still live at the end."""

    size: int
    lower: int
    upper: int
    origin: str
    born: int
    died: int | None
    mark: int


@dataclass
class Journal:
    """Numbers the labels and marks of one run."""

    labels: list[Label] = field(default_factory=lambda: [Label()])
    marks: list[Mark] = field(default_factory=lambda: [Mark()])
    listeners: list[Callable[[int], None]] = field(default_factory=list)
    """Each is told every new tag."""
    call_count: int = 0
    update_times: deque[int] = field(default_factory=lambda: deque(maxlen=100_000))
    """When the latest updates began. One of small weights, such as LoRA's, shows in no block."""
    _numbers: dict[Label | Mark, int] = field(default_factory=lambda: {Label(): 0, Mark(): 0})

    def number_of(self, item: Label | Mark) -> int:
        if item not in self._numbers:
            table: list[Label] | list[Mark] = self.labels if isinstance(item, Label) else self.marks
            self._numbers[item] = len(table)
            table.append(item)  # type: ignore[arg-type]
        return self._numbers[item]

    def announce(self, label_number: int) -> None:
        tag = self.call_count % 2**_LABEL_BITS << _LABEL_BITS | label_number
        for listener in self.listeners:
            listener(tag)

    @staticmethod
    def call_of(tag: int) -> int:
        return tag >> _LABEL_BITS

    def label_of(self, tag: int | None) -> Label:
        return self.labels[(tag or 0) % (1 << _LABEL_BITS)]

    def category_of(self, block: Block) -> str:
        born, died = self.label_of(block.born), self.label_of(block.died)
        marked = self.marks[block.mark].category
        # What one module returns may be given to another.
        if marked and (marked != INPUTS or not born.is_call):
            return marked
        is_brief = block.died is not None and self.call_of(block.died) == self.call_of(block.born)
        if born.phase == FORWARD or born.is_call:
            is_inside = died == born or (
                died.is_call and f"{died.module}.".startswith(f"{born.module}.")
            )
            return TEMPORARIES if is_brief and is_inside else ACTIVATIONS
        if born.phase != OUTSIDE:
            return TEMPORARIES
        if died.phase == BACKWARD:
            return ACTIVATIONS
        return TEMPORARIES if is_brief and died.phase == OUTSIDE else OTHER

    def module_of(self, block: Block) -> str:
        return self.marks[block.mark].module or self.label_of(block.born).module

    def phases_of(self, blocks: Sequence[Block], updates: Iterable[int]) -> list[tuple[int, str]]:
        """The times at which the phase changes, as far as these blocks and updates show."""
        start = min((block.lower for block in blocks), default=0)
        end = max((block.upper for block in blocks), default=0)
        tags = {b.upper: b.died for b in blocks if b.died is not None}
        tags |= {b.lower: b.born for b in blocks if b.lower > start}
        phases = {time: self.label_of(tag).phase for time, tag in tags.items()}
        phases |= {time: UPDATE for time in updates if start <= time < end}
        changes: list[tuple[int, str]] = []
        for time, phase in sorted(phases.items()):
            if phase != (changes[-1][1] if changes else OUTSIDE):
                changes.append((time, phase))
        return changes
