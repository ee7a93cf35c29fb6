"""A Program at one shape as a graph of kernels, each with the ways in which it can be sliced."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from memstow.torch._compile.ir.program import Kernel, Value, roots_of
from memstow.torch._compile.ir.sized import Operation, SizedProgram, Use
from memstow.torch._compile.slicing import views
from memstow.torch._compile.slicing.rules import ways_of
from memstow.torch._compile.slicing.ways import Axis, Way


@dataclass(eq=False)
class Node:
    kernel: Kernel
    position: int
    is_backward: bool
    tangents: frozenset[Value]
    """The outputs' gradients on which it depends."""
    sliceable: Operation | None = None
    ways: Sequence[Way] = field(default_factory=list)

    @property
    def op(self) -> Operation:
        assert self.sliceable is not None
        return self.sliceable


class Cut(NamedTuple):
    """How one kernel is sliced: by which way, and along which part of that way's dimension."""

    way: Way
    outer: int = 1
    inner: int = 1

    def axis(self, dim: int) -> Axis:
        return Axis(dim, self.outer, self.inner)

    def extent(self, op: Operation) -> int:
        return self.way.size(op) // (self.outer * self.inner)


class Wiring:
    def __init__(self, sized: SizedProgram) -> None:
        self.sized, program = sized, sized.program
        self.nodes: list[Node] = []
        self.node_of: dict[Kernel, Node] = {}
        self.maker: dict[Value, tuple[Node, int]] = {}
        """The kernel that makes each root, and which of its results that is."""
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        self.uses: dict[Value, list[tuple[Node, Use]]] = defaultdict(list)
        """Where kernels that can be sliced read each root."""
        self.nbytes: dict[Value, int] = {}
        self.returned = set(roots_of([*program.outputs, *program.gradients]))
        self._views: dict[Value, list[views.View] | None] = {}
        self._paths: dict[tuple[Value, Axis], views.Path | None] = {}
        kernels = [*program.forward, *program.backward]
        ordered = {other for kernel in kernels for other in kernel.after}
        for position, kernel in enumerate(kernels):
            node = Node(kernel, position, position >= len(program.forward), self._tangents(kernel))
            if (
                kernel.is_functional
                and kernel.is_pure
                and not kernel.after
                and kernel not in ordered
            ):
                node.sliceable = sized.operation(kernel.call, kernel.results)
                node.ways = ways_of(node.sliceable) if node.sliceable else []
            self._add(node)

    def views_of(self, value: Value) -> list[views.View] | None:
        if value not in self._views:
            self._views[value] = views.views_of(self.sized, value)
        return self._views[value]

    def path(self, value: Value, axis: Axis) -> views.Path | None:
        """How this axis of a value leads back to its root, if it does."""
        if (value, axis) not in self._paths:
            steps = self.views_of(value)
            self._paths[value, axis] = None if steps is None else views.inward(steps, axis)
        return self._paths[value, axis]

    def _tangents(self, kernel: Kernel) -> frozenset[Value]:
        earlier = [self.maker[root][0] for root in kernel.reads if root in self.maker]
        earlier += [self.node_of[other] for other in kernel.after if other in self.node_of]
        direct = frozenset(self.sized.program.tangents).intersection(kernel.reads)
        return direct.union(*(node.tangents for node in earlier))

    def _add(self, node: Node) -> None:
        self.nodes.append(node)
        self.node_of[node.kernel] = node
        for root in node.kernel.reads:
            self.readers[root].append(node)
        for index, root in enumerate(node.kernel.results):
            self.maker[root] = node, index
            self.nbytes[root] = self.sized.spec(root).nbytes if root.layout else 0
        for use in node.op.operands if node.ways else ():
            self.uses[use.value.storage].append((node, use))
