"""Turns a traced graph into a Program."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from memstow.torch._compile import internals
from memstow.torch._compile.ir import kernels, ops
from memstow.torch._compile.ir.program import Call, Kernel, Program, Value, roots_of
from memstow.torch._compile.ir.shapes import Symbols, is_planned_device
from memstow.torch._compile.ir.traced import TracedGraph, readers
from memstow.torch._compile.passes import aliasing, in_place, saved_tensors
from memstow.torch._compile.translation.effects import order_effects
from memstow.torch._compile.translation.sources import source_of
from memstow.torch._compile.translation.values import Values, by_position
from memstow.torch._device import interface_for

_CPU = torch.device("cpu")


def translate(traced: TracedGraph, *, has_budget: bool) -> Program:
    """Runs the graph passes on a traced graph, and converts the result to a Program."""
    symbols = Symbols([ops.fake_of(node) for node in traced.inputs], assumes_worst=has_budget)
    mutable_inputs = (
        aliasing.inputs_that_may_change(traced) if has_budget and traced.tangents else []
    )
    saved_tensors.rewrite(traced, symbols)
    aliasing.rewrite(traced, symbols)
    return _Translator(traced, symbols, has_budget).program(mutable_inputs)


def translate_as_is(module: GraphModule) -> Program:
    """Converts a graph that memstow has built itself. It has fixed sizes, and needs no pass."""
    traced = TracedGraph.of(module)
    return _Translator(traced, Symbols([], assumes_worst=True), has_budget=True).program([])


class _Translator:
    """Converts a traced graph node by node: views become derived values, and the rest kernels."""

    def __init__(self, traced: TracedGraph, symbols: Symbols, has_budget: bool) -> None:
        self._traced = traced
        self._symbols = symbols
        self._has_budget = has_budget
        fakes = ops.leaves([*map(ops.fake_of, traced.module.graph.nodes)])
        # A graph on a GPU may hold a few tensors on the CPU too, such as attention's seeds.
        devices = {fake.device for fake in fakes if isinstance(fake, torch.Tensor)} - {_CPU}
        self._is_on_device = len(devices) <= 1 and all(map(is_planned_device, devices))
        self._device = interface_for(devices.pop() if devices and self._is_on_device else _CPU)
        self._values = Values(symbols)
        self._kernels: dict[Node, Kernel] = {}
        self._returned = {node for node in traced.outputs if isinstance(node, Node)}

    def program(self, mutable_inputs: Sequence[Node]) -> Program:
        traced = self._traced
        for node in traced.module.graph.nodes:
            if node.op != "output":
                self._values.by_node[node] = self._translate(node)
        nodes = sorted(self._kernels, key=traced.backward.__contains__)
        writes = {
            self._kernels[n]: [self._values.of(w).storage for w in ops.written(n)] for n in nodes
        }
        random = {self._kernels[node] for node in nodes if ops.is_random(node)}
        order_effects(writes, random, map(self._values.of, mutable_inputs))
        self._restrict_in_place()
        rematerializable = {node: kernel for node, kernel in self._kernels.items() if kernel.remat}
        return Program(
            symbols=self._symbols,
            shape=self._values.shape,
            inputs=[self._values.by_node[node] for node in traced.inputs],
            forward=[self._kernels[node] for node in nodes if node not in traced.backward],
            outputs=[*map(self._values.of, traced.outputs)],
            device=self._device,
            is_on_device=self._is_on_device,
            is_training=traced.output_count is not None,
            tangents=[self._values.by_node[node] for node in traced.tangents],
            backward=[self._kernels[node] for node in nodes if node in traced.backward],
            gradients=[*map(self._values.of, traced.gradients)],
            parameters=frozenset(self._values.by_node[node] for node in traced.parameters),
            checkpointed=self._checkpointed(rematerializable),
            cheap_to_remat=frozenset(
                kernel.results[0]
                for node, kernel in rematerializable.items()
                if node.target is kernels.dropout_scale
            ),
            memory=self._values.memory,
        )

    def _translate(self, node: Node) -> Any:
        fake = ops.fake_of(node)
        if node.op == "placeholder":
            return self._values.root(fake)
        if node.op == "get_attr":
            return self._values.constant(operator.attrgetter(str(node.target))(self._traced.module))
        if node.target is operator.getitem and isinstance(source := node.args[0], Node):
            if isinstance(self._values.by_node[source], list):
                return self._values.by_node[source][node.args[1]]
            return self._values.derived(
                self._values.call(node.target, node.args, {}), fake, is_view=True
            )
        if ops.is_size_query(node) and self._symbols.determine(fake):
            return self._values.of(fake)
        if node not in self._returned and (same := self._values.same_view_earlier(node)):
            return same
        assert callable(node.target)
        call = self._values.call(node.target, node.args, node.kwargs)
        if ops.is_view(node) or (ops.is_arithmetic(node) and node.users):
            return self._values.derived(call, fake, is_view=ops.is_view(node))
        return self._add_kernel(node, call)

    def _add_kernel(self, node: Node, call: Call) -> Any:
        is_known = ops.is_known(node)
        fake = None if ops.written(node) and is_known else ops.fake_of(node)
        tree = self._values.roots(fake)
        results = list(ops.leaves(tree))
        if "writes" in node.meta and is_known:
            function = in_place.forms(node.target)[0].function
            call = Call(by_position(function, node.kwargs), call.operands)
        elif isinstance(tree, list) and (len(tree) != len(results) or not is_known):
            call = call._replace(function=_flattened(call.function, fake))
        destination = _slots(results) if isinstance(tree, list) else tree.slot
        signature = node.target, *node.kwargs, *(value.description for value in call.operands)
        kernel = Kernel(node.name, ops.kind(node), call, results, destination, signature)
        self._kernels[node] = kernel
        kernel.is_known, kernel.source = is_known, source_of(node)
        kernel.saved_in_eager = roots_of(map(self._values.of, node.meta.get("saved_in_eager", ())))
        if not is_known or fake is None:
            kernel.is_check = not (ops.written(node) or ops.is_random(node))
            return self._values.by_node[node.args[0]] if is_known and ops.written(node) else tree  # type: ignore[index]
        if ops.is_random(node):
            self._make_replayable(node, kernel)
            return tree
        if self._device.survives_bad_operands or ops.accepts_zeros(node):
            kernel.trial = call
        kernel.remat, kernel.is_functional = kernel, True
        kernel.in_place = _in_place_calls(kernel, node.target, node.args, node.kwargs)
        if arguments := ops.without_running_statistics(node):
            kernel.remat = self._batch_norm_remat(kernel, arguments)
        return tree

    def _make_replayable(self, node: Node, kernel: Kernel) -> None:
        """Lets a random kernel be profiled and recomputed without advancing the generator.

        For recomputation, the kernel also returns the generator's state from before its draw, and
        its remat kernel draws again from that state.
        """
        if not self._device.takes_private_generators or not (op := ops.with_generator(node)):
            return
        options = {name: value for name, value in node.kwargs.items() if name != "generator"}
        # The state's slot is taken first, since it must directly follow those of the other results.
        state = self._values.root(None)
        draw, operands = self._values.call(op, node.args, options)[:2]
        device, generator = self._device.device, self._device.default_generator()
        kernel.trial = Call(functools.partial(draw, generator=torch.Generator(device)), operands)
        if not self._has_budget and internals.checkpoint_region(node) is None:
            return
        results, destination = kernel.results, kernel.destination
        state.layout = self._symbols.layout(generator.get_state())
        replay = Call(kernels.replaying(draw, device), [state, *operands])
        signature = "replay", kernel.signature
        kernel.remat = _remat_kernel(kernel, replay, results, destination, signature, kernel.trial)
        recording = functools.partial(kernels.recording, draw, is_mask=op is kernels.dropout_mask)
        kernel.call = Call(recording(generator), operands)
        kernel.trial = Call(recording(torch.Generator(device)), operands)
        kernel.results = [*results, state]
        kernel.destination = _slots(kernel.results)

    def _batch_norm_remat(self, kernel: Kernel, arguments: Sequence[Any]) -> Kernel:
        """A kernel that recomputes a batch norm without updating its running statistics again."""
        op = torch.ops.aten._native_batch_norm_legit.no_stats
        call, results = self._values.call(op, arguments, {}), kernel.results[:3]
        trial = kernel.trial and call
        remat = _remat_kernel(kernel, call, results, _slots(results), (op, kernel.signature), trial)
        remat.in_place, remat.is_functional = _in_place_calls(remat, op, arguments, {}), True
        return remat

    def _restrict_in_place(self) -> None:
        """Drops the in-place calls that would overwrite a tensor which someone else may hold.

        Only a known kernel's result, which no unknown op has read, may be overwritten.
        """
        everything = [*self._kernels.values()]
        ours = {result for kernel in everything if kernel.is_known for result in kernel.results}
        ours -= {k.results[0] for n, k in self._kernels.items() if n.target is kernels.exact_copy}
        ours -= {root for kernel in everything if not kernel.is_known for root in kernel.reads}
        for kernel in [*everything, *(k.remat for k in everything if k.remat)]:
            kernel.in_place = {root: f for root, f in kernel.in_place.items() if root in ours}

    def _checkpointed(self, rematerializable: Mapping[Node, Kernel]) -> frozenset[Value]:
        """The values that are made in one of the user's checkpoints and read only inside it."""
        found = set()
        for node, kernel in rematerializable.items():
            region = internals.checkpoint_region(node)
            if region is None or node in self._traced.backward:
                continue
            assert kernel.remat is not None
            parts = node.users if isinstance(self._values.by_node[node], list) else [node]
            for part in parts:
                users = readers(part) - self._traced.backward
                if all(internals.enclosing_checkpoint(user) == region for user in users):
                    found |= {*ops.leaves(self._values.by_node[part])} & {*kernel.remat.results}
        return frozenset(found)


def _in_place_calls(
    kernel: Kernel, op: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[Value, Callable[..., Any]]:
    """Maps each root that the kernel could overwrite to the function that does so."""
    forms, layout = in_place.forms(op), kernel.results[0].layout
    if not forms or layout is None or not in_place.holds_on(op, layout.device):
        return {}
    fakes = [f for f in map(ops.fake_of, ops.leaves(args)) if isinstance(f, torch.Tensor)]
    if any(fake.is_conj() or fake.is_neg() for fake in fakes):
        return {}
    operands = kernel.call.operands
    layouts = {value.layout._replace(offset=0, nbytes=0) for value in operands if value.layout}
    if in_place.needs_like_operands(op) and len(layouts) > 1:
        return {}
    calls: dict[Value, Callable[..., Any]] = {}
    for position, form in forms.items():
        if position >= len(args) or operands[position].layout != layout:
            continue
        storage = operands[position].storage
        others = [v for i, v in enumerate(operands) if i != position and storage in v.roots]
        if storage.layout is None or storage.layout.nbytes != layout.nbytes:
            continue
        if all(form.is_elementwise and other.layout == layout for other in others):
            calls.setdefault(storage, by_position(form.function, kwargs))
    return calls


def _remat_kernel(
    kernel: Kernel,
    call: Call,
    results: Sequence[Value],
    destination: int | slice | None,
    signature: Hashable,
    trial: Call | None,
) -> Kernel:
    """A pure kernel that recomputes the results of one that has side effects."""
    remat = Kernel(
        f"{kernel.name} again", kernel.kind, call, results, destination, signature, trial
    )
    remat.remat, remat.source = remat, kernel.source
    return remat


def _slots(values: Sequence[Value]) -> slice:
    return slice(values[0].slot, values[-1].slot + 1) if values else slice(0, 0)


def _flattened(function: Callable[..., Any], fake: object) -> Callable[..., list[Any]]:
    """Wraps a function with nested results so that it returns a flat list, one item per slot."""
    nesting = _nesting_of(fake)
    return lambda *operands: _flatten(function(*operands), nesting)


def _nesting_of(fake: object) -> Any:
    return [*map(_nesting_of, fake)] if isinstance(fake, list | tuple) else None


def _flatten(real: Any, nesting: Any) -> list[Any]:
    if nesting is None:
        return [real]
    return [leaf for pair in zip(real, nesting, strict=True) for leaf in _flatten(*pair)]
