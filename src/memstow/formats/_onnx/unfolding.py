"""Lays out a model's nodes as one list of ops, with its branches and bodies between fences.

The two branches of an If follow each other, and so share bytes. A body is laid out once, with room
for its largest round. What it reads from outside stays live until its last op.
"""

from collections.abc import Sequence

import onnx
from onnx import TensorProto

from memstow._errors import FormatError
from memstow._text import listed, printable
from memstow.formats._fences import FencedOps
from memstow.formats._onnx.scopes import bodies_of, constants_of, reads_of
from memstow.formats._onnx.shapes import Shapes
from memstow.formats._onnx.tensors import (
    PartialType,
    TensorType,
    attributes_of,
    describe,
    domain_of,
    larger_of,
)
from memstow.planning._graph import Graph, Op

# A body whose state changes shape is gone through once a round, up to this many nodes in all.
_MOST_REPEATED_NODES = 100_000


class Unfolding:
    def __init__(self, shapes: Shapes) -> None:
        self.fenced = FencedOps()
        self.nodes: dict[str, onnx.NodeProto] = {}
        """The node of each op that is not a fence."""
        self.constants: dict[str, None] = {}
        """The weights of the branches and bodies."""
        self._shapes, self._repeated_nodes = shapes, 0
        self._makers: dict[str, onnx.NodeProto] = {}

    def add_graph(self, graph: onnx.GraphProto, given: Sequence[str]) -> None:
        nodes = {node.name: node for node in graph.node}
        self._makers |= {name: node for node in graph.node for name in node.output}
        ops = [
            Op(name, node.op_type, reads_of(node), [*filter(None, node.output)])
            for name, node in nodes.items()
        ]
        # With no sizes yet, this finds cycles and unknown tensors, and sorts the nodes.
        names = [*given, *(tensor for op in ops for tensor in op.outputs)]
        outputs = [entry.name for entry in graph.output]
        for op in Graph(dict.fromkeys(names, 0), ops, inputs=given, outputs=outputs).ops:
            node = nodes[op.name]
            if not any(entry.HasField("g") or entry.graphs for entry in node.attribute):
                self._shapes.infer(node)
                self.nodes[op.name] = node
                self.fenced.add(op)
            elif domain_of(node.domain) or node.op_type not in ("If", "Loop", "Scan"):
                problem = f"{describe(node)}: no control flow but If, Loop and Scan can be planned"
                self._shapes.problems[problem] = None
            elif self._are_known(op.inputs):
                try:
                    (self._add_if if node.op_type == "If" else self._add_loop)(node, op)
                except FormatError:
                    raise
                except (LookupError, ValueError, TypeError) as error:
                    raise FormatError(f"{describe(node)} does not fit its body ({error})") from None

    def _are_known(self, names: Sequence[str]) -> bool:
        return all(name in self._shapes.types for name in names)

    def _add_body(self, body: onnx.GraphProto, op: Op) -> list[str]:
        self._shapes.enter(body)
        self.constants |= dict.fromkeys(constants_of(body))
        self.add_graph(
            body, [*dict.fromkeys([*op.inputs, *(e.name for e in body.input), *constants_of(body)])]
        )
        return [entry.name for entry in body.output]

    def _hint_for(self, node: onnx.NodeProto) -> str:
        """What would choose one branch, since the other may not work with the given sizes."""
        names, seen = [node.input[0]], {node.input[0]}
        for name in names:
            maker = self._makers.get(name)
            fresh = [each for each in (maker.input if maker else ()) if each not in seen]
            names += fresh
            seen.update(fresh)
        scalars = [name for name in names if self._shapes.is_open_scalar(name)]
        options = " ".join(f"--dim {printable(name)}=N" for name in scalars)
        return options and (
            f"an If depends on the input {listed(scalars)}, so both of its branches were tried. "
            f"Give the value that you use ({options}), and only its branch is planned"
        )

    def _add_if(self, node: onnx.NodeProto, op: Op) -> None:
        shapes, bodies = self._shapes, bodies_of(node)
        keys = ["then_branch", "else_branch"]
        if (condition := shapes.value_of(node.input[0])) is not None:
            keys = [keys[0 if condition.all() else 1]]
        copies = [f"{node.name}/then_branch/result {index}" for index in range(len(node.output))]
        self.fenced.add_fence(Op(f"{node.name}/begin", "If", [node.input[0]]))
        hint = self._hint_for(node) if len(keys) == 2 else ""
        try:
            results = [self._add_body(bodies[keys[0]], op)]
            if len(keys) == 2:
                self.fenced.add_fence(Op(f"{node.name}/else", "If", results[0], copies))
                results.append(self._add_body(bodies[keys[1]], op))
        except FormatError as error:
            if not hint or hint in str(error):
                raise
            raise FormatError(f"{error}; {hint}") from None
        if not all(map(self._are_known, results)):
            shapes.problems |= dict.fromkeys(filter(None, [hint]))
            return
        for name, copy, *choices in zip(node.output, copies, *results, strict=True):
            if len(choices) == 1:
                shapes.copy(choices[0], name)
                continue
            a, b = (shapes.types[choice] for choice in choices)
            is_bounded = a != b or not shapes.bounded.isdisjoint(choices)
            for each in (copy, name):
                shapes.add(each, larger_of(a, b), is_bounded=is_bounded)
        aliases = list(zip(copies, node.output, strict=True)) if len(keys) == 2 else []
        read = [*results[-1], *(copy for copy, _ in aliases)]
        self.fenced.add_fence(Op(node.name, "If", read, node.output, alias=aliases))

    def _add_loop(self, node: onnx.NodeProto, op: Op) -> None:
        shapes, body = self._shapes, bodies_of(node)["body"]
        inputs, attributes = [entry.name for entry in body.input], attributes_of(node)
        if node.op_type == "Loop":
            initial, states, rounds = node.input[2:], inputs[2:], self._trip_count(node)
            for entry, element in zip(
                body.input, (TensorProto.INT64, TensorProto.BOOL), strict=False
            ):
                rank = len(entry.type.tensor_type.shape.dim)
                shapes.add(entry.name, TensorType(element, (1,) * rank))
        else:
            count = len(inputs) - attributes["num_scan_inputs"]
            initial, states = node.input[:count], inputs[:count]
            rounds = self._add_slices(node.input[count:], inputs[count:], attributes)
        for source, name in zip(initial, states, strict=True):
            shapes.add(name, shapes.types[source], is_bounded=source in shapes.bounded)
        gathered = {
            name: f"{node.name}/gathered {name}" for name in node.output[len(states) :] if name
        }
        self.fenced.add_fence(
            Op(f"{node.name}/begin", op.op, op.inputs, [*inputs, *gathered.values()])
        )
        if (results := self._add_rounds(node, op, states, rounds)) is None:
            return
        for name, state in zip(node.output, states, strict=False):
            if name:
                shapes.add(name, shapes.types[state], is_bounded=state in shapes.bounded)
        axes = attributes.get("scan_output_axes", [0] * len(results))
        scanned = zip(
            node.output[len(states) :],
            results[len(results) - len(node.output) + len(states) :],
            axes,
            strict=False,
        )
        for name, result, axis in scanned:
            shape = shapes.types[result].shape
            axis %= len(shape) + 1
            partial = PartialType(
                shapes.types[result].element, (*shape[:axis], rounds, *shape[axis:])
            )
            if name and (found := partial.fixed() or shapes.complete(name, partial)):
                # A Loop may end early.
                is_bounded = op.op == "Loop" or not shapes.bounded.isdisjoint([result, *op.inputs])
                for each in (name, gathered[name]):
                    shapes.add(each, found, is_bounded=is_bounded)
        read = [*op.inputs, *inputs, *results, *gathered.values()]
        aliases = [(whole, name) for name, whole in gathered.items()]
        self.fenced.add_fence(Op(node.name, op.op, read, op.outputs, alias=aliases))

    def _trip_count(self, node: onnx.NodeProto) -> int | None:
        count = self._shapes.value_of(node.input[0])
        # Exporters write a huge count for a loop that ends by its condition.
        return None if count is None or count.max() >= 2**31 - 1 else max(int(count.max()), 0)

    def _add_slices(
        self, wholes: Sequence[str], names: Sequence[str], attributes: dict[str, list[int]]
    ) -> int:
        """Adds the slices that a Scan's body takes, and returns the number of rounds."""
        rounds = 0
        for whole, name, axis in zip(
            wholes, names, attributes.get("scan_input_axes", [0] * len(names)), strict=True
        ):
            element, (*shape,) = self._shapes.types[whole]
            rounds = max(rounds, shape.pop(axis))
            self._shapes.add(
                name, TensorType(element, tuple(shape)), is_bounded=whole in self._shapes.bounded
            )
        return rounds

    def _add_rounds(
        self, node: onnx.NodeProto, op: Op, states: Sequence[str], rounds: int | None
    ) -> list[str] | None:
        """Adds the body, and goes through it again while its state grows. Returns its results."""
        shapes, body, fenced, done = self._shapes, bodies_of(node)["body"], self.fenced, 0
        try:
            while self._are_known(results := self._add_body(body, op)):
                done += 1
                has_grown = False
                for state, result in zip(states, results[op.op == "Loop" :], strict=False):
                    before, after = shapes.types[state], shapes.types[result]
                    is_bounded = before != after or result in shapes.bounded
                    has_grown |= larger_of(before, after) != before or (
                        is_bounded and state not in shapes.bounded
                    )
                    shapes.add(state, larger_of(before, after), is_bounded=is_bounded)
                if not has_grown or (rounds is not None and done >= rounds):
                    return results
                self._repeated_nodes += len(body.node) + 1
                if self._repeated_nodes > _MOST_REPEATED_NODES or (rounds is None and done > 8):
                    name = node.input[0] if node.op_type == "Loop" and node.input[0] else "NAME"
                    shapes.problems[
                        f"{describe(node)}: its state keeps growing; give its trip count a value "
                        f"(--dim {name}=N) that needs under {_MOST_REPEATED_NODES:,} nodes in all"
                    ] = None
                    break
                # Further rounds only raise sizes, so their ops are thrown away.
                self.fenced = FencedOps()
        finally:
            self.fenced = fenced
        return None
