"""What `fit` did to each training job, and the compile backend to each graph."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from memstow._categories import format_categories
from memstow._sizes import format_size
from memstow._text import printable

_MOST_NAMES, _MOST_KINDS = 6, 4
_INDENT = " " * 15


@dataclass(frozen=True)
class SliceReport:
    """One chain of ops that runs on a slice of its tensors at a time."""

    is_backward: bool
    ops: Mapping[str, int]
    """How many ops of each kind it has, the most frequent kind first."""
    shape: tuple[int, ...]
    """The shape that its largest tensor would have if it were whole."""
    dim: int
    """The dimension of that tensor along which it is sliced."""
    slices: int

    def __str__(self) -> str:
        kinds = ", ".join(list(self.ops)[:_MOST_KINDS]) + ", ..." * (len(self.ops) > _MOST_KINDS)
        count = sum(self.ops.values())
        return (
            f"{count:,} {'backward ' * self.is_backward}op{'s' * (count != 1)} ({kinds}) in "
            f"{self.slices} slices, along dimension {self.dim} of {_format_shapes([self.shape])}"
        )


@dataclass(frozen=True)
class GraphReport:
    """One compiled graph's plan. Peaks are bytes beyond what is live on entry, scratch included."""

    name: str
    """The function that it was traced from, with its file and line."""
    is_training: bool
    """Whether the figures cover a backward pass too."""
    budget: int | str | None
    peak_bytes_before: int
    """An estimate for eager: the traced order, with each tensor freed after its last use."""
    peak_bytes: int
    in_place: int
    """How many kernels write over one of their inputs."""
    recomputed: Mapping[str, int]
    """How many extra runs there are of each kind of op, the most costly kind first."""
    seconds: float
    """An estimate for running each kernel once."""
    extra_seconds: float
    """An estimate for the extra runs, and for what slicing costs."""
    input_shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes that these figures are for, of the inputs whose sizes vary."""
    worst: "GraphReport | None" = None
    """The report of the call with the highest peak, unless that is the latest."""
    sliced: tuple[SliceReport, ...] = ()
    """The chains that run slice by slice, with `"exact": False`."""
    fused: int = 0
    """How many runs of ops Inductor has compiled, with `"kernels": "inductor"`."""

    def __str__(self) -> str:
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.recomputed.items())
        budget = format_size(self.budget) if isinstance(self.budget, int) else self.budget
        share = self.extra_seconds / self.seconds if self.seconds else 0
        rows = {
            "peak before": format_size(self.peak_bytes_before),
            "peak after": format_size(self.peak_bytes) + (f" (budget: {budget})" if budget else ""),
            "in place": f"{self.in_place:,} ops",
            "recomputed": kinds or "nothing",
        }
        if chains := Counter(map(str, self.sliced)):
            lines = (f"{n} times " * (n > 1) + text for text, n in chains.items())
            rows["sliced"] = f"\n{_INDENT}".join(lines)
        if self.fused:
            rows["fused"] = f"{self.fused:,} ops, by Inductor"
        rows["extra time"] = f"about {self.extra_seconds * 1000:,.1f} ms ({share:.0%})"
        if self.input_shapes:
            rows = {"shapes": _format_shapes(self.input_shapes), **rows}
        if worst := self.worst:
            shapes = f" at {_format_shapes(worst.input_shapes)}" * bool(worst.input_shapes)
            rows["worst call"] = (
                f"{format_size(worst.peak_bytes)}{shapes}, from "
                f"{format_size(worst.peak_bytes_before)}, with "
                f"{worst.extra_seconds * 1000:,.1f} ms of extra time"
            )
        title = f"{printable(self.name)}, {'training' if self.is_training else 'inference'}"
        return _titled(title, rows)


@dataclass(frozen=True)
class JobReport:
    """What `fit` did for the models that share one budget on one device."""

    device: str
    budget: int
    """In bytes. For "auto" it is the room at the time, and for "min" the least that was found."""
    peak_bytes: int
    """The most live tensor bytes on the device since the first step began."""
    by_category: Mapping[str, int]
    """That peak, split into weights, gradients, optimizer state, inputs, activations, temporaries
    and other."""
    recomputed: Mapping[str, int]
    """How many times ops of each layer, by its name in the model, were recomputed in the latest
    step. Ops outside any layer go under the name of the model's class."""
    kept: Mapping[str, str]
    """The layers that have a tensor which cannot be dropped, each with the reason."""
    offloaded_bytes: int
    """The most tensor bytes that were off the device in the latest step."""
    loss_rows: int
    """The rows of the latest cross-entropy that was computed by rows, or 0 if there was none."""
    extra_seconds: float
    """The time that recomputing and copying added to the latest step."""
    total_extra_seconds: float
    """The same, summed over all steps."""
    steps: int
    """The steps of optimizers so far."""
    sliced_rows: int = 0
    """With `exact=False`, the rows of the latest loss that was sliced with its projection."""
    prefill_pieces: int = 0
    """Always 0, since a prompt is never cut into pieces."""
    offloaded_by_category: Mapping[str, int] = field(default_factory=dict)
    """`offloaded_bytes`, split like `by_category`."""
    bytes_read: int = 0
    """The bytes that came back to the device in the latest step."""
    bytes_written: int = 0
    """The bytes that were copied off the device in the latest step."""
    was_refused: bool = False
    """Whether the latest step ended in a `BudgetError`."""

    def actions(self) -> dict[str, str]:
        """Each thing that was done to the latest step, in words."""
        done = {
            "recomputed": _fold_names(self.recomputed),
            "offloaded": self.offloaded_bytes and format_categories(self.offloaded_by_category),
            "moved": (self.bytes_read or self.bytes_written)
            and f"{format_size(self.bytes_read)} read, {format_size(self.bytes_written)} written",
            "by rows": self.loss_rows and f"cross-entropy over {self.loss_rows:,} rows",
            "sliced": self.sliced_rows
            and f"the last projection and its loss, over {self.sliced_rows:,} rows",
        }
        return {label: text for label, text in done.items() if text}

    def __str__(self) -> str:
        rows = {
            "peak": f"{format_size(self.peak_bytes)} (budget: {format_size(self.budget)})",
            "made of": format_categories(self.by_category) or "nothing yet",
            "recomputed": "nothing",
            **self.actions(),
        }
        if self.kept:
            reasons = {
                reason: [name for name in self.kept if self.kept[name] == reason]
                for reason in self.kept.values()
            }
            rows["kept"] = "; ".join(
                f"{_fold_names(names)}: {why}" for why, names in reasons.items()
            )
        rows["extra time"] = f"about {self.extra_seconds * 1000:,.1f} ms in the latest step"
        return _titled(
            f"fit on {self.device}, after {self.steps:,} step{'s' * (self.steps != 1)}", rows
        )


@dataclass(frozen=True)
class Explanation:
    """The result of `memstow.explain`. In each tuple, the one that ran last comes last."""

    graphs: tuple[GraphReport, ...]
    jobs: tuple[JobReport, ...] = ()

    def __str__(self) -> str:
        reports = "\n\n".join(map(str, (*self.jobs, *self.graphs)))
        return reports or "No graph compiled by memstow has run. No model has been fitted."


def _fold_names(names: Iterable[str]) -> str:
    """Joins numbered siblings, so that thirty layers read "30 of model.layers.*"."""
    folded: Counter[str] = Counter()
    for name in names:
        folded[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)] += 1
    texts = [f"{count} of {name}" if "*" in name else name for name, count in folded.items()]
    texts = [re.sub(r" of \*$", " numbered layers", text) for text in texts]
    more = f" and {len(texts) - _MOST_NAMES} more" if len(texts) > _MOST_NAMES else ""
    return printable(", ".join(texts[:_MOST_NAMES])) + more


def _format_shapes(shapes: Sequence[Sequence[int]]) -> str:
    shown = ", ".join(" x ".join(map(str, shape)) for shape in shapes[:_MOST_NAMES])
    return shown + ", ..." * (len(shapes) > _MOST_NAMES)


def _titled(title: str, rows: Mapping[str, str]) -> str:
    return "\n".join([title, *(f"  {label:12} {text}" for label, text in rows.items())])
