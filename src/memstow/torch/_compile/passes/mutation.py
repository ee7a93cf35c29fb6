"""Makes the mutation of an input write straight into that input.

Tracing turns `cache[i] += x` into building a whole new cache, which is then copied over the old
one. This pass follows the new cache back to the old, and runs each op on the way in place.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node, map_arg

from memstow._text import words
from memstow.torch._compile import internals
from memstow.torch._compile.ir import ops
from memstow.torch._compile.ir.shapes import Layout, Symbols
from memstow.torch._compile.ir.traced import TracedGraph, readers, view_base
from memstow.torch._compile.passes import in_place

aten = ops.aten

# These views do not depend on their source's strides, and these ops round once at most.
_ANY_STRIDES = words("diagonal permute select slice split squeeze t transpose unbind unsqueeze")
_ROUND_ONCE = words("add copy fill index_copy index_fill index_put masked_fill mul sub zero")


class _Update(NamedTuple):
    """A node that makes a new version of a tensor, and can instead change the old version."""

    new: Node
    old: Node
    writer: Node | None
    """The node that then writes. None for a scatter whose source is already in its place."""


def write_directly(traced: TracedGraph, symbols: Symbols) -> None:
    finder = _Finder(traced, symbols)
    for copy in traced.calls_of(aten.copy_.default):
        if copy in traced.backward or (updates := finder.updates_behind(copy)) is None:
            continue
        copy.replace_all_uses_with(copy.all_input_nodes[0])
        copy.graph.erase_node(copy)
        # The latest comes first, so that each `old` is still in use when its turn comes.
        for update in updates:
            _apply(update)
    for node in traced.calls_of(internals.FUNCTIONAL_CUSTOM_OP):
        if "writes" in node.meta:
            internals.stop_copying(node, node.meta["writes"])


def _apply(update: _Update) -> None:
    new, old, writer = update
    new.replace_all_uses_with(old)
    if writer is new:
        new.meta |= {"writes": [0], "val": None}
        return
    if writer is not None:
        writer.meta.setdefault("writes", []).append(internals.mutated_position(new))
    new.graph.erase_node(new)


class _Finder:
    """Finds the updates that lead from an input to its final value, if all can run in place."""

    def __init__(self, traced: TracedGraph, symbols: Symbols) -> None:
        self._traced = traced
        self._symbols = symbols
        self._position = {node: index for index, node in enumerate(traced.module.graph.nodes)}

    def updates_behind(self, copy: Node) -> list[_Update] | None:
        target, new = copy.args[:2]
        if not (isinstance(target, Node) and isinstance(new, Node) and target.op == "placeholder"):
            return None
        final_readers = readers(view_base(new))
        if not final_readers.isdisjoint(self._traced.backward):
            return None
        if any(reader.op == "output" for reader in final_readers):
            return None
        return self._follow(new, lambda node: node is target, {copy}, is_part=False)

    def _follow(
        self, last: Node, is_first: Callable[[Node], bool], removed: set[Node], *, is_part: bool
    ) -> list[_Update] | None:
        """Follows versions back from `last`, and returns their updates, the latest first.

        `removed` has the later nodes that will no longer read anything. With `is_part`, these are
        versions of a view, whose last one is scattered into the whole.
        """
        updates: list[_Update] = []
        node, has_views, keeps_strides = last, False, True
        while not is_first(node):
            if ops.only_rearranges(node) and node.target is not aten.expand.default:
                node, has_views = node.all_input_nodes[0], True
                continue
            if (found := self._updates_of(node, removed)) is None:
                return None
            new, old = self._layout(node), self._layout(found[0].old)
            if not new or not old or (new.dtype, new.sizes) != (old.dtype, old.sizes):
                return None
            # A part's versions will be views of the whole, which nothing else may keep or read.
            if is_part and not readers(node) <= removed | {each.new for each in updates}:
                return None
            keeps_strides &= new.strides == old.strides if is_part else new == old
            updates += found
            node = found[0].old
        first, final = self._layout(node), self._layout(last)
        if not first or not final or (first.dtype, first.sizes) != (final.dtype, final.sizes):
            return None
        # A view finds its elements by strides, so it is only valid if no version changed those.
        is_same_place = keeps_strides and first.strides == final.strides
        if is_same_place:
            return updates
        versions = {update.new for update in updates}
        suits = is_part and not has_views and all(_suits_any_strides(u, versions) for u in updates)
        return updates if suits else None

    def _updates_of(self, node: Node, removed: set[Node]) -> list[_Update] | None:
        """The update that makes this version, and then those that make the part that it changes."""
        if node.target is operator.getitem:
            writer = node.all_input_nodes[0]
            if writer.target is not internals.FUNCTIONAL_CUSTOM_OP:
                return None
            position = internals.mutated_position(node)
            old = internals.mutated_tensors(writer)[position] if position >= 0 else None
        elif _can_overwrite_first_operand(node):
            writer, old = node, node.all_input_nodes[0]
        else:
            return None
        if old is None:
            return None
        if node.target in in_place.SCATTERS and (part := self._follow_part(node, removed)):
            return [_Update(node, old, None), *part]
        return [_Update(node, old, writer)] if self._is_last_reader(writer, old, removed) else None

    def _follow_part(self, scatter: Node, removed: set[Node]) -> list[_Update] | None:
        whole, part, *place = scatter.args
        if not (isinstance(whole, Node) and isinstance(part, Node)):
            return None
        with ops.fake_of(whole).fake_mode:
            args, kwargs = map_arg(([whole, *place], scatter.kwargs), ops.fake_of)
            layout = self._symbols.layout(in_place.SCATTERS[scatter.target](*args, **kwargs))

        def is_old_part(node: Node) -> bool:
            return view_base(node) is view_base(whole) and self._layout(node) == layout

        return self._follow(part, is_old_part, removed | {scatter}, is_part=True)

    def _is_last_reader(self, writer: Node, old: Node, removed: set[Node]) -> bool:
        """Whether nothing reads the old version after `writer`, which itself reads it only once."""
        root = view_base(old)
        operands = ops.leaves([*writer.args, *writer.kwargs.values()])
        if sum(isinstance(each, Node) and view_base(each) is root for each in operands) > 1:
            return False
        return all(
            self._position[reader] <= self._position[writer] and reader not in self._traced.backward
            for reader in readers(root) - removed
        )

    def _layout(self, node: Node) -> Layout | None:
        return self._symbols.layout(ops.fake_of(node))


def _suits_any_strides(update: _Update, versions: set[Node]) -> bool:
    """Whether an update that was traced on a compact tensor is the same on one with gaps.

    A kernel takes its scalar path there, which rounds a function such as sigmoid differently.
    """
    new, view = update.new, update.old
    if view_base(view) in versions:
        while ops.is_view(view):
            if view.target is not operator.getitem and ops.aten_name(view) not in _ANY_STRIDES:
                return False
            view = view.all_input_nodes[0]
    if new.target in in_place.SCATTERS:
        return True
    name = ops.aten_name(new)
    is_scaled = name in ("add", "sub") and ops.argument(new, "alpha") not in (None, 1)
    return name in _ROUND_ONCE and not is_scaled and not ops.fake_of(new).is_complex()


def _can_overwrite_first_operand(node: Node) -> bool:
    target = node.target
    return (
        ops.is_known(node)
        and 0 in in_place.forms(target)
        and not in_place.needs_like_operands(target)
        and target not in in_place.SPECIAL
        and isinstance(node.args[0], Node)
    )
