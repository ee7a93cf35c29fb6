"""A functional ATen graph, as AOTAutograd hands it over."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from torch.fx import GraphModule, Node

from memstow.torch._compile import internals
from memstow.torch._compile.ir import kernels, ops


@dataclass
class TracedGraph:
    """An inference graph or a joint forward and backward graph, which the passes edit in place."""

    module: GraphModule
    inputs: list[Node]
    tangents: list[Node]
    output_count: int | None
    """How many results are the forward pass's. The rest are gradients. None for inference."""
    backward: set[Node]
    """The nodes that belong to the backward pass."""
    parameters: set[Node] = field(default_factory=set)
    """The inputs that are being trained."""

    @classmethod
    def of(
        cls, module: GraphModule, output_count: int | None = None, weights: Iterable[int] = ()
    ) -> Self:
        """Wraps a graph.

        `weights` has the positions of the parameters and buffers among its inputs.
        """
        placeholders = module.graph.find_nodes(op="placeholder")
        if output_count is None:
            return cls(module, placeholders, [], None, set())
        inputs = [node for node in placeholders if not internals.is_tangent(node)]
        tangents = [node for node in placeholders if internals.is_tangent(node)]
        traced = cls(module, inputs, tangents, output_count, set(tangents))
        traced._find_backward()
        trained = {i for i, gradient in enumerate(traced.gradients) if gradient is not None}
        traced.parameters = {inputs[index] for index in trained.intersection(weights)}
        return traced

    @property
    def outputs(self) -> list[Any]:
        return self._results()[: self.output_count]

    @property
    def gradients(self) -> list[Any]:
        """The gradient's node for each input, or None for an input that gets no gradient."""
        return [] if self.output_count is None else self._results()[self.output_count :]

    def calls_of(self, *targets: Any) -> list[Node]:
        find = self.module.graph.find_nodes
        return [node for target in targets for node in find(op="call_function", target=target)]

    def insert(self, before: Node, function: Any, *arguments: Any, fake: Any) -> Node:
        """Inserts a call ahead of `before`, in the same pass as that node."""
        with self.module.graph.inserting_before(before):
            node = self.module.graph.call_function(function)
        # The arguments are set afterwards, since FX warns of a symbolic size among a new node's.
        node.args = arguments
        node.meta["val"] = fake
        if before in self.backward:
            self.backward.add(node)
        return node

    def copy_input(self, node: Node) -> None:
        """Copies an input at the start of the graph, and points its readers at the copy."""
        first = next(other for other in self.module.graph.nodes if other.op != "placeholder")
        fake = ops.fake_of(node)
        like = fake.new_empty_strided(fake.shape, fake.stride())
        copy = self.insert(first, kernels.exact_copy, node, fake=like)
        self.backward.discard(copy)
        for user in list(node.users):
            if user is not copy and user.op != "output" and node not in ops.written(user):
                user.replace_input_with(node, copy)

    def _results(self) -> list[Any]:
        return list(ops.leaves(self.module.graph.output_node().args[0]))

    def _find_backward(self) -> None:
        nodes = [node for node in self.module.graph.nodes if node.op == "call_function"]
        # A size that was first asked for in backward may be used by a mutation in forward.
        forward = {node for node in self.outputs if isinstance(node, Node)}
        for node in reversed(nodes):
            if node in forward or (ops.written(node) and not internals.is_tagged_backward(node)):
                forward.update([node, *node.all_input_nodes])
        for node in nodes:
            follows = not self.backward.isdisjoint(node.all_input_nodes)
            if follows or (internals.is_tagged_backward(node) and node not in forward):
                self.backward.add(node)


def view_base(node: Node) -> Node:
    """Follows a chain of views back to the node that owns the storage."""
    while ops.is_view(node):
        node = node.all_input_nodes[0]
    return node


def readers(node: Node) -> set[Node]:
    """The nodes that read this one's data, directly or through a view. The output node counts."""
    found, views = set(), [node]
    while views:
        for user in views.pop().users:
            if ops.is_view(user):
                views.append(user)
            elif not ops.is_size_query(user):
                found.add(user)
    return found
