"""Gives kernels cuts that agree, by spreading one tensor's dimension over the graph."""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from memstow.torch._compile.ir.program import Value
from memstow.torch._compile.slicing import views
from memstow.torch._compile.slicing.ways import Axis, Way
from memstow.torch._compile.slicing.wiring import Cut, Node, Wiring

Cuts = dict[Node, Cut]


class Seed(NamedTuple):
    """A dimension of a root, or of a view of it. It means the same at every shape."""

    value: Value
    dim: int


class Family(NamedTuple):
    """The kernels that one dimension reaches, such as the batch."""

    cuts: Cuts
    saved_bytes: float
    """How much smaller their results can be made, in all."""


class Axes:
    def __init__(self, wiring: Wiring, least_bytes: int) -> None:
        """Only tensors of at least `least_bytes` start a family."""
        self._wiring = wiring
        self._depths = _downstream_bytes(wiring)
        roots = (root for root, size in wiring.nbytes.items() if size >= least_bytes)
        self.roots = sorted(roots, key=lambda root: -wiring.nbytes[root])
        """The large tensors, the largest first."""
        self._families: dict[tuple[Value, Axis], Family] = {}
        self._seeds = {root: list(self._seeds_of(root)) for root in self.roots}

    def first_seeds(self) -> list[Seed]:
        """The dimensions of the largest tensors that can be sliced, the most promising first."""
        found: dict[Hashable, Seed] = {}
        roots = [root for root in self.roots if self._seeds[root]]
        for root in roots:
            if 2 * self._wiring.nbytes[root] > self._wiring.nbytes[roots[0]]:
                for seed in self._seeds[root]:
                    found.setdefault(self._kind(seed), seed)
        by_family = {id(self._family(seed)): seed for seed in reversed(found.values())}
        return sorted(by_family.values(), key=lambda seed: -self._family(seed).saved_bytes)

    def cuts(self, first: Seed) -> Cuts:
        """Slices along this seed, and its repeats in other layers. Other tensors get their best."""
        if first not in self._seeds.get(first.value.storage, ()):
            return {}
        cuts, kind = dict(self._family(first).cuts), self._kind(first)
        for only_repeats in (True, False):
            for root in self.roots:
                if self._wiring.maker[root][0] in cuts:
                    continue
                seeds = (s for s in self._seeds[root] if not only_repeats or self._kind(s) == kind)
                if best := max(map(self._family, seeds), key=lambda f: f.saved_bytes, default=None):
                    cuts = best.cuts | cuts
        return cuts

    def _kind(self, seed: Seed) -> Hashable:
        maker = self._wiring.maker[seed.value.storage][0]
        return maker.kernel.kind, self._wiring.sized.spec(seed.value).sizes, seed.dim

    def _seeds_of(self, root: Value) -> Iterator[Seed]:
        wiring, seen = self._wiring, set()
        for value in dict.fromkeys([root, *(use.value for _, use in wiring.uses[root])]):
            for dim, size in enumerate(wiring.sized.spec(value).sizes if root.layout else ()):
                path = wiring.path(value, Axis(dim)) if size > 1 else None
                if path and path.root not in seen and any(self._from_maker(root, path.root)):
                    seen.add(path.root)
                    yield Seed(value, dim)

    def _family(self, seed: Seed) -> Family:
        path = self._wiring.path(seed.value, Axis(seed.dim))
        assert path is not None
        start = seed.value.storage, path.root
        if start not in self._families:
            cuts, saved_bytes = self._spread(*start), 0.0
            made = [
                (use.value, cut.axis(dim), cut.extent(node.op))
                for node, cut in cuts.items()
                for use, dim in zip(node.op.results, cut.way.results, strict=True)
                if use and isinstance(dim, int)
            ]
            for root, _, extent in made:
                if all(reader in cuts for reader in self._wiring.readers[root]):
                    saved_bytes += self._wiring.nbytes[root] * (1 - 1 / extent)
            family = self._families[start] = Family(cuts, saved_bytes)
            for root, axis, _ in made:
                self._families.setdefault((root, axis), family)
        return self._families[start]

    def _spread(self, root: Value, axis: Axis) -> Cuts:
        """Two ways may reach one kernel, as queries and keys both reach attention's scores.

        The way that comes through the larger tensor wins, and then the one that leads further.
        """
        wiring, order = self._wiring, itertools.count()
        cuts: Cuts = {}
        offers: list[tuple[int, int, int, Node, Cut]] = []
        seen: set[tuple[Value, Axis]] = set()

        def reach(root: Value, axis: Axis) -> None:
            if (root, axis) not in seen:
                seen.add((root, axis))
                for node, cut in (*self._from_maker(root, axis), *self._from_readers(root, axis)):
                    rank = -wiring.nbytes.get(root, 0), -self._depths[cut.way], next(order)
                    heapq.heappush(offers, (*rank, node, cut))

        reach(root, axis)
        while offers:
            *_, node, cut = heapq.heappop(offers)
            if node in cuts:
                continue
            cuts[node] = cut
            for result, dim in zip(node.op.results, cut.way.results, strict=True):
                if result and isinstance(dim, int):
                    reach(result.value, cut.axis(dim))
            for use, dim in cut.way.operands.items():
                if path := wiring.path(use.value, cut.axis(dim)):
                    reach(use.value.storage, path.root)
        return cuts

    def _from_maker(self, root: Value, axis: Axis) -> Iterator[tuple[Node, Cut]]:
        if root in self._wiring.maker:
            node, index = self._wiring.maker[root]
            yield from _offers(node, [w for w in node.ways if w.results[index] == axis.dim], axis)

    def _from_readers(self, root: Value, axis: Axis) -> Iterator[tuple[Node, Cut]]:
        for node, use in self._wiring.uses[root]:
            steps = self._wiring.views_of(use.value)
            if found := steps is not None and views.outward(steps, axis):
                ways = [way for way in node.ways if way.operands.get(use) == found.dim]
                yield from _offers(node, ways, found)


def _offers(node: Node, ways: Sequence[Way], axis: Axis) -> Iterator[tuple[Node, Cut]]:
    for way in ways:
        if axis[1:] == (1, 1) or not way.has_offsets:
            yield node, Cut(way, axis.outer, axis.inner)


def _downstream_bytes(wiring: Wiring) -> dict[Way, int]:
    """For each way, the bytes of the results on the longest path that follows its dimension."""
    depths: dict[Way, int] = {}
    for node in reversed(wiring.nodes):
        for way in node.ways:
            depths[way] = 0
            for result, dim in zip(node.op.results, way.results, strict=True):
                if not result or not isinstance(dim, int):
                    continue
                further = (
                    depths[next_way]
                    for reader, use in wiring.uses[result.value]
                    for next_way in reader.ways
                    if use in next_way.operands
                    and _shows(wiring, result.value, dim, use.value, next_way.operands[use])
                )
                depths[way] = max(depths[way], result.spec.nbytes + max(further, default=0))
    return depths


def _shows(wiring: Wiring, root: Value, root_dim: int, view: Value, view_dim: int) -> bool:
    """Whether one of the two dimensions lies within the other."""
    path, steps = wiring.path(view, Axis(view_dim)), wiring.views_of(view)
    if path or steps is None:
        return bool(path and path.root.dim == root_dim)
    found = views.outward(steps, Axis(root_dim))
    return bool(found and found.dim == view_dim)
