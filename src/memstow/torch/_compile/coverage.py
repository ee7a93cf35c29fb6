"""Warns when a budget does not cover all that a compiled function does."""

import contextlib
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterator

from memstow._errors import BudgetWarning
from memstow._pickles import recipe
from memstow.torch._compile import dynamo

_ADVICE = (
    "Compile with fullgraph=True to see the cause, or use memstow.fit, which needs no graph and "
    "bounds a whole training step"
)

# The options objects of the torch.compile calls that have been warned of a graph break. All graphs
# of one call are given the same object, so it identifies the call.
_warned: deque[object] = deque(maxlen=64)


class _Runs(threading.local):
    count = 0
    """How many graphs this thread has started."""


_runs = _Runs()


def note_graph_run() -> None:
    _runs.count += 1


class BudgetedCalls:
    """Gives the context for each call of one compiled function, and warns once if no graph ran.

    It is a class, so that a compiled model can be pickled.
    """

    def __init__(self, has_warned: bool = False) -> None:
        self._has_warned = has_warned

    def __reduce__(self) -> tuple[object, ...]:
        return recipe("budgeted calls", self._has_warned)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        count, handled = _runs.count, sys.exception()
        with dynamo.tracing_through_checkpoints():
            yield
        # Dynamo passes no exception to this context, though one may be on its way out.
        if _runs.count == count and not self._has_warned and sys.exception() is handled:
            self._has_warned = True
            _warn(
                "the budget had no effect, since Dynamo ran the compiled function without a graph. "
                "It does so for PyTorch's own modules under Module.compile(), for code that it "
                "cannot trace, and after too many recompilations"
            )


def warn_of_breaks(options: object) -> None:
    """Warns of graph breaks, once for each torch.compile call."""
    if not any(options is other for other in list(_warned)):
        _warned.append(options)
        _warn(
            "the compiled function has graph breaks, so the budget holds for each graph, and not "
            "for their sum or for the code between them"
        )


def _warn(fault: str) -> None:
    warnings.warn(f"{fault}. {_ADVICE}", BudgetWarning, stacklevel=1)
