"""A small graph as plain data. It is quick to write and to compare, and becomes FX on demand."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from memstow._errors import PlanError
from memstow.torch._compile import internals
from memstow.torch._compile.ir import kernels, ops
from memstow.torch._compile.ir.sized import Operation, Spec

aten = torch.ops.aten

# These steps become an op or not, depending on the strides that the steps before them give.
_INPUT, _RESHAPE, _RESTRIDE, _EXPECT = "input", "reshape", "restride", "expect"


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands for the result of a sketch's step."""

    index: int


class _Step(NamedTuple):
    target: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Sketch:
    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self.outputs: list[Ref] = []

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Ref:
        self._steps.append(_Step(target, args, kwargs))
        return Ref(len(self._steps) - 1)

    def apply(self, op: Operation, arguments: Mapping[str, Any]) -> list[Ref]:
        """Calls an op with named arguments, and returns a Ref for each of its results."""
        args, kwargs = op.split(arguments)
        made = self.call(op.target, *args, **kwargs)
        if len(op.results) == 1:
            return [made]
        return [self.call(operator.getitem, made, index) for index in range(len(op.results))]

    def input(self, spec: Spec) -> Ref:
        return self.call(_INPUT, spec)

    def reshape(self, source: Ref, sizes: Sequence[int]) -> Ref:
        """A view where the strides allow one, and otherwise a copy."""
        return self.call(_RESHAPE, source, tuple(sizes))

    def restride(self, source: Ref, spec: Spec) -> Ref:
        """The source if it has these strides, and otherwise a copy that has."""
        return self.call(_RESTRIDE, source, spec)

    def expect(self, source: Ref, sizes: Sequence[int]) -> Ref:
        """The source. Building the graph raises PlanError unless PyTorch gives it these sizes."""
        return self.call(_EXPECT, source, tuple(sizes))

    def key(self) -> Hashable:
        """Sketches with equal keys compute the same."""
        steps = [(target, args, [*kwargs.items()]) for target, args, kwargs in self._steps]
        return _frozen(steps), tuple(self.outputs)

    def graph(self) -> GraphModule:
        """The FX graph, with a fake tensor for each node, and the inputs in the order of adding."""
        writer = _Writer()
        with writer.mode, internals.below_autograd():
            inputs = {
                i: writer.input(*step.args)
                for i, step in enumerate(self._steps)
                if step.target is _INPUT
            }
            nodes: list[Node] = []

            def resolved(item: Any) -> Any:
                if isinstance(item, list | tuple) and not isinstance(item, Spec):
                    return [*map(resolved, item)]
                return nodes[item.index] if isinstance(item, Ref) else item

            for index, (target, args, kwargs) in enumerate(self._steps):
                named = {name: resolved(item) for name, item in kwargs.items()}
                nodes.append(inputs.get(index) or writer.write(target, resolved(args), named))
        writer.graph.output([nodes[each.index] for each in self.outputs])
        return GraphModule({}, writer.graph)


class _Writer:
    def __init__(self) -> None:
        self.graph, self.mode = Graph(), internals.new_fake_mode()

    def input(self, spec: Spec) -> Node:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        node.meta["val"] = spec.empty()
        return node

    def write(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
        special: dict[str, Callable[..., Node]] = {
            _RESHAPE: self._reshape,
            _RESTRIDE: self._restride,
            _EXPECT: self._expect,
        }
        return (
            special[target](*args)
            if isinstance(target, str)
            else self._call(target, *args, **kwargs)
        )

    def _call(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), ops.fake_of)
        # memstow's own softmax looks at values, which fake tensors lack.
        function = aten._safe_softmax.default if target is kernels.safe_softmax else target
        node = self.graph.call_function(target, args, kwargs)
        try:
            node.meta["val"] = function(*fake_args, **fake_kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise PlanError(f"{ops.kind(node)} cannot run on a slice: {error}") from error
        return node

    def _reshape(self, source: Node, sizes: list[int]) -> Node:
        fake = ops.fake_of(source)
        if list(fake.shape) == sizes:
            return source
        if not fake.is_contiguous() and not internals.can_view(fake, sizes):
            source = self._call(aten.clone.default, source, memory_format=torch.contiguous_format)
        return self._call(kernels.reshaped, source, sizes)

    def _restride(self, source: Node, spec: Spec) -> Node:
        found = Spec.of(ops.fake_of(source))
        if found.strides == spec.strides:
            return source
        if found.has_strides(spec.strides):
            return self._call(kernels.relabelled, source, list(spec.strides))
        return self._call(kernels.restrided, source, list(spec.strides))

    def _expect(self, source: Node, sizes: list[int]) -> Node:
        if (found := list(ops.fake_of(source).shape)) != sizes:
            raise PlanError(f"a slice of {ops.kind(source)} has the sizes {found}, not {sizes}")
        return source


def _frozen(item: Any) -> Hashable:
    if isinstance(item, list | tuple):
        return tuple(map(_frozen, item))
    # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
    return repr(item) if isinstance(item, float | bool | complex) else item
