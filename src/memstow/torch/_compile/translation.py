"""Turns a traced graph into a Program."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from memstow.torch._compile import aliasing, in_place, internals, kernels, ops, savings
from memstow.torch._compile.effects import order_effects
from memstow.torch._compile.program import Call, Kernel, Program, Value, roots_of
from memstow.torch._compile.shapes import Layout, Symbols
from memstow.torch._compile.traced import Traced, readers

_LITERALS = int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format


def translate(traced: Traced, *, has_budget: bool) -> Program:
    symbols = Symbols([ops.fake_of(node) for node in traced.inputs], assumes_worst=has_budget)
    unstable = aliasing.inputs_that_may_change(traced) if has_budget and traced.tangents else []
    savings.rewrite(traced, symbols)
    aliasing.rewrite(traced, symbols)
    return _Translator(traced, symbols, has_budget).program(unstable)


class _Translator:
    def __init__(self, traced: Traced, symbols: Symbols, has_budget: bool) -> None:
        self._traced = traced
        self._symbols = symbols
        self._has_budget = has_budget
        self._memory: list[Any] = []
        self._values: dict[Node, Any] = {}
        """A Value, or for a kernel with several results, nested lists of them."""
        self._kernels: dict[Node, Kernel] = {}
        self._formulas: dict[Hashable, Value] = {}
        self._returned = {node for node in traced.outputs if isinstance(node, Node)}
        self._shape = self._root(None)

    def program(self, unstable: Sequence[Node]) -> Program:
        traced = self._traced
        for node in traced.module.graph.nodes:
            if node.op != "output":
                self._values[node] = self._translate(node)
        nodes = sorted(self._kernels, key=traced.backward.__contains__)
        writes = {self._kernels[n]: [self._value(w).storage for w in ops.written(n)] for n in nodes}
        random = {self._kernels[node] for node in nodes if ops.is_random(node)}
        order_effects(writes, random, map(self._value, unstable))
        self._protect_what_others_hold()
        repeatable = {node: kernel for node, kernel in self._kernels.items() if kernel.repeat}
        return Program(
            symbols=self._symbols,
            shape=self._shape,
            inputs=[self._values[node] for node in traced.inputs],
            forward=[self._kernels[node] for node in nodes if node not in traced.backward],
            outputs=[*map(self._value, traced.outputs)],
            is_on_host=all(
                fake.device.type == "cpu"
                for fake in ops.leaves([*map(ops.fake_of, self._values)])
                if isinstance(fake, torch.Tensor)
            ),
            is_training=traced.output_count is not None,
            tangents=[self._values[node] for node in traced.tangents],
            backward=[self._kernels[node] for node in nodes if node in traced.backward],
            gradients=[*map(self._value, traced.gradients)],
            checkpointed=self._checkpointed(repeatable),
            cheap=frozenset(
                kernel.results[0]
                for node, kernel in repeatable.items()
                if node.target is kernels.dropout_scale
            ),
            memory=self._memory,
        )

    def _translate(self, node: Node) -> Any:
        fake = ops.fake_of(node)
        if node.op == "placeholder":
            return self._root(fake)
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(str(node.target))(self._traced.module))
        if node.target is operator.getitem and isinstance(source := node.args[0], Node):
            if isinstance(self._values[source], list):
                return self._values[source][node.args[1]]
            return self._derived(self._call(node.target, node.args, {}), fake, is_view=True)
        if ops.is_size_query(node) and self._symbols.determine(fake):
            return self._value(fake)
        if same := self._same_view_earlier(node):
            return same
        assert callable(node.target)
        call = self._call(node.target, node.args, node.kwargs)
        if ops.is_view(node) or (ops.is_arithmetic(node) and node.users):
            return self._derived(call, fake, is_view=ops.is_view(node))
        return self._add_kernel(node, call)

    # Values

    def _same_view_earlier(self, node: Node) -> Value | None:
        """Backward is full of views that undo each other, and each would cost a call."""
        if not ops.only_rearranges(node) or node in self._returned:
            return None
        layout, source = self._symbols.layout(ops.fake_of(node)), node
        while layout and ops.only_rearranges(source):
            source = source.all_input_nodes[0]
            if self._values[source].layout == layout:
                return self._value(source)
        return None

    def _new_value(self, fake: object) -> Value:
        value = Value(len(self._memory), self._symbols.layout(fake))
        self._memory.append(None)
        if isinstance(fake, int | torch.SymInt) and self._symbols.determine(fake):
            value.description = self._symbols.extent(fake)
        else:
            value.description = value.layout or value
        return value

    def _root(self, fake: object) -> Value:
        value = self._new_value(fake)
        value.roots = (value,)
        return value

    def _constant(self, constant: object) -> Value:
        value = self._new_value(constant)
        self._memory[value.slot] = constant
        if all(item is None or isinstance(item, _LITERALS) for item in ops.leaves(constant)):
            value.description = repr(constant)
        return value

    def _derived(self, recipe: Call, fake: object, *, is_view: bool = False) -> Value:
        value = self._new_value(fake)
        value.recipe, value.roots = recipe, roots_of(recipe.operands)
        value.base = recipe.operands[0].storage if is_view else None
        return value

    def _value(self, argument: Any) -> Value:
        if isinstance(argument, Node):
            argument = self._values[argument]
        if isinstance(argument, Value):
            return argument
        if isinstance(argument, torch.SymInt):
            extent = self._symbols.extent(argument)
            if extent not in self._formulas:
                recipe = Call(lambda shape: shape(extent), [self._shape])
                self._formulas[extent] = self._derived(recipe, argument)
            return self._formulas[extent]
        if isinstance(argument, dict):
            return self._derived(self._call(dict, (), argument), None)
        if not any(isinstance(x, Node | Value | torch.SymInt | dict) for x in ops.leaves(argument)):
            return self._constant(argument)
        container = list if isinstance(argument, list) else tuple
        items = [*map(self._value, argument)]
        value = self._derived(Call(lambda *real: container(real), items), None)
        value.description = tuple(item.description for item in items)
        return value

    def _call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Call:
        operands = [*map(self._value, [*args, *kwargs.values()])]
        return Call(_by_position(function, kwargs), operands)

    # Kernels

    def _add_kernel(self, node: Node, call: Call) -> Any:
        is_known = ops.is_known(node)
        fake = None if ops.written(node) and is_known else ops.fake_of(node)
        tree = self._results(fake)
        results = list(ops.leaves(tree))
        if "writes" in node.meta:
            function = in_place.forms(node.target)[0].function
            call = call._replace(function=_by_position(function, node.kwargs))
        elif isinstance(tree, list) and (len(tree) != len(results) or not is_known):
            call = call._replace(function=_flattened(call.function, fake))
        place = _slots(results) if isinstance(tree, list) else tree.slot
        signature = node.target, *node.kwargs, *(value.description for value in call.operands)
        kernel = Kernel(node.name, ops.kind(node), call, results, place, signature)
        self._kernels[node] = kernel
        kernel.is_known = is_known
        kernel.spared = roots_of(map(self._value, node.meta.get("spared", ())))
        if not is_known or fake is None:
            return self._values[node.args[0]] if is_known and ops.written(node) else tree  # type: ignore[index]
        if ops.is_random(node):
            self._make_replayable(node, kernel)
            return tree
        kernel.trial = call
        kernel.repeat = kernel
        self._offer_in_place(kernel, node.target, node.args, node.kwargs)
        if arguments := ops.without_running_statistics(node):
            kernel.repeat = self._batch_norm_stand_in(kernel, arguments)
        return tree

    def _results(self, fake: object) -> Any:
        return [*map(self._results, fake)] if isinstance(fake, list | tuple) else self._root(fake)

    def _make_replayable(self, node: Node, kernel: Kernel) -> None:
        if not (op := ops.with_generator(node)):
            return
        options = {name: value for name, value in node.kwargs.items() if name != "generator"}
        # Its slot must come right after the other results'.
        state = self._root(None)
        draw, operands = self._call(op, node.args, options)
        kernel.trial = Call(functools.partial(draw, generator=torch.Generator()), operands)
        if not self._has_budget and internals.checkpoint_region(node) is None:
            return
        results, place = kernel.results, kernel.place
        size = kernels.GENERATOR_STATE_BYTES
        state.layout = Layout(torch.uint8, (size,), (1,), 0, size, size)
        replay = Call(kernels.replaying(draw), [state, *operands])
        kernel.repeat = _stand_in(kernel, replay, results, place, kernel.signature, kernel.trial)
        kernel.call = Call(kernels.recording(draw), operands)
        kernel.results = [*results, state]
        kernel.place = _slots(kernel.results)

    def _batch_norm_stand_in(self, kernel: Kernel, arguments: Sequence[Any]) -> Kernel:
        op = torch.ops.aten._native_batch_norm_legit.no_stats
        call, results = self._call(op, arguments, {}), kernel.results[:3]
        stand_in = _stand_in(kernel, call, results, _slots(results), (op, kernel.signature), call)
        self._offer_in_place(stand_in, op, arguments, {})
        return stand_in

    def _offer_in_place(
        self, kernel: Kernel, op: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        forms, layout = in_place.forms(op), kernel.results[0].layout
        if not forms or layout is None:
            return
        fakes = [f for f in map(ops.fake_of, ops.leaves(args)) if isinstance(f, torch.Tensor)]
        if any(fake.is_conj() or fake.is_neg() for fake in fakes):
            return
        operands = kernel.call.operands
        layouts = {value.layout._replace(offset=0, nbytes=0) for value in operands if value.layout}
        if in_place.needs_like_operands(op) and len(layouts) > 1:
            return
        offers: dict[Value, Callable[..., Any]] = {}
        for position, form in forms.items():
            if position >= len(args) or operands[position].layout != layout:
                continue
            storage = operands[position].storage
            others = [v for i, v in enumerate(operands) if i != position and storage in v.roots]
            if storage.layout is None or storage.layout.nbytes != layout.nbytes:
                continue
            if all(form.is_elementwise and other.layout == layout for other in others):
                offers.setdefault(storage, _by_position(form.function, kwargs))
        kernel.in_place = offers

    def _protect_what_others_hold(self) -> None:
        """Only a known kernel's result, which no unknown op has seen, may be overwritten."""
        everything = [*self._kernels.values()]
        ours = {result for kernel in everything if kernel.is_known for result in kernel.results}
        ours -= {k.results[0] for n, k in self._kernels.items() if n.target is kernels.exact_copy}
        ours -= {root for kernel in everything if not kernel.is_known for root in kernel.reads}
        for kernel in [*everything, *(k.repeat for k in everything if k.repeat)]:
            kernel.in_place = {root: f for root, f in kernel.in_place.items() if root in ours}

    def _checkpointed(self, repeatable: Mapping[Node, Kernel]) -> frozenset[Value]:
        """What a region makes and keeps to itself."""
        found = set()
        for node, kernel in repeatable.items():
            region = internals.checkpoint_region(node)
            if region is None or node in self._traced.backward:
                continue
            assert kernel.repeat is not None
            parts = node.users if isinstance(self._values[node], list) else [node]
            for part in parts:
                users = readers(part) - self._traced.backward
                if all(internals.checkpoint_region(user) == region for user in users):
                    found |= {*ops.leaves(self._values[part])} & {*kernel.repeat.results}
        return frozenset(found)


def _stand_in(
    kernel: Kernel,
    call: Call,
    results: Sequence[Value],
    place: int | slice,
    signature: Hashable,
    trial: Call,
) -> Kernel:
    stand_in = Kernel(f"{kernel.name} again", kernel.kind, call, results, place, signature, trial)
    stand_in.repeat = stand_in
    return stand_in


def _slots(values: Sequence[Value]) -> slice:
    return slice(values[0].slot, values[-1].slot + 1) if values else slice(0, 0)


def _by_position(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Takes the keywords' values as its last operands."""
    function, names = internals.direct(function), tuple(kwargs)
    if not names:
        return function
    count = len(names)

    def call(*operands: Any, **extra: Any) -> Any:
        keywords = dict(zip(names, operands[-count:], strict=True))
        return function(*operands[:-count], **keywords, **extra)

    return call


def _flattened(function: Callable[..., Any], fake: object) -> Callable[..., list[Any]]:
    """Returns exactly one item for each slot."""
    outline = _outline(fake)
    return lambda *operands: _flatten(function(*operands), outline)


def _outline(fake: object) -> Any:
    return [*map(_outline, fake)] if isinstance(fake, list | tuple) else None


def _flatten(real: Any, outline: Any) -> list[Any]:
    if outline is None:
        return [real]
    return [leaf for pair in zip(real, outline, strict=True) for leaf in _flatten(*pair)]
