"""A Program at one shape, as the Graph and Rules that the planner takes."""

from collections.abc import Iterable
from dataclasses import replace

from memstow.planning._graph import Graph, Op
from memstow.planning._schedule import Rules, Schedule
from memstow.torch._compile.ir.program import END, TURN, Kernel, Program, Value, roots_of
from memstow.torch._compile.ir.shapes import Shape, has_symbols
from memstow.torch._compile.schedule.profiler import SLACK_BYTES, Cost, Costs

_UNMEASURED = Cost(0, 0.0, (), True)


class Dataflow:
    """Combines a Program with the sizes and measured costs of one shape."""

    def __init__(self, program: Program, shape: Shape, costs: Costs) -> None:
        self._program = program
        self._shape = shape
        kernels = program.kernels
        self._costs = {kernel: costs.get(kernel.signature, _UNMEASURED) for kernel in kernels}
        self.seconds = {kernel.name: cost.seconds for kernel, cost in self._costs.items()}
        self._sizes = {value: self._traced_bytes(value) for value in program.tangents}
        self._protected: set[Value] = set()
        for kernel, cost in self._costs.items():
            measured = dict(zip(kernel.results, cost.result_bytes, strict=False))
            for value in kernel.results:
                sizes = self._traced_bytes(value), measured.get(value, 0), self._sizes.get(value, 0)
                self._sizes[value] = max(sizes)
            if not cost.is_as_traced:
                self._protected.update(kernel.results, kernel.reads)
        self._ops = {kernel: self._op(kernel) for kernel in kernels}

    @property
    def tangent_bytes(self) -> int:
        return sum(self._sizes[value] for value in self._program.tangents)

    @property
    def gradient_bytes(self) -> int:
        """The size of the parameters' gradients."""
        return sum(self._sizes[value] for value in self._parameter_gradients())

    @property
    def widest_bytes(self) -> int:
        """The most that one kernel's operands and results take together."""
        held = ({*k.reads, *k.results[bool(k.in_place) :]} for k in self._program.kernels)
        return max((sum(self._sizes.get(root, 0) for root in roots) for roots in held), default=0)

    @property
    def is_training(self) -> bool:
        return self._program.is_training

    @property
    def varying_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The distinct shapes of the inputs whose sizes can differ from call to call."""
        layouts = (value.layout for value in self._program.inputs if value.layout)
        varying = (layout.sizes for layout in layouts if has_symbols(layout.sizes))
        return tuple(dict.fromkeys(tuple(map(self._shape, sizes)) for sizes in varying))

    def seconds_of(self, schedule: Schedule) -> float:
        return sum(self.seconds.get(op.name, 0) for op, _ in schedule.steps)

    def describe(self, op_name: str) -> str:
        """An op's kind and the shape of its result, such as "mm with a result of 8 x 512"."""
        kernel = next(kernel for kernel in self._ops if kernel.name == op_name)
        sizes = next((value.layout.sizes for value in kernel.results if value.layout), ())
        shape = " x ".join(f"{self._shape(size):,}" for size in sizes)
        return f"{kernel.kind} with a result of {shape}" if sizes else kernel.kind

    def graph(
        self, *, holds_tangents: bool = False, accumulates: bool = False, headroom: int = 0
    ) -> Graph:
        """Builds the graph to schedule.

        `holds_tangents` keeps the tangents live to the end. With `accumulates`, the parameters'
        gradients are consumed one by one, and not kept. `headroom` is the bytes left free between
        forward and backward, for the caller's loss.
        """
        program = self._program
        taken = program.device.bytes_taken
        tensors = {value.name: taken(size) for value, size in self._sizes.items()}
        for kernel, cost in self._costs.items():
            tensors[_scratch(kernel.name)] = cost.scratch_bytes + taken(SLACK_BYTES)
        ops = [self._ops[kernel] for kernel in program.forward]
        outputs, end_scratch = program.outputs, 0
        if program.is_training:
            # Autograd pads each view's gradient to the whole result, and adds that to a total.
            summing = 3 * self.tangent_bytes * program.outputs_share_storage
            tensors[_scratch(TURN)] = headroom + summing
            written = [*self._names(program.tangents), _scratch(TURN)]
            ops.append(Op(TURN, "", self._names(roots_of(program.outputs)), written))
            consumed = self._parameter_gradients() if accumulates else set()
            ops += self._backward_ops(consumed)
            outputs = [value for value in program.gradients if value.storage not in consumed]
            outputs += program.tangents if holds_tangents else ()
            end_scratch = self._gradient_copies()
        tensors[_scratch(END)] = end_scratch + taken(SLACK_BYTES)
        ops.append(Op(END, "", self._names(roots_of(outputs)), [_scratch(END)]))
        return Graph(tensors, ops)

    def _parameter_gradients(self) -> set[Value]:
        """The roots of the gradients that go to parameters alone, and that backward computes."""
        program = self._program
        pairs = list(zip(program.inputs, program.gradients, strict=False))
        made = {value for kernel in program.backward for value in kernel.results}
        others = {
            gradient.storage for source, gradient in pairs if source not in program.parameters
        }
        return {gradient.storage for _, gradient in pairs} & made - others

    def _backward_ops(self, consumed: set[Value]) -> list[Op]:
        """The backward kernels, with an op that reads each of `consumed` in autograd's order."""
        ops: list[Op] = []
        previous: list[str] = []
        for kernel in self._program.backward:
            ops.append(self._ops[kernel])
            if ready := [value.name for value in kernel.results if value in consumed]:
                ops.append(Op(f"<accumulate {ready[0]}>", "", ready, [], after=previous))
                previous = [ops[-1].name]
        return ops

    def as_in_eager(self, graph: Graph) -> tuple[Graph, Rules]:
        """The graph and rules that model eager: nothing in place, and all that eager saves."""
        saved_in_eager = {
            kernel.name: self._names(kernel.saved_in_eager) for kernel in self._program.backward
        }
        ops = [
            replace(op, inputs=[*op.inputs, *saved_in_eager.get(op.name, ())], inplace=())
            for op in graph.ops
        ]
        rules = self.rules()
        checkpointed = frozenset(self._names(self._program.checkpointed))
        return replace(graph, ops=ops), replace(rules, forgotten=checkpointed)

    def rules(self) -> Rules:
        """Says which ops can be recomputed, and which tensors must not be saved for backward."""
        program = self._program
        listed = [*program.forward, *program.backward]
        remat_ops = {kernel.name: self._ops[kernel.remat] for kernel in listed if kernel.remat}
        if not program.is_training:
            return Rules(remat_ops)
        forgotten = program.checkpointed | program.cheap_to_remat
        needed = {root for kernel in program.backward for root in kernel.reads}
        needed.update(roots_of(program.gradients))
        for kernel in reversed(program.forward):
            if kernel.remat and any(r in needed and r in forgotten for r in kernel.results):
                needed.update(kernel.remat.reads)
        # The caller may change an output that eager's backward would not read.
        forgotten |= {value.storage for value in program.outputs} - needed
        return Rules(remat_ops, TURN, frozenset(self._names(forgotten)))

    def _op(self, kernel: Kernel) -> Op:
        pairs = [
            (root.name, kernel.results[0].name)
            for root in kernel.in_place
            if self._sizes[root] == self._sizes[kernel.results[0]]
            and self._protected.isdisjoint((root, kernel.results[0]))
        ]
        return Op(
            kernel.name,
            kernel.kind,
            self._names(kernel.reads),
            [*self._names(kernel.results), _scratch(kernel.name)],
            inplace=pairs,
            after=[other.name for other in kernel.after],
        )

    def _names(self, roots: Iterable[Value]) -> list[str]:
        """The names of these roots in the graph, leaving out those in the caller's memory."""
        return [root.name for root in roots if root in self._sizes]

    def _traced_bytes(self, value: Value) -> int:
        if value.layout is None or value.layout.device != self._program.device.device:
            return 0
        return max(self._shape(value.layout.nbytes), 0)

    def _gradient_copies(self) -> int:
        """The bytes that autograd will need to copy gradients into `.grad`.

        It copies a gradient that is not laid out like its input, or that does not own its storage.
        """
        program = self._program
        ours = {value for kernel in program.backward for value in kernel.results}
        kept_bytes = transient_bytes = 0
        for source, gradient in zip(program.inputs, program.gradients, strict=False):
            if source.layout is None or gradient.layout is None:
                # A sparse gradient is copied too, unless it is the only holder of its bytes.
                kept_bytes += self._sizes.get(gradient.storage, 0)
                continue
            size = self._shape(source.layout.element_count) * source.layout.dtype.itemsize
            if gradient.storage not in ours or self._sizes[gradient.storage] != size:
                kept_bytes += size
            elif _significant_strides(source, self._shape) != _significant_strides(
                gradient, self._shape
            ):
                transient_bytes = max(transient_bytes, size)
        return kept_bytes + transient_bytes


def _scratch(op_name: str) -> str:
    return f"{op_name} scratch"


def _significant_strides(value: Value, shape: Shape) -> list[int]:
    """The strides of the axes longer than 1. The others' strides mean nothing."""
    assert value.layout is not None
    axes = zip(value.layout.sizes, value.layout.strides, strict=True)
    return [shape(stride) for size, stride in axes if shape(size) != 1]
