"""Chooses what to slice, and how finely, for one call's shapes.

A *recipe* names a dimension and the size from which tensors are dissolved. Each recipe is first
scheduled with estimated costs. The best are then built and measured, with the largest slices that
their schedule leaves room for.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from memstow._errors import PlanError
from memstow.planning._schedule import Schedule
from memstow.torch._compile.ir.program import Call, Value
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._compile.schedule.profiler import Costs
from memstow.torch._compile.slicing.axes import Axes, Seed
from memstow.torch._compile.slicing.bodies import LoopMaker, MeasuredLoop
from memstow.torch._compile.slicing.chains import Chain, Divider, Division
from memstow.torch._compile.slicing.estimates import ChainModel
from memstow.torch._compile.slicing.outline import Outline
from memstow.torch._compile.slicing.wiring import Wiring

_MOST_SEEDS, _MOST_THRESHOLDS, _MOST_HALVINGS = 4, 6, 5
# Only tensors within this factor of the largest, or of the budget, are worth dissolving.
_SIZE_RANGE = 64
# Each threshold is at most this share of the one before.
_THRESHOLD_STEP = 0.7
# Times that are estimated to lie within this factor count as alike.
ALIKE = 1.08
# The search for the lowest peak gives up this share of it for larger slices.
_PRICE_OF_LARGER_SLICES = 0.04
_MOST_SCHEDULED_FOR_LOWEST = 6


class Recipe(NamedTuple):
    """What to slice, in terms that hold at every shape."""

    seed: Seed
    threshold: Value
    """Tensors as large as this one are dissolved."""
    breaks: tuple[int, ...] = ()


class Sliced(NamedTuple):
    """A program with chains, measured and scheduled."""

    outline: Outline
    loops: Mapping[Chain, MeasuredLoop]
    costs: Costs
    schedule: Schedule
    seconds: float
    whole: Dataflow
    """The undivided program, with estimates for the kernels that were too large for a trial."""


class _Candidate(NamedTuple):
    recipe: Recipe
    division: Division
    outline: Outline
    models: Mapping[Chain, ChainModel]


class Attempt(NamedTuple):
    """A candidate that is estimated to fit."""

    candidate: _Candidate
    schedule: Schedule
    rooms: Mapping[Chain, int]
    """The scratch that each chain may take."""
    seconds: float


class Search:
    def __init__(
        self,
        wiring: Wiring,
        costs: Costs,
        estimates: Costs,
        maker: LoopMaker,
        measure: Callable[..., Costs],
        most_bytes: int,
        accumulates: bool,
    ) -> None:
        """`costs` are for kernels that stay whole, and `estimates` for those that are sliced."""
        self._wiring, self._costs, self._estimates = wiring, costs, estimates
        self._maker, self._measure, self._accumulates = maker, measure, accumulates
        program, shape = wiring.sized.program, wiring.sized.shape
        self.whole = Dataflow(program, shape, estimates)
        self._whole_seconds = sum(self.whole.seconds[node.kernel.name] for node in wiring.nodes)
        forgotten = self.whole.rules().forgotten
        self._forgotten = frozenset(root for root in wiring.nbytes if root.name in forgotten)
        largest = max(wiring.nbytes.values(), default=0)
        self._axes = Axes(wiring, max(min(largest, most_bytes) // _SIZE_RANGE, 1))
        self._dividers: dict[Seed, Divider] = {}

    def slowdown(self, attempt: Attempt) -> float:
        return attempt.seconds / max(self._whole_seconds, 1e-9)

    def attempts(self, budget: int, headroom: int) -> list[Attempt]:
        """The recipes that are estimated to fit, the fastest first."""
        found: list[Attempt] = []
        seen: set[Hashable] = set()
        for recipe in self._recipes(budget):
            last = math.inf
            for candidate in self._with_halvings(recipe, seen):
                best = min((each.seconds for each in found), default=math.inf)
                attempt = self._attempt(candidate, budget, headroom, best * ALIKE)
                if attempt:
                    found.append(attempt)
                if last < math.inf and (not attempt or attempt.seconds > last):
                    break
                if self._floor(candidate) > budget and candidate.recipe.breaks:
                    break
                last = attempt.seconds if attempt else last
        return sorted(found, key=lambda attempt: attempt.seconds)

    def attempt(self, recipe: Recipe, budget: int, headroom: int) -> Attempt | None:
        candidate = self._candidate(recipe)
        return candidate and self._attempt(candidate, budget, headroom, math.inf)

    def lowest(self) -> Sliced | None:
        seen: set[Hashable] = set()
        candidates: list[tuple[int, int, _Candidate]] = []
        for recipe in self._recipes(math.inf):
            last = math.inf
            for candidate in self._with_halvings(recipe, seen):
                if (floor := self._floor(candidate, with_slices=True)) >= last:
                    break
                candidates.append((last := floor, len(candidates), candidate))
        best: tuple[Schedule, _Candidate, dict[Chain, int]] | None = None
        for floor, _, candidate in sorted(candidates)[:_MOST_SCHEDULED_FOR_LOWEST]:
            if best and floor >= best[0].peak_bytes:
                break
            counts = {chain: model.counts[-1] for chain, model in candidate.models.items()}
            if (found := self._schedule(candidate, counts, 0, 0, is_timed=False)) and (
                not best or found[0].peak_bytes < best[0].peak_bytes
            ):
                best = found[0], candidate, counts
        if best is None:
            return None
        schedule, candidate, counts = best
        limit = int(schedule.peak_bytes * (1 + _PRICE_OF_LARGER_SLICES))
        attempt = Attempt(candidate, schedule, self._rooms(candidate, counts, schedule, limit), 0)
        return self.build(attempt, None, 0)

    def build(self, attempt: Attempt, budget: int | None, headroom: int) -> Sliced | None:
        """Measures a attempt. None if it does not fit after all."""
        outline, loops = attempt.candidate.outline, {}
        for chain, model in attempt.candidate.models.items():
            try:
                loops[chain] = self._best_loop(
                    chain, model, attempt.rooms[chain], is_timed=budget is not None
                )
            except PlanError:
                return None
            if budget is not None and loops[chain].scratch_bytes > attempt.rooms[chain]:
                return None
            outline.kernels[chain].call = Call(loops[chain].loop, chain.operands)
        # Without a budget, some kernels that stay whole have had only an estimate so far.
        whole = self._costs | (
            self._measure(only=outline.program.kernels) if budget is None else {}
        )
        costs = outline.costs(whole, {c: (m.scratch_bytes, m.seconds) for c, m in loops.items()})
        flow, _, scheduler = outline.problem(costs, headroom)
        schedule = scheduler.like(attempt.schedule)
        if budget is not None and len(schedule.steps) > len({s.op.name for s in schedule.steps}):
            polished = scheduler.within(budget, flow.seconds)
            if polished.peak_bytes <= budget:
                schedule = min(schedule, polished, key=flow.seconds_of)
        if budget is not None and schedule.peak_bytes > budget:
            return None
        return Sliced(outline, loops, costs, schedule, flow.seconds_of(schedule), self.whole)

    def _best_loop(
        self, chain: Chain, model: ChainModel, room: int, *, is_timed: bool
    ) -> MeasuredLoop:
        """In inference, a chain of convolutions may be faster and smaller with channels last."""
        convolutions = [
            m
            for m in chain.members
            if m.node.op.name == "convolution" and m.node.op.result.rank == 4
        ]
        may_change = (
            is_timed and len(convolutions) > 1 and not self._wiring.sized.program.is_training
        )
        loops = [
            self._largest_slices(chain, model, room, each)
            for each in (False, True)[: 1 + may_change]
        ]
        return min(loops, key=lambda loop: (loop.scratch_bytes > room, loop.seconds))

    def _largest_slices(
        self, chain: Chain, model: ChainModel, room: int, channels_last: bool
    ) -> MeasuredLoop:
        """Starts from the estimate, and corrects that by what each attempt really takes."""
        counts, tried = model.counts, dict[int, MeasuredLoop]()
        count = _fewest(model, counts, room)
        while count not in tried:
            loop = tried[count] = self._maker.make(chain, count, room, channels_last=channels_last)
            error = loop.scratch_bytes / max(model.at(count).scratch_bytes, 1)
            if not all(body.is_measured for body, _ in loop.bodies):
                error = max(error, 2)
            if loop.scratch_bytes > room:
                counts = [each for each in counts if each > count] or [count]
            count = _fewest(model, counts, room / error)
        fitting = [count for count, loop in tried.items() if loop.scratch_bytes <= room]
        return tried[min(fitting, default=max(tried))]

    def _recipes(self, budget: float) -> Iterator[Recipe]:
        nbytes, thresholds = self._wiring.nbytes, list[Value]()
        for root in self._axes.roots:
            # Whatever is larger than the budget must be dissolved in any case.
            if nbytes[root] > budget:
                thresholds = [root]
            elif not thresholds or nbytes[root] <= nbytes[thresholds[-1]] * _THRESHOLD_STEP:
                thresholds.append(root)
        for threshold in thresholds[:_MOST_THRESHOLDS]:
            for seed in self._axes.first_seeds()[:_MOST_SEEDS]:
                yield Recipe(seed, threshold)

    def _with_halvings(self, recipe: Recipe, seen: set[Hashable]) -> Iterator[_Candidate]:
        """A recipe, and then the same with ever shorter chains. Repeats are left out."""
        for _ in range(_MOST_HALVINGS + 1):
            if (candidate := self._candidate(recipe)) is None:
                return
            key = tuple(tuple(m.cut for m in chain.members) for chain in candidate.models)
            if key in seen:
                return
            seen.add(key)
            yield candidate
            breaks = self._dividers[recipe.seed].halved(candidate.division, recipe.breaks)
            recipe = recipe._replace(breaks=tuple(breaks))

    def _candidate(self, recipe: Recipe) -> _Candidate | None:
        wiring = self._wiring
        if recipe.seed not in self._dividers:
            self._dividers[recipe.seed] = Divider(wiring, self._axes.cuts(recipe.seed))
        least_bytes = wiring.nbytes[recipe.threshold]
        costs = ((node, self._estimates.get(node.kernel.signature)) for node in wiring.nodes)
        scratchy = [node for node, cost in costs if cost and cost.scratch_bytes >= least_bytes]
        try:
            division = self._dividers[recipe.seed].divide(least_bytes, scratchy, recipe.breaks)
        except PlanError:
            return None
        if not division.chains:
            return None
        outline = Outline(wiring.sized, division, self._forgotten, accumulates=self._accumulates)
        models = {chain: ChainModel(chain, self._estimates) for chain in division.chains}
        return _Candidate(recipe, division, outline, models)

    def _floor(self, candidate: _Candidate, *, with_slices: bool = False) -> int:
        """A bound on its peak: the most that one kernel or chain holds at once."""
        nbytes, floor = self._wiring.nbytes, 0
        finest = {
            candidate.outline.kernels[chain]: model.at(model.counts[-1]).scratch_bytes * with_slices
            for chain, model in candidate.models.items()
        }
        for kernel in candidate.outline.program.kernels:
            cost = self._costs.get(kernel.signature)
            held = {*kernel.reads, *kernel.results[bool(kernel.in_place) :]}
            scratch_bytes = cost.scratch_bytes if cost else finest.get(kernel, 0)
            floor = max(floor, scratch_bytes + sum(nbytes.get(root, 0) for root in held))
        return floor

    def _attempt(
        self, candidate: _Candidate, budget: int, headroom: int, most_seconds: float
    ) -> Attempt | None:
        if self._floor(candidate, with_slices=True) > budget:
            return None
        models = candidate.models
        singles = (
            k
            for k in candidate.outline.program.kernels
            if k.name in self.whole.seconds and k.is_pure
        )
        least_seconds = sum(self.whole.seconds[kernel.name] for kernel in singles)
        if least_seconds + sum(m.at(m.counts[0]).seconds for m in models.values()) > most_seconds:
            return None
        # Thin slices leave the most room to keep tensors, and thick ones are the fastest.
        attempts = []
        thinnest = {chain: model.counts[-1] for chain, model in models.items()}
        unhurt = {chain: _most_unhurt(model) for chain, model in models.items()}
        for counts in [thinnest, unhurt][: 1 + (unhurt != thinnest)]:
            found = self._schedule(candidate, counts, budget, headroom)
            if found is None or found[0].peak_bytes > budget:
                break
            schedule, seconds = found
            rooms = self._rooms(candidate, counts, schedule, budget)
            for chain, model in models.items():
                count = _fewest(model, model.counts, rooms[chain])
                seconds[candidate.outline.kernels[chain].name] = model.at(count).seconds
            names = [step.op.name for step in schedule.steps]
            attempts.append(
                Attempt(candidate, schedule, rooms, sum(seconds.get(n, 0) for n in names))
            )
            if all(_fewest(m, m.counts, rooms[c]) <= unhurt[c] for c, m in models.items()):
                break
        return min(attempts, key=lambda attempt: attempt.seconds, default=None)

    def _schedule(
        self,
        candidate: _Candidate,
        counts: Mapping[Chain, int],
        budget: int,
        headroom: int,
        *,
        is_timed: bool = True,
    ) -> tuple[Schedule, dict[str, float]] | None:
        """A schedule with these counts of slices, and the seconds that each of its ops takes."""
        chains = {
            chain: (model.at(counts[chain]).scratch_bytes, model.at(_most_unhurt(model)).seconds)
            for chain, model in candidate.models.items()
        }
        flow, _, scheduler = candidate.outline.problem(
            candidate.outline.costs(self._costs, chains), headroom
        )
        try:
            return scheduler.within(
                budget, flow.seconds if is_timed else {}, is_quick=True
            ), flow.seconds
        except ValueError:
            # A chain needs a tensor that may be neither kept for backward nor recomputed.
            return None

    def _rooms(
        self, candidate: _Candidate, counts: Mapping[Chain, int], schedule: Schedule, limit: int
    ) -> dict[Chain, int]:
        spare = candidate.outline.spare_bytes(schedule, limit)
        return {c: m.at(counts[c]).scratch_bytes + spare[c] for c, m in candidate.models.items()}


def _fewest(model: ChainModel, counts: Sequence[int], room: float) -> int:
    """The lowest of these counts that is estimated to fit, or else the highest."""
    index = bisect_left(counts, True, key=lambda count: model.at(count).scratch_bytes <= room)
    return counts[min(index, len(counts) - 1)]


def _most_unhurt(model: ChainModel) -> int:
    """The most slices that take about as long as the fewest."""
    counts = model.counts
    limit = model.at(counts[0]).seconds * ALIKE
    index = bisect_left(counts, True, key=lambda count: model.at(count).seconds > limit)
    return counts[max(index - 1, 0)]
