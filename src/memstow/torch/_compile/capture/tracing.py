"""Takes a graph from Dynamo through AOTAutograd, and links the result to autograd.

What to save for backward depends on the shapes, which are not known until a call. So the
partitioner keeps the joint graph whole, and gives AOTAutograd two stub graphs that never run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from memstow.torch._compile import internals
from memstow.torch._compile.capture.native import native_kernels
from memstow.torch._compile.executor.runner import ForwardContext, Runner, have_gradients
from memstow.torch._compile.executor.staged_backward import StagedBackward, plan_stages
from memstow.torch._compile.ir.traced import TracedGraph
from memstow.torch._compile.lowering.builders import gradient_slots
from memstow.torch._compile.options import Options
from memstow.torch._compile.translation.translator import translate

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter, internals.FakeTensor


def compile_graph(
    module: GraphModule, inputs: list[Any], name: str, options: Options
) -> Callable[..., Any]:
    """Traces a graph with its backward pass, and returns the callable that runs it."""
    compiler = _Compiler(name, options)
    tensors = [item for item in inputs if isinstance(item, torch.Tensor)]
    has_subclasses = any(type(tensor) not in _PLAIN_TYPES for tensor in tensors)
    has_custom_backward = internals.has_custom_backward(module)
    stages = plan_stages(module, inputs)
    inner = [i for stage in stages for i in stage if not isinstance(inputs[i], torch.nn.Parameter)]
    with native_kernels():
        compiled = internals.trace(
            module,
            inputs,
            partition_fn=compiler.partition,
            fw_compiler=compiler.forward,
            bw_compiler=compiler.backward,
            inference_compiler=compiler.inference,
        )
    runner = compiler.training
    if runner is None or has_subclasses:
        return compiled
    program = runner.program
    # Eager gives a hand-written backward zeros for an unused output, and its result need not be
    # zero. So the backward of unused outputs cannot be pruned from such a graph.
    has_custom_backward |= any(not k.is_known and len(k.results) > 1 for k in program.forward)
    prunes = program.is_on_device and program.symbols.are_exact and not has_custom_backward
    can_stage = compiler.inputs_are_independent and all(k.is_pure for k in program.backward)
    return internals.untraced(
        _linked_to_autograd(compiled, runner, prunes, stages if can_stage else [], inner)
    )


class _Compiler:
    """The callbacks that AOTAutograd takes, and the Runner that they share."""

    def __init__(self, name: str, options: Options) -> None:
        self._name = name
        self._options = options
        self.training: Runner | None = None
        self.inputs_are_independent = False

    def inference(self, module: GraphModule, _: object) -> internals.Boxed:
        runner = self._runner(TracedGraph.of(module))
        runner.program.weights = [runner.program.inputs[i] for i in internals.weight_positions()]
        return internals.boxed(runner.infer)

    def partition(
        self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
    ) -> tuple[GraphModule, GraphModule]:
        if not internals.is_whole_joint_graph(joint):
            return internals.partition_region(
                joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
            )
        weights = options.get("static_lifetime_input_indices") or ()
        traced = TracedGraph.of(joint, num_fwd_outputs, weights)
        self.training = self._runner(traced)
        tensor_count = num_fwd_outputs + self.training.saved_count
        return (
            _stub_graph([*["tensor"] * tensor_count, "number"]),
            _stub_graph([None if node is None else "tensor" for node in traced.gradients]),
        )

    def forward(self, *_: object) -> internals.Boxed:
        assert self.training is not None
        self.inputs_are_independent = internals.inputs_are_independent()
        self.training.program.outputs_share_storage = internals.outputs_share_storage()
        return internals.boxed(self.training.forward)

    def backward(self, *_: object) -> internals.Boxed:
        assert self.training is not None
        return internals.boxed(self.training.backward)

    def _runner(self, traced: TracedGraph) -> Runner:
        program = translate(traced, has_budget=self._options.budget is not None)
        return Runner(program, self._name, self._options)


def _stub_graph(results: Sequence[str | None]) -> GraphModule:
    """A graph that only tells AOTAutograd what a pass returns: "tensor", "number" or None."""
    graph = Graph()
    nodes = {kind: graph.call_function(_never_runs) for kind in ("tensor", "number")}
    nodes["number"].meta["val"] = internals.any_symint()
    graph.output([kind and nodes[kind] for kind in results])
    return GraphModule({}, graph)


def _never_runs() -> None:
    raise RuntimeError("memstow's backend cannot be combined with compiled autograd")


def _linked_to_autograd(
    compiled: Callable[..., Any],
    runner: Runner,
    prunes: bool,
    stages: Sequence[Sequence[int]],
    inner: Sequence[int],
) -> Callable[..., Any]:
    """Wraps a compiled graph so that each call sets up the autograd node that it creates.

    With `prunes`, an unused output's gradient arrives as None and not as zeros. The inputs in
    `stages` get their gradients through a StagedBackward when that would save memory. `inner` has
    the positions of the inputs that need a gradient and may not be leaves.
    """
    slots = gradient_slots(runner.program)
    positions = [position for stage in stages for position in stage]

    def call(*arguments: Any) -> Any:
        leaves = [arguments[position] for position in positions if arguments[position].is_leaf]
        staged_backward = (
            StagedBackward() if any(map(internals.takes_gradient_early, leaves)) else None
        )
        passed = staged_backward.staged(arguments, stages) if staged_backward else arguments
        runner.call.accumulates = have_gradients(leaves)
        outputs = compiled(*passed)
        node, context = _find_node(outputs, runner)
        if context is not None:
            node.set_materialize_grads(not prunes)
            context.note_inputs(leaves, [arguments[position] for position in inner])
            if context.audit:
                node.register_prehook(context.note_incoming_gradients)
            if staged_backward:
                context.staged_backward = staged_backward
                slot_of = dict(zip(context.input_ids, slots, strict=False))
                for position in positions:
                    if id(passed[position]) in slot_of:
                        staged_backward.connect(position, slot_of[id(passed[position])])
        return outputs

    return call


def _find_node(outputs: Sequence[Any], runner: Runner) -> tuple[Any, ForwardContext | None]:
    """Finds the autograd node that this call has just created, and its ForwardContext."""
    for output in outputs:
        if isinstance(output, torch.Tensor) and output.requires_grad:
            node, numbers = internals.saved_numbers(output)
            context = numbers[-1] if numbers else None
            if (
                isinstance(context, ForwardContext)
                and context.runner is runner
                and not context.is_linked
            ):
                context.is_linked = True
                return node, context
    return None, None
