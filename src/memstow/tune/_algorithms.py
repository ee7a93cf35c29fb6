"""The algorithms that can run an op, and the results of trying them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from memstow._errors import ArgumentError
from memstow._sizes import format_size, parse_size
from memstow._text import quoted

# Timing is noisy, so algorithms this close count as equally fast.
_TIE = 1.04


@dataclass(frozen=True)
class Algorithm:
    """One way to run an op. All of an op's algorithms take the same arguments."""

    name: str
    run: Callable[..., Any]
    workspace: int | str | None = None
    """The scratch that it needs, if that is known. Above the limit, it is never run."""
    _: KW_ONLY
    fallback: bool = False
    """Whether it is tried only when no other algorithm works."""
    _declared_bytes: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not callable(self.run):
            raise ArgumentError(
                f"an algorithm needs a name and a function; got {quoted((self.name, self.run))}"
            )
        declared = 0 if self.workspace is None else parse_size(self.workspace, "workspace")
        object.__setattr__(self, "_declared_bytes", declared)


Candidates = Iterable[Algorithm | Callable[..., Any]] | Mapping[str, Callable[..., Any]]


class Trial(NamedTuple):
    """The result of trying one algorithm."""

    name: str
    outcome: str
    """One of "ran", "too large", "stopped" (at the limit), "out of memory" and "failed"."""
    scratch_bytes: int = 0
    """Its scratch, as measured or declared. If it was stopped, what it had asked for by then."""
    seconds: float | None = None
    error: str = ""

    def __str__(self) -> str:
        scratch = format_size(self.scratch_bytes)
        return {
            "ran": f"{self.name} takes {1000 * (self.seconds or 0):.3g} ms and {scratch}",
            "too large": f"{self.name} needs {scratch}",
            "stopped": f"{self.name} needs {scratch} or more",
            "out of memory": f"{self.name} ran out of memory",
        }.get(self.outcome, f"{self.name} failed ({self.error})")


def parse_candidates(candidates: Any) -> dict[str, Algorithm]:
    if isinstance(candidates, Mapping):
        candidates = [Algorithm(name, run) for name, run in candidates.items()]
    if not isinstance(candidates, Iterable):
        raise ArgumentError(f"candidates must be a list of Algorithm; got {quoted(candidates)}")
    algorithms: dict[str, Algorithm] = {}
    for each in candidates:
        if not isinstance(each, Algorithm):
            each = Algorithm(getattr(each, "__name__", type(each).__name__), each)
        if algorithms.setdefault(each.name, each) is not each:
            raise ArgumentError(f"two candidates are called {quoted(each.name)}; use Algorithm")
    if not algorithms:
        raise ArgumentError("there are no candidates")
    return algorithms


def ranking(trials: Iterable[Trial], tie: float = _TIE) -> list[Trial]:
    """Sorts the trials that ran, best first.

    Those within a factor `tie` of the fastest go by least scratch, and then by listed order.
    """
    ran = [trial for trial in trials if trial.outcome == "ran"]
    by_time = sorted(ran, key=lambda trial: trial.seconds or 0)
    near = [trial for trial in ran if (trial.seconds or 0) <= tie * (by_time[0].seconds or 0)]
    return sorted(near, key=lambda trial: trial.scratch_bytes >> 20) + by_time[len(near) :]


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means out of memory. PyTorch's and CuPy's are recognized by name."""
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
