"""A tensor that stands for a `Node`'s value without holding it.

Its views are PyTorch's own, so their shapes and strides tell which rows they are. Views, copies,
chosen rows and scaling in place all get their usual place in autograd's graph. Only their kernels
are put off.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from memstow.torch._fit.deferred import LOCK, Deferred
from memstow.torch._fit.inexact import rows
from memstow.torch._fit.inexact.rows import Node, Watch
from memstow.torch._internals import as_plain_tensors, is_in_custom_function
from memstow.torch._tensors import is_plain

aten = torch.ops.aten
_SCALINGS: dict[Any, rows.Call] = {aten.mul_.Tensor: torch.mul, aten.div_.Tensor: torch.div}

# A slice is made by recursion, and holds a tensor for each step. A longer chain is read.
_MOST_DEPTH = 64


@dataclass
class _Bytes:
    """What a stand-in shares with its views."""

    value: Node
    """The rows in the order of the storage."""
    classes: int
    dtype: torch.dtype
    watches: list[Watch]
    sharers: list["weakref.ref[StandIn]"] = field(default_factory=list)
    version: int = 0
    """How many writes `value` knows of."""
    is_operand: bool = False
    """Whether the gradient of something else that is put off goes through it."""


@dataclass
class _View:
    shared: _Bytes
    has_gradient: bool
    """Whether autograd takes its gradient to the leaves of its node."""
    node_by_value: dict[Node, Node] = field(default_factory=dict)


class StandIn(Deferred):
    _source: _View

    @classmethod
    def of(cls, node: Node, classes: int, dtype: torch.dtype, device: torch.device) -> "StandIn":
        made = cls.without_bytes((*node.leading_shape, classes), dtype, device)
        return made._join(_Bytes(node, classes, dtype, node.watches()), node.has_gradient)

    def _join(self, shared: _Bytes, has_gradient: bool) -> "StandIn":
        self._source = _View(shared, has_gradient)
        shared.sharers.append(weakref.ref(self))
        for watch in shared.watches:
            watch.add(self)
        return self

    @property
    def _bytes(self) -> _Bytes:
        return self._source.shared

    @property
    def has_gradient(self) -> bool:
        return self._source.has_gradient

    def make_bytes(self) -> tuple[Tensor, list[Deferred]]:
        # An ordinary tensor can be given a hook that nothing here would hear of.
        if self._bytes.is_operand:
            self.observe()
        whole = rows.make_whole(self._bytes.value)
        return whole, [each for ref in self._bytes.sharers if (each := ref()) is not None]

    def observe(self) -> None:
        """Call this when the program may come to see this value's gradient."""
        for watch in self._bytes.watches:
            watch.is_observed = True

    @property
    def is_lazy(self) -> bool:
        """Whether it is made of whole rows, and a node can tell their values and their history."""
        shared = self._bytes
        with as_plain_tensors():
            if self.dim() < 2 or not self.numel() or shared.value.depth > _MOST_DEPTH:
                return False
            *steps, last_step = _steps(self)
            is_of_rows = (self.shape[-1], last_step, self.dtype) == (
                shared.classes,
                1,
                shared.dtype,
            )
            is_of_rows &= not any(each % shared.classes for each in (*steps, self.storage_offset()))
            # A custom autograd.Function can give a tensor a new history.
            has_own_history = not torch.is_grad_enabled() or self.requires_grad == self.has_gradient
            is_unwritten = self.is_inference() or self._version == shared.version
            return is_of_rows and has_own_history and is_unwritten and not self.is_neg()

    def _row_numbers(self, value: Node) -> Tensor:
        classes, numbers = (
            self._bytes.classes,
            torch.arange(value.leading_shape.numel(), device=self.device),
        )
        steps = [each // classes for each in _steps(self)[:-1]]
        return numbers.as_strided(self.shape[:-1], steps, int(self.storage_offset()) // classes)

    @property
    def node(self) -> Node:
        """Its present value. It must be lazy."""
        value, view = self._bytes.value, self._source
        is_whole = self.shape[:-1] == value.leading_shape and self.is_contiguous()
        if is_whole and self.has_gradient == value.has_gradient:
            return value
        # A slice computes each node once, so the users of this view must get the same one.
        if value not in view.node_by_value:
            view.node_by_value = {value: value.moved(self._row_numbers(value), self.has_gradient)}
        return view.node_by_value[value]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        with LOCK, torch._C.DisableTorchFunctionSubclass():
            found = first._put_off(op, args[1:], kwargs) if isinstance(first, StandIn) else None
        if found is not None:
            return found
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _put_off(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns None for an op that has to read."""
        # In inference mode an op such as reshape arrives whole, and may turn out to copy.
        if op.is_view and (found := op.decompose(self, *args, **kwargs)) is not NotImplemented:
            return found
        if op.is_view or op is aten._unsafe_view.default:
            return self._view(op, args, kwargs)
        if not self.is_lazy:
            return None
        if op is aten.clone.default:
            is_contiguous = kwargs.get("memory_format") is torch.contiguous_format
            is_kept = kwargs.get("memory_format") in (None, torch.preserve_format)
            return self._copy(None) if is_contiguous or (is_kept and is_in_order(self)) else None
        if op is aten.index.Tensor:
            return self._choose(args[0])
        if op in _SCALINGS and type(args[0]) in (int, float):
            return self._scale(_SCALINGS[op], args[0])
        return None

    def _passes_gradient(self) -> bool:
        return self.has_gradient and torch.is_grad_enabled() and not is_in_custom_function()

    def _view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        has_gradient = self._passes_gradient() and op is not aten.detach.default

        def wrap(view: Tensor) -> Tensor:
            return Tensor._make_subclass(type(self), view)._join(self._bytes, has_gradient)

        with as_plain_tensors():
            return tree_map_only(Tensor, wrap, op(self, *args, **kwargs))

    def _copy(self, chosen_rows: Tensor | None) -> "StandIn":
        node, has_gradient = self.node, self._passes_gradient()
        self._bytes.is_operand |= has_gradient
        if chosen_rows is not None or has_gradient != node.has_gradient:
            node = node.moved(
                self._own_rows() if chosen_rows is None else chosen_rows, has_gradient
            )
        return self.of(node, self._bytes.classes, self.dtype, self.device)

    def _own_rows(self) -> Tensor:
        return torch.arange(self.shape[:-1].numel(), device=self.device).view(self.shape[:-1])

    def _choose(self, indices: list[Tensor | None]) -> "StandIn | None":
        if not all(each is None or is_plain(each) for each in indices):
            return None
        masks = [each for each in indices if each is not None and each.element_size() == 1]
        if len(indices) + sum(each.dim() - 1 for each in masks) >= self.dim():
            return None
        chosen = aten.index(self._own_rows(), indices)
        return self._copy(chosen) if chosen.dim() and chosen.numel() else None

    def _scale(self, scaling: rows.Call, number: float) -> "StandIn | None":
        old = self._bytes.value
        if not self.is_floating_point() or old.has_gradient != self._passes_gradient():
            return None
        is_scaled = torch.zeros((*old.leading_shape, 1), dtype=torch.bool, device=self.device)
        is_scaled.view(-1)[self._row_numbers(old)] = True
        # A view may have the same row twice.
        if is_scaled.sum() != self.shape[:-1].numel():
            return None

        def call(values: Tensor, where: Tensor) -> Tensor:
            return torch.where(where, scaling(values, number), values)

        self._bytes.value = Node(
            call, (old, is_scaled), old.leading_shape, old.host, has_gradient=old.has_gradient
        )
        self._bytes.version += 1
        return self


def _steps(tensor: Tensor) -> list[int]:
    """Its strides, with 0 where the stride does not matter."""
    return [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def is_in_order(tensor: Tensor) -> bool:
    """Whether its dimensions lie in memory as a contiguous tensor's do, with or without gaps."""
    steps = [each for each in _steps(tensor) if each]
    return steps == sorted(steps, reverse=True)
