"""Slices one program for each of its shapes, and starts from what worked for earlier ones."""

import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from memstow.torch._compile.ir.program import Program
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.ir.sized import SizedProgram
from memstow.torch._compile.schedule.profiler import Costs, KernelProfiler, KnownCosts, real_roots
from memstow.torch._compile.slicing.bodies import LoopMaker
from memstow.torch._compile.slicing.estimates import probed_cost
from memstow.torch._compile.slicing.search import ALIKE, Attempt, Recipe, Search, Sliced
from memstow.torch._compile.slicing.wiring import Wiring

_MOST_BUILT, _MOST_COMPARED = 5, 2
_RECIPES_KEPT = 4
# Leaving less room than this for the caller's loss is not worth a search of its own.
_LEAST_HEADROOM = 2**12
# With no budget, the slice that stands in for a large kernel may take this much.
_PROBE_BYTES = 2**26


class Slicer:
    def __init__(self, program: Program, profiler: KernelProfiler) -> None:
        self._program, self._profiler = program, profiler
        self._known: KnownCosts = {}
        self._recipes: deque[tuple[Recipe, float]] = deque(maxlen=_RECIPES_KEPT)
        """Each with its estimated time, as a multiple of the undivided program's."""

    def within(
        self, inputs: Sequence[Any], shape: Shape, costs: Costs, budget: int, *, accumulates: bool
    ) -> Sliced | None:
        """The fastest plan found that fits. No trial behind `costs` took more than the budget."""
        search = self._search(inputs, shape, costs, budget, accumulates)
        headroom = min(3 * search.whole.tangent_bytes, budget // 8)
        for room in (headroom, 0)[: 1 + (headroom >= _LEAST_HEADROOM)]:
            for recipe, slowdown in self._recipes:
                attempt = search.attempt(recipe, budget, room)
                is_as_good = attempt and search.slowdown(attempt) <= slowdown * ALIKE
                if attempt and is_as_good and (sliced := search.build(attempt, budget, room)):
                    return sliced
            built: list[tuple[Sliced, Attempt]] = []
            for attempt in search.attempts(budget, room)[:_MOST_BUILT]:
                if len(built) == _MOST_COMPARED or (
                    built and attempt.seconds > built[0][1].seconds * ALIKE
                ):
                    break
                if sliced := search.build(attempt, budget, room):
                    built.append((sliced, attempt))
            if built:
                sliced, attempt = min(built, key=lambda pair: pair[0].seconds)
                self._recipes.appendleft((attempt.candidate.recipe, search.slowdown(attempt)))
                return sliced
        return None

    def lowest(self, inputs: Sequence[Any], shape: Shape, *, accumulates: bool) -> Sliced | None:
        """The plan with the lowest peak that was found. That peak depends on no measured time."""
        sized = SizedProgram(self._program, shape)
        results = (value for kernel in self._program.kernels for value in kernel.results)
        most_bytes = (
            max((sized.spec(value).nbytes for value in results if value.layout), default=0) // 2
        )
        costs = self._profiler.costs(inputs, shape, most_bytes=most_bytes)
        return self._search(inputs, shape, costs, most_bytes, accumulates, is_limit=False).lowest()

    def _search(
        self,
        inputs: Sequence[Any],
        shape: Shape,
        costs: Costs,
        most_bytes: int,
        accumulates: bool,
        *,
        is_limit: bool = True,
    ) -> Search:
        wiring = Wiring(SizedProgram(self._program, shape))
        real = real_roots(self._program, inputs, shape)
        estimates = dict(costs)
        for node in wiring.nodes:
            cost = estimates.get(node.kernel.signature)
            if cost and cost.is_too_large:
                probed = probed_cost(
                    wiring,
                    node,
                    real,
                    self._known,
                    most_bytes if is_limit else max(most_bytes, _PROBE_BYTES),
                )
                estimates[node.kernel.signature] = probed or cost._replace(is_too_large=False)
        maker = LoopMaker(wiring.sized, real, self._known, most_bytes if is_limit else math.inf)
        measure = functools.partial(self._profiler.costs, inputs, shape)
        return Search(
            wiring,
            costs if is_limit else estimates,
            estimates,
            maker,
            measure,
            most_bytes,
            accumulates,
        )
