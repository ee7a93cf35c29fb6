"""Groups kernels into chains, given their cuts and the size from which a tensor is too large.

A large tensor is *dissolved* if all its readers can take it slice by slice. Its maker and readers
then form a chain, with whatever lies between them. A chain of the backward pass recomputes the
dissolved tensors that it needs from the forward pass.
"""

import functools
import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from memstow._errors import PlanError
from memstow.torch._compile.ir.program import Value, roots_of
from memstow.torch._compile.ir.sized import Use
from memstow.torch._compile.slicing.axes import Cuts
from memstow.torch._compile.slicing.views import Path
from memstow.torch._compile.slicing.ways import Whole
from memstow.torch._compile.slicing.wiring import Cut, Node, Wiring

# A chain with fewer kernels than this is not halved.
_LEAST_HALVED = 8


@dataclass(eq=False)
class Member:
    """One kernel of a chain."""

    node: Node
    cut: Cut
    is_recomputed: bool
    links: dict[Use, "Link"] = field(default_factory=dict)
    """Its operands that the chain makes itself."""
    sinks: list[int] = field(default_factory=list)
    """The positions of its results that leave the chain, put together from all slices."""

    @functools.cached_property
    def extent(self) -> int:
        return self.cut.extent(self.node.op)


class Link(NamedTuple):
    member: Member
    result: int
    path: Path


@dataclass(eq=False)
class Chain:
    is_backward: bool
    members: list[Member]
    """In the order in which they run."""

    @functools.cached_property
    def operands(self) -> list[Value]:
        uses = (
            use
            for member in self.members
            for use in member.node.op.operands
            if use not in member.links and use not in member.cut.way.blanks
        )
        return list(dict.fromkeys(use.value for use in uses))

    @functools.cached_property
    def results(self) -> list[Value]:
        return [m.node.kernel.results[index] for m in self.members for index in m.sinks]

    @functools.cached_property
    def extent(self) -> int:
        """The most slices that it can have."""
        return min(member.extent for member in self.members if member.sinks)


class Division(NamedTuple):
    """A whole program as chains and single kernels, in an order in which they can run."""

    units: Sequence[Chain | Node]
    dissolved: Collection[Value]

    @property
    def chains(self) -> list[Chain]:
        return [unit for unit in self.units if isinstance(unit, Chain)]


class Divider:
    """Divides one program, whose kernels have these cuts."""

    def __init__(self, wiring: Wiring, cuts: Cuts) -> None:
        self._wiring, self._cuts = wiring, cuts
        self._joints: dict[Use, Path] = {}
        """The operands that are sliced along the same axis as their maker slices them."""
        for node, cut in cuts.items():
            for use, dim in cut.way.operands.items():
                path = wiring.path(use.value, cut.axis(dim))
                if path and self._agrees(node, use.value.storage, path):
                    self._joints[use] = path
        self._levels = self._find_levels()

    def divide(
        self, least_bytes: int, scratchy: Iterable[Node] = (), breaks: Sequence[int] = ()
    ) -> Division:
        """Dissolves the tensors of at least `least_bytes`.

        The `scratchy` kernels are sliced even if nothing of theirs is dissolved. No chain reaches
        across a position in `breaks`.
        """
        wiring = self._wiring

        def place(node: Node) -> Hashable:
            """Only kernels with equal places can share a chain."""
            segment = bisect_right(breaks, node.position)
            return node.is_backward, self._levels[node], node.tangents, segment

        dissolved, groups = set(), [[node] for node in scratchy if node in self._cuts]
        for root, size in wiring.nbytes.items():
            if size >= least_bytes and self._is_read_by_slices(root):
                maker = wiring.maker[root][0]
                later = [node for node in wiring.readers[root] if not _may_recompute(node, maker)]
                if all(place(node) == place(maker) for node in later):
                    dissolved.add(root)
                    groups.append([maker, *wiring.readers[root]])
        by_place: dict[Hashable, list[list[Node]]] = defaultdict(list)
        for group in groups:
            parts = defaultdict(list)
            for node in group:
                if not _is_spare(node):
                    parts[place(node)].append(node)
            for key, part in parts.items():
                by_place[key].append(part)
        candidates = defaultdict(list)
        for node in wiring.nodes:
            if node in self._cuts and not _is_spare(node):
                candidates[place(node)].append(node)
        cores = [
            core for key, parts in by_place.items() for core in self._cores(parts, candidates[key])
        ]
        return Division(_in_order(wiring, self._units(cores, dissolved)), dissolved)

    def halved(self, division: Division, breaks: Sequence[int]) -> list[int]:
        """More breaks: one where each long forward chain is narrowest, and its mirror image."""
        wiring, found = self._wiring, set(breaks)
        for chain in division.chains:
            if chain.is_backward or len(chain.members) < _LEAST_HALVED:
                continue
            nodes = [member.node for member in chain.members]
            spans = {
                root: (node.position, max(_positions(wiring.readers[root], False), default=0))
                for node in nodes
                for root in node.kernel.results
            }

            def width(position: int, spans: dict[Value, tuple[int, int]] = spans) -> int:
                return sum(wiring.nbytes[r] for r, (a, b) in spans.items() if a < position <= b)

            middle, quarter = nodes[len(nodes) // 2].position, len(nodes) // 4
            inner = (node.position for node in nodes[quarter:-quarter])
            position = min(inner, key=lambda each: (width(each), abs(each - middle)))
            before = (r for r, (a, b) in spans.items() if max(a, b) < position)
            readers = (n for r in before if r in division.dissolved for n in wiring.readers[r])
            found |= {position, min(_positions(readers, True), default=position)}
        return sorted(found)

    def _agrees(self, reader: Node, root: Value, path: Path) -> bool:
        if root not in self._wiring.maker:
            return False
        maker, index = self._wiring.maker[root]
        # The gradient of an output that the loss did not use is left out, with all that follows
        # from it alone. A chain can only be left out whole.
        if maker not in self._cuts or (maker.tangents and maker.tangents != reader.tangents):
            return False
        cut = self._cuts[maker]
        dim = cut.way.results[index]
        return isinstance(dim, int) and cut.axis(dim) == path.root

    def _is_read_by_slices(self, root: Value) -> bool:
        wiring = self._wiring
        maker, index = wiring.maker[root]
        if maker not in self._cuts or root in wiring.returned:
            return False
        return (
            not isinstance(self._cuts[maker].way.results[index], Whole)
            and all(node in self._cuts for node in wiring.readers[root])
            and all(
                use in self._joints or use in self._cuts[node].way.blanks
                for node, use in wiring.uses[root]
            )
        )

    def _edges(self, node: Node) -> Iterator[tuple[Node, int]]:
        """The kernels of its own pass that a kernel follows, and 1 if one must finish first."""
        wiring = self._wiring
        if node in self._cuts:
            read = (use for use in node.op.operands if use not in self._cuts[node].way.blanks)
            roots = [(use.value.storage, use in self._joints) for use in read]
        else:
            roots = [(root, False) for root in node.kernel.reads]
        earlier = [(wiring.maker[root][0], joins) for root, joins in roots if root in wiring.maker]
        earlier += [(wiring.node_of[other], False) for other in node.kernel.after]
        for maker, joins in earlier:
            if maker.is_backward == node.is_backward and not _is_spare(maker):
                yield maker, int(maker in self._cuts and not joins)

    def _find_levels(self) -> dict[Node, int]:
        """Numbers the kernels so that none waits for all slices of one with its own number."""
        edges = {node: list(self._edges(node)) for node in self._wiring.nodes}
        levels: dict[Node, int] = {}
        groups = _Groups()
        for node, makers in edges.items():
            levels[node] = max((levels[maker] + step for maker, step in makers), default=0)
            for maker, _ in makers:
                if node in self._cuts and maker in self._cuts and levels[maker] == levels[node]:
                    groups.join(maker, node)
        # A group that nothing holds back moves up to its readers, so that it can share their chain.
        leaving: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        for node, makers in edges.items():
            for maker, step in makers:
                if maker in self._cuts and groups.find(maker) is not groups.find(node):
                    leaving[groups.find(maker)].append((groups.find(node), step))
        for leader in sorted(leaving, key=lambda each: -levels[each]):
            levels[leader] = min(levels[reader] - step for reader, step in leaving[leader])
        return {node: levels[groups.find(node)] for node in edges}

    def _cores(self, parts: list[list[Node]], candidates: list[Node]) -> list[list[Node]]:
        """Merges groups of kernels of one place with all that connects them."""
        spans: list[list[int]] = []
        for first, last in sorted(
            (min(p), max(p)) for p in ([n.position for n in part] for part in parts)
        ):
            if spans and first <= spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], last)
            else:
                spans.append([first, last])
        starts, groups, span_of = [first for first, _ in spans], _Groups(), {}
        for node in candidates:
            index = bisect_right(starts, node.position) - 1
            if index >= 0 and node.position <= spans[index][1]:
                span_of[node] = index
                for maker, _ in self._edges(node):
                    if span_of.get(maker) == index:
                        groups.join(maker, node)
        for first_node, *others in parts:
            for other in others:
                groups.join(first_node, other)
        cores: dict[Node, list[Node]] = {groups.find(part[0]): [] for part in parts}
        for node in span_of:
            cores.get(groups.find(node), []).append(node)
        return list(cores.values())

    def _units(self, cores: list[list[Node]], dissolved: set[Value]) -> list[Chain | Node]:
        """Works back from the program's results, so that nothing is kept which no one needs."""
        wiring = self._wiring
        core_of = {node: index for index, core in enumerate(cores) for node in core}
        members: list[dict[Node, Member]] = [{} for _ in cores]
        effects = {wiring.node_of[other] for node in wiring.nodes for other in node.kernel.after}
        singles = effects | {node for node in wiring.nodes if not node.kernel.is_pure}
        pending = [*wiring.returned, *(root for node in singles for root in node.kernel.reads)]

        def add(first: Node, index: int) -> Member:
            """Adds a kernel to a chain, with those whose results it can take slice by slice."""
            found, new = members[index], []

            def member_for(node: Node) -> Member:
                if node not in found:
                    found[node] = Member(node, self._cuts[node], core_of.get(node) != index)
                    new.append(found[node])
                return found[node]

            member_for(first)
            while new:
                member = new.pop()
                for use in member.node.op.operands:
                    maker, result = wiring.maker.get(use.value.storage, (member.node, 0))
                    is_remade = _may_recompute(first, maker) and not dissolved.isdisjoint(
                        maker.kernel.results
                    )
                    if use in self._joints and (core_of.get(maker) == index or is_remade):
                        member.links[use] = Link(member_for(maker), result, self._joints[use])
                    elif use not in member.cut.way.blanks:
                        pending.extend(use.value.roots)
            return found[first]

        seen = set()
        while pending:
            if (root := pending.pop()) in seen or root not in wiring.maker:
                continue
            seen.add(root)
            node, result = wiring.maker[root]
            if node in core_of:
                member = add(node, core_of[node])
                member.sinks = sorted([*member.sinks, result])
                if isinstance(divisor := member.cut.way.divisor, Use):
                    pending.append(divisor.value)
            elif node not in singles:
                singles.add(node)
                pending.extend(node.kernel.reads)
        chains = [
            Chain(core[0].is_backward, _running_order(found.values()))
            for core, found in zip(cores, members, strict=True)
            if found
        ]
        return [*chains, *singles]


class _Groups:
    """Disjoint sets of kernels."""

    def __init__(self) -> None:
        self._parents: dict[Node, Node] = {}

    def find(self, node: Node) -> Node:
        while (parent := self._parents.get(node, node)) is not node:
            self._parents[node] = self._parents.get(parent, parent)
            node = parent
        return node

    def join(self, one: Node, other: Node) -> None:
        self._parents[self.find(other)] = self.find(one)


def _is_spare(node: Node) -> bool:
    """Whether it is in the backward pass, and needs no gradient. A chain makes its own copy."""
    return node.is_backward and not node.tangents


def _may_recompute(reader: Node, maker: Node) -> bool:
    return reader.is_backward and not maker.tangents


def _positions(nodes: Iterable[Node], is_backward: bool) -> Iterator[int]:
    return (node.position for node in nodes if node.is_backward == is_backward)


def _running_order(members: Collection[Member]) -> list[Member]:
    """The traced order, with each recomputed kernel just before its first reader."""
    ordered: dict[Member, None] = {}
    for member in sorted(members, key=lambda each: each.node.position):
        if member.is_recomputed:
            continue
        needed, pending = {member}, [member]
        while pending:
            makers = {link.member for link in pending.pop().links.values()}
            pending += (new := [m for m in makers if m not in needed and m not in ordered])
            needed.update(new)
        ordered |= dict.fromkeys(sorted(needed, key=lambda each: each.node.position))
    return list(ordered)


def _in_order(wiring: Wiring, units: list[Chain | Node]) -> list[Chain | Node]:
    """Keeps to the traced order where it can. A chain stands where its last kernel stood."""
    maker: dict[Value, Chain | Node] = {}
    position: dict[Chain | Node, int] = {}
    for unit in units:
        maker |= dict.fromkeys(
            unit.results if isinstance(unit, Chain) else unit.kernel.results, unit
        )
        position[unit] = (unit.members[-1].node if isinstance(unit, Chain) else unit).position
    waits, followers = {}, defaultdict(list)
    for unit in units:
        reads = roots_of(unit.operands) if isinstance(unit, Chain) else unit.kernel.reads
        earlier = {maker[root] for root in reads if root in maker}
        if isinstance(unit, Node):
            earlier.update(wiring.node_of[other] for other in unit.kernel.after)
        waits[unit] = len(earlier)
        for other in earlier:
            followers[other].append(unit)
    ready = sorted((position[unit], unit) for unit in units if not waits[unit])
    ordered = []
    while ready:
        ordered.append(unit := heapq.heappop(ready)[1])
        for follower in followers[unit]:
            waits[follower] -= 1
            if not waits[follower]:
                heapq.heappush(ready, (position[follower], follower))
    if len(ordered) != len(units):
        raise PlanError("two chains each need the other's results")
    return ordered
