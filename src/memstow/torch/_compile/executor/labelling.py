"""Tells a report's recording which module each kernel of a compiled graph comes from."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cachetools import FIFOCache

from memstow._categories import BACKWARD, FORWARD
from memstow._locks import ProcessLock
from memstow.runtime._labels import Label
from memstow.torch._compile.ir.program import Program
from memstow.torch._compile.lowering.executable import Executable

if TYPE_CHECKING:
    from memstow.torch._watch.watcher import Watcher

_MOST_KEPT = 64

_lock = ProcessLock()


class Labeller:
    def __init__(self, program: Program) -> None:
        self._backward_kernels = set(program.backward)
        self._labelled: FIFOCache[tuple[int, str], tuple[Executable, Executable]] = FIFOCache(
            _MOST_KEPT
        )

    def labelled(
        self, executable: Executable, watcher: "Watcher", path: str, *, is_backward: bool
    ) -> Executable:
        """The same executable, with each kernel announced. `path` names the compiled module."""
        key = id(executable), path
        with _lock():
            known = self._labelled.get(key)
        if known is None:
            instructions = list(executable.instructions)
            for index, kernel in enumerate(executable.kernels):
                if kernel is not None:
                    module = ".".join(filter(None, (path, kernel.source.module)))
                    is_call = not is_backward or kernel not in self._backward_kernels
                    label = Label(
                        BACKWARD if is_backward else FORWARD,
                        module,
                        is_call,
                        origin=kernel.source.line,
                    )
                    function = functools.partial(
                        _announced,
                        watcher,
                        watcher.journal.number_of(label),
                        instructions[index].function,
                    )
                    instructions[index] = instructions[index]._replace(function=function)
            # The original is kept too, so that its id stays its own.
            known = executable, executable._replace(instructions=instructions)
            with _lock():
                self._labelled[key] = known
        return known[1]


def _announced(
    watcher: "Watcher", label_number: int, function: Callable[..., Any], *operands: Any
) -> Any:
    watcher.announce(label_number)
    return function(*operands)
