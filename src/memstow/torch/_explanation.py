"""What the compile backend did to each graph."""

from collections.abc import Mapping
from dataclasses import dataclass

from memstow._sizes import format_size
from memstow._text import printable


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
    """An estimate for the extra runs."""

    def __str__(self) -> str:
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.recomputed.items())
        budget = format_size(self.budget) if isinstance(self.budget, int) else self.budget
        share = self.extra_seconds / self.seconds if self.seconds else 0
        rows = {
            "peak before": format_size(self.peak_bytes_before),
            "peak after": format_size(self.peak_bytes) + (f" (budget: {budget})" if budget else ""),
            "in place": f"{self.in_place:,} ops",
            "recomputed": kinds or "nothing",
            "extra time": f"about {self.extra_seconds * 1000:,.1f} ms ({share:.0%})",
        }
        title = f"{printable(self.name)}, {'training' if self.is_training else 'inference'}"
        return "\n".join([title, *(f"  {label:12} {text}" for label, text in rows.items())])


@dataclass(frozen=True)
class Explanation:
    graphs: tuple[GraphReport, ...]
    """The one that ran last comes last."""

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.graphs)) or "No graph compiled by memstow has run."
