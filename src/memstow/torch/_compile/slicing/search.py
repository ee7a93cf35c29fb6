"""Chooses what to slice, and how finely, for one call's shapes.

A *recipe* names a dimension and the size from which tensors are dissolved. Each recipe is first
scheduled with estimated costs. The best are then built and measured, with the largest slices that
their schedule leaves room for.
"""

import functools
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from memstow._errors import PlanError
from memstow.planning._schedule import Schedule
from memstow.runtime._caches import make_room
from memstow.torch._compile.ir.program import Call, Program, Value
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.ir.sized import SizedProgram
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._compile.schedule.profiler import Costs, KernelProfiler, real_roots
from memstow.torch._compile.slicing.axes import Axes, Seed
from memstow.torch._compile.slicing.bodies import LoopMaker, MeasuredLoop
from memstow.torch._compile.slicing.chains import Chain, Divider, Division
from memstow.torch._compile.slicing.estimates import ChainModel, probed_cost
from memstow.torch._compile.slicing.outline import Outline
from memstow.torch._compile.slicing.wiring import Wiring

_MOST_SEEDS, _MOST_THRESHOLDS, _MOST_HALVINGS = 4, 6, 5
# Only tensors within this factor of the largest, or of the budget, are worth dissolving.
_SIZE_RANGE = 64
# Each threshold is at most this share of the one before.
_THRESHOLD_STEP = 0.7
# Times that are estimated to lie within this factor count as alike.
_ALIKE = 1.08
_MOST_BUILT, _MOST_COMPARED = 5, 2
# The search for the lowest peak gives up this share of it for larger slices.
_PRICE_OF_LARGER_SLICES = 0.04
_MOST_SCHEDULED_FOR_LOWEST = 6
_RECIPES_KEPT, _COSTS_KEPT = 4, 2**15
# Leaving less room than this for the caller's loss is not worth a search of its own.
_LEAST_HEADROOM = 2**12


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


class _Draft(NamedTuple):
    """A candidate that is estimated to fit."""

    candidate: _Candidate
    schedule: Schedule
    rooms: Mapping[Chain, int]
    """The scratch that each chain may take."""
    seconds: float


class Slicer:
    """Searches one program, and remembers from shape to shape what worked."""

    def __init__(self, program: Program, profiler: KernelProfiler) -> None:
        self._program, self._profiler = program, profiler
        self._known: dict[Hashable, Costs] = {}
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
                draft = search.draft(recipe, budget, room)
                is_as_good = draft and search.slowdown(draft) <= slowdown * _ALIKE
                if draft and is_as_good and (sliced := search.build(draft, budget, room)):
                    return sliced
            built: list[tuple[Sliced, _Draft]] = []
            for draft in search.drafts(budget, room)[:_MOST_BUILT]:
                if len(built) == _MOST_COMPARED or (
                    built and draft.seconds > built[0][1].seconds * _ALIKE
                ):
                    break
                if sliced := search.build(draft, budget, room):
                    built.append((sliced, draft))
            if built:
                sliced, draft = min(built, key=lambda pair: pair[0].seconds)
                self._recipes.appendleft((draft.candidate.recipe, search.slowdown(draft)))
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
    ) -> "_Search":
        for known in self._known.values():
            while len(known) > _COSTS_KEPT:
                make_room(known, _COSTS_KEPT)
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
                    most_bytes if is_limit else max(most_bytes, 2**26),
                )
                estimates[node.kernel.signature] = probed or cost._replace(is_too_large=False)
        maker = LoopMaker(wiring.sized, real, self._known, most_bytes if is_limit else math.inf)
        measure = functools.partial(self._profiler.costs, inputs, shape)
        return _Search(
            wiring,
            costs if is_limit else estimates,
            estimates,
            maker,
            measure,
            most_bytes,
            accumulates,
        )


class _Search:
    def __init__(
        self,
        wiring: Wiring,
        costs: Costs,
        estimates: Costs,
        maker: LoopMaker,
        measure: Any,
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

    def slowdown(self, draft: _Draft) -> float:
        return draft.seconds / max(self._whole_seconds, 1e-9)

    def drafts(self, budget: int, headroom: int) -> list[_Draft]:
        """The recipes that are estimated to fit, the fastest first."""
        found: list[_Draft] = []
        seen: set[Hashable] = set()
        for recipe in self._recipes(budget):
            last = math.inf
            for candidate in self._with_halvings(recipe, seen):
                best = min((each.seconds for each in found), default=math.inf)
                draft = self._draft(candidate, budget, headroom, best * _ALIKE)
                if draft:
                    found.append(draft)
                if last < math.inf and (not draft or draft.seconds > last):
                    break
                if self._floor(candidate) > budget and candidate.recipe.breaks:
                    break
                last = draft.seconds if draft else last
        return sorted(found, key=lambda draft: draft.seconds)

    def draft(self, recipe: Recipe, budget: int, headroom: int) -> _Draft | None:
        candidate = self._candidate(recipe)
        return candidate and self._draft(candidate, budget, headroom, math.inf)

    def lowest(self) -> Sliced | None:
        seen: set[Hashable] = set()
        candidates = []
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
        draft = _Draft(candidate, schedule, self._rooms(candidate, counts, schedule, limit), 0)
        return self.build(draft, None, 0)

    def build(self, draft: _Draft, budget: int | None, headroom: int) -> Sliced | None:
        """Measures a draft. None if it does not fit after all."""
        outline, loops = draft.candidate.outline, {}
        for chain, model in draft.candidate.models.items():
            try:
                loops[chain] = self._largest_slices(chain, model, draft.rooms[chain])
            except PlanError:
                return None
            if budget is not None and loops[chain].scratch_bytes > draft.rooms[chain]:
                return None
            outline.kernels[chain].call = Call(loops[chain].loop, chain.operands)
        # Without a budget, some kernels that stay whole have had only an estimate so far.
        whole = self._costs | (
            self._measure(only=outline.program.kernels) if budget is None else {}
        )
        costs = outline.costs(whole, {c: (m.scratch_bytes, m.seconds) for c, m in loops.items()})
        flow, _, scheduler = outline.problem(costs, headroom)
        schedule = scheduler.like(draft.schedule)
        if budget is not None and len(schedule.steps) > len({s.op.name for s in schedule.steps}):
            polished = scheduler.within(budget, flow.seconds)
            if polished.peak_bytes <= budget:
                schedule = min(schedule, polished, key=flow.seconds_of)
        if budget is not None and schedule.peak_bytes > budget:
            return None
        return Sliced(outline, loops, costs, schedule, flow.seconds_of(schedule), self.whole)

    def _largest_slices(self, chain: Chain, model: ChainModel, room: int) -> MeasuredLoop:
        """Starts from the estimate, and corrects that by what each attempt really takes."""
        counts, tried = model.counts, dict[int, MeasuredLoop]()
        count = _fewest(model, counts, room)
        while count not in tried:
            loop = tried[count] = self._maker.make(chain, count, room)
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

    def _draft(
        self, candidate: _Candidate, budget: int, headroom: int, most_seconds: float
    ) -> _Draft | None:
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
        drafts = []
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
            drafts.append(_Draft(candidate, schedule, rooms, sum(seconds.get(n, 0) for n in names)))
            if all(_fewest(m, m.counts, rooms[c]) <= unhurt[c] for c, m in models.items()):
                break
        return min(drafts, key=lambda draft: draft.seconds, default=None)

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
    limit = model.at(counts[0]).seconds * _ALIKE
    index = bisect_left(counts, True, key=lambda count: model.at(count).seconds > limit)
    return counts[max(index - 1, 0)]
