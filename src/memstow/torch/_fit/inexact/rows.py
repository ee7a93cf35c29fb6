"""Values that follow from a model's last projection row by row, and so can be made in slices.

A *row* is one position's logits. A `Node` says how to make a value, whole or for some of its rows.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from memstow.torch._device import interface_for

# At most this many float32 tensors of a slice's size are live at once, besides one for each step.
_TENSORS_PER_SLICE = 4
# Each slice reads the whole weight, so a thinner one would spend its time on that.
_LEAST_ROWS = 32

Call = Callable[..., Tensor]


class Host(Protocol):
    """What a projection asks of the job that it belongs to."""

    def rows_per_slice(self, rows: int, classes: int, step_count: int, fixed_bytes: int) -> int:
        """Notes that a loss is being sliced, and says how many rows a slice may have."""


class Watch:
    """Whether the program wants the gradient of any value that follows from one projection."""

    def __init__(self) -> None:
        self.is_observed = False
        self._tensors: list[weakref.ref[Tensor]] = []

    def add(self, tensor: Tensor) -> None:
        self._tensors.append(weakref.ref(tensor))

    def wants_gradient(self) -> bool:
        # `backward(inputs=...)` retains a gradient without a call that could be heard.
        tensors = (each() for each in self._tensors)
        return self.is_observed or any(each is not None and each.retains_grad for each in tensors)


@dataclass(eq=False)
class Node:
    """A projection, a move of rows, or an op that treats rows apart."""

    call: Call
    operands: tuple["Node | Tensor", ...]
    """The tensors among these are copies, which nothing changes."""
    leading_shape: torch.Size
    host: Host
    watch: Watch | None = None
    """A projection has one."""
    moved_rows: Tensor | None = None
    """For a move, the row of its operand that each of its rows is."""
    has_gradient: bool = False

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max((each.depth for each in self.operands if isinstance(each, Node)), default=0)

    @property
    def is_projection(self) -> bool:
        return self.watch is not None

    def moved(self, rows: Tensor, has_gradient: bool) -> "Node":
        return Node(torch.clone, (self,), rows.shape, self.host, None, rows.flatten(), has_gradient)

    def watches(self) -> list[Watch]:
        return [each.watch for each in self.with_sources() if each.watch]

    def with_sources(self, *, only_gradients: bool = False) -> list["Node"]:
        found, waiting = {self: None}, [self]
        while waiting:
            for each in waiting.pop().operands:
                is_source = isinstance(each, Node) and (each.has_gradient or not only_gradients)
                if is_source and isinstance(each, Node) and each not in found:
                    found[each] = None
                    waiting.append(each)
        return list(found)

    def leaves(self) -> list[Tensor]:
        """The tensors that its gradient goes to."""
        nodes = self.with_sources(only_gradients=True)
        tensors = (each for node in nodes for each in node.operands if isinstance(each, Tensor))
        return list({id(each): each for each in tensors if each.requires_grad}.values())


def slice_bytes(rows: int, classes: int, step_count: int) -> int:
    return rows * classes * 4 * (_TENSORS_PER_SLICE + step_count)


def rows_within(room: int, classes: int, step_count: int) -> int:
    return max(_LEAST_ROWS, room // slice_bytes(1, classes, step_count))


class _Slice:
    """Makes some rows of a node. With `points`, it keeps the graph from those tensors on."""

    def __init__(self, points: dict[int, Tensor] | None = None) -> None:
        self._points = points
        self._made: dict[tuple[Node, int], tuple[Tensor, Tensor]] = {}
        self.projected: list[tuple[Node, Tensor, Tensor]] = []
        """Each projection that needs a gradient, with its rows and their logits."""

    def make(self, node: Node, rows: Tensor) -> Tensor:
        key = node, id(rows)
        if key not in self._made:
            with torch.set_grad_enabled(torch.is_grad_enabled() and node.has_gradient):
                value = self._make(node, rows)
            self._made[key] = rows, value if node.has_gradient else value.detach()
        return self._made[key][1]

    def _make(self, node: Node, rows: Tensor) -> Tensor:
        first: Any = node.operands[0]
        if node.moved_rows is not None:
            return self.make(first, node.moved_rows[rows])
        if node.is_projection:
            with torch.no_grad():
                logits = node.call(first.flatten(0, -2)[rows], *node.operands[1:])
            if torch.is_grad_enabled():
                self.projected.append((node, rows, logits.requires_grad_()))
            return logits
        operands = (
            self.make(each, rows) if isinstance(each, Node) else self._pick(each, node, rows)
            for each in node.operands
        )
        return node.call(*operands)

    def _pick(self, tensor: Tensor, node: Node, rows: Tensor) -> Tensor:
        tensor = self._points.get(id(tensor), tensor) if self._points else tensor
        if tensor.dim() <= 1:
            return tensor
        spread = tensor.expand(*node.leading_shape, -1)
        if not spread.is_contiguous():
            # Flattening it would copy it.
            row_of = torch.arange(tensor.shape[:-1].numel(), device=rows.device)
            rows = row_of.view(tensor.shape[:-1]).expand(node.leading_shape).reshape(-1)[rows]
        return tensor.flatten(0, -2)[rows]


def make_whole(node: Node) -> Tensor:
    """A node's value as a new matrix."""
    weight: Any = next(each for each in node.with_sources() if each.is_projection).operands[1]
    with torch.no_grad():
        rows = torch.arange(node.leading_shape.numel(), device=weight.device)
        return _Slice().make(node, rows).contiguous()


def slices_of(node: Node) -> Iterator[Tensor]:
    nodes, count = node.with_sources(), node.leading_shape.numel()
    projections: list[Any] = [each.operands for each in nodes if each.is_projection]
    fixed_bytes = sum(4 * w.numel() * w.requires_grad + 2 * x.nbytes for x, w, *_ in projections)
    step_count = sum(each.moved_rows is None for each in nodes) - 2
    weight = projections[0][1]
    size = node.host.rows_per_slice(count, len(weight), step_count, fixed_bytes)
    return iter(torch.split(torch.arange(count, device=weight.device), size))


def reduce_in_slices(node: Node) -> Tensor:
    """The value of a node whose rows are short."""
    with torch.no_grad():
        value = torch.cat([_Slice().make(node, rows) for rows in slices_of(node)])
        return torch.unflatten(value, 0, node.leading_shape).detach()


def gradients_in_slices(node: Node, gradient: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """Makes each slice again, and adds up what it gives to each leaf."""
    wide = functools.partial(torch.promote_types, torch.float32)
    totals = {id(each): each.new_zeros(each.shape, dtype=wide(each.dtype)) for each in leaves}
    nodes = (each for each in node.with_sources(only_gradients=True) if not each.is_projection)
    others = (t for each in nodes for t in each.operands if id(t) in totals)
    points = {id(each): each.detach().requires_grad_() for each in others}  # type: ignore[union-attr]
    gradient = gradient.flatten(0, len(node.leading_shape) - 1)
    for rows in slices_of(node):
        piece = _Slice(points)
        with torch.enable_grad():
            value = piece.make(node, rows)
        inputs = [*(logits for _, _, logits in piece.projected), *points.values()]
        found = torch.autograd.grad(value, inputs, gradient[rows], allow_unused=True)
        for (projection, its_rows, _), of_logits in zip(piece.projected, found, strict=False):
            if of_logits is not None:
                _add_projection_s(totals, projection, its_rows, of_logits)
        for key, each in zip(points, found[len(piece.projected) :], strict=True):
            totals[key] += 0 if each is None else each
        del piece, value, inputs, found
    return [totals[id(each)].to(each.dtype) for each in leaves]


def _add_projection_s(
    totals: dict[int, Tensor], node: Any, rows: Tensor, of_logits: Tensor
) -> None:
    hidden, weight, *bias = node.operands
    if (total := totals.get(id(hidden))) is not None:
        total.flatten(0, -2).index_add_(0, rows, (of_logits @ weight).to(total.dtype))
    if (total := totals.get(id(weight))) is not None:
        own = hidden.flatten(0, -2)[rows]
        if total.dtype is weight.dtype or interface_for(weight.device).widens_cheaply:
            total.addmm_(of_logits.T.to(total.dtype), own.to(total.dtype))
        else:
            total += of_logits.T @ own
    if bias and (total := totals.get(id(bias[0]))) is not None:
        total += of_logits.sum(0, dtype=total.dtype)


def project(*operands: Tensor) -> Tensor:
    """The operands have been cast already."""
    with torch._C._DisableAutocast():
        return functional.linear(*operands)
