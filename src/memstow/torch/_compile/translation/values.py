"""Gives each node and argument of a traced graph a Value."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from memstow.torch._compile import internals
from memstow.torch._compile.ir import ops
from memstow.torch._compile.ir.program import Call, Value, roots_of
from memstow.torch._compile.ir.shapes import Symbols

_LITERALS = int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format


class Values:
    """Creates a Program's values, and gives each a slot in the Program's memory."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._formulas: dict[Hashable, Value] = {}
        self.memory: list[Any] = []
        self.by_node: dict[Node, Any] = {}
        """Each node's Value. A kernel with several results has nested lists of them."""
        self.shape = self.root(None)

    def _new_value(self, fake: object) -> Value:
        value = Value(len(self.memory), self._symbols.layout(fake))
        self.memory.append(None)
        if isinstance(fake, int | torch.SymInt) and self._symbols.determine(fake):
            value.description = self._symbols.extent(fake)
        else:
            value.description = value.layout or value
        return value

    def root(self, fake: object) -> Value:
        value = self._new_value(fake)
        value.roots = (value,)
        return value

    def constant(self, constant: object) -> Value:
        value = self._new_value(constant)
        self.memory[value.slot] = constant
        if all(item is None or isinstance(item, _LITERALS) for item in ops.leaves(constant)):
            value.description = repr(constant)
        return value

    def derived(self, recipe: Call, fake: object, *, is_view: bool = False) -> Value:
        value = self._new_value(fake)
        value.recipe, value.roots = recipe, roots_of(recipe.operands)
        value.base = recipe.operands[0].storage if is_view else None
        return value

    def of(self, argument: Any) -> Value:
        """The Value for an argument: a node, a symbolic size, a container or a constant."""
        if isinstance(argument, Node):
            argument = self.by_node[argument]
        if isinstance(argument, Value):
            return argument
        if isinstance(argument, torch.SymInt):
            extent = self._symbols.extent(argument)
            if extent not in self._formulas:
                recipe = Call(lambda shape: shape(extent), [self.shape])
                self._formulas[extent] = self.derived(recipe, argument)
            return self._formulas[extent]
        if isinstance(argument, dict):
            return self.derived(self.call(dict, (), argument), None)
        if not any(isinstance(x, Node | Value | torch.SymInt | dict) for x in ops.leaves(argument)):
            return self.constant(argument)
        container = list if isinstance(argument, list) else tuple
        items = [*map(self.of, argument)]
        value = self.derived(Call(lambda *real: container(real), items, list), None)
        value.description = tuple(item.description for item in items)
        return value

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Call:
        operands = [*map(self.of, [*args, *kwargs.values()])]
        return Call(by_position(function, kwargs), operands, function, tuple(kwargs))

    def roots(self, fake: object) -> Any:
        """New roots for a kernel's results, nested as `fake` is."""
        return [*map(self.roots, fake)] if isinstance(fake, list | tuple) else self.root(fake)

    def same_view_earlier(self, node: Node) -> Value | None:
        """Finds an earlier value in this chain of views that has the same layout as `node`.

        Backward is full of views that undo each other, and each would otherwise cost a call.
        """
        if not ops.only_rearranges(node):
            return None
        layout, source = self._symbols.layout(ops.fake_of(node)), node
        while layout and ops.only_rearranges(source):
            source = source.all_input_nodes[0]
            if self.by_node[source].layout == layout:
                return self.of(source)
        return None


def by_position(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Wraps a function so that it takes the values of `kwargs` as its last positional operands."""
    function, names = internals.direct(function), tuple(kwargs)
    if not names:
        return function
    count = len(names)

    def call(*operands: Any, **extra: Any) -> Any:
        keywords = dict(zip(names, operands[-count:], strict=True))
        return function(*operands[:-count], **keywords, **extra)

    return call
