"""A stretch: kernels that follow each other in a schedule, compiled into one kernel."""

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from memstow.torch._compile.ir import kernels
from memstow.torch._compile.ir.program import Call, Kernel, Value
from memstow.torch._compile.ir.sized import SizedProgram, Spec, Use
from memstow.torch._compile.ir.sketch import Ref, Sketch

FUSED = "fused stretch"


def can_fuse(sized: SizedProgram, kernel: Kernel) -> bool:
    """A kernel that takes indices stays out, since a trial's made-up ones could lie anywhere."""
    op = sized.operation(kernel.call, kernel.results) if kernel.is_functional else None
    if op is None or op.target is kernels.exact_copy or str(op.target).startswith("memstow"):
        return False
    tensors = [each.spec for each in (*op.operands, *filter(None, op.results))]
    small = (each.spec.dtype for each in op.operands if not each.spec.dtype.is_floating_point)
    return (
        all(dtype in (torch.bool, torch.uint8) for dtype in small)
        and not any(spec.dtype.is_complex for spec in tensors)
        and all(spec.device == sized.program.device.device for spec in tensors)
        and all(_is_plain_view(sized, each.value) for each in op.operands)
    )


def _is_plain_view(sized: SizedProgram, value: Value) -> bool:
    """Whether its views can be made again from a root that has other strides."""
    while value.recipe:
        is_item = value.recipe.target is operator.getitem
        op = None if is_item else sized.operation(value.recipe, [value])
        if not is_item and (op is None or op.name == "as_strided"):
            return False
        value = value.recipe.operands[0]
    return True


class Stretch:
    def __init__(
        self, sized: SizedProgram, members: Sequence[Kernel], results: Sequence[Value]
    ) -> None:
        self._sized, self.results = sized, results
        self.sketch = Sketch()
        self.operands: list[Value] = []
        self._outside: dict[Value, Ref] = {}
        self._made: dict[Value, Ref] = {}
        for kernel in members:
            op = sized.operation(kernel.call, kernel.results)
            assert op is not None
            refs = self.sketch.apply(op, op.with_operands(self._fetch))
            self._made |= zip(kernel.results, refs, strict=True)
        # The kernels after it were planned for the traced strides.
        self.sketch.outputs = [self.sketch.restride(self._made[r], sized.spec(r)) for r in results]

    def kernel(
        self, compiled: Callable[..., Sequence[Any]], name: str, frozen: Container[int]
    ) -> Kernel:
        """`frozen` has the positions of the operands that were compiled in as constants."""
        taken = [value for index, value in enumerate(self.operands) if index not in frozen]
        specs = [self._sized.spec(value) for value in taken]

        def call(*operands: Tensor) -> list[Tensor]:
            return list(compiled(*map(_as_traced, operands, specs)))

        kernel = Kernel(name, FUSED, Call(call, taken), self.results, None, object())
        kernel.remat = kernel
        return kernel

    def _fetch(self, use: Use) -> Ref:
        if use.value.storage in self._made:
            return self._derive(use.value)
        if use.value not in self._outside:
            self._outside[use.value] = self.sketch.input(use.spec)
            self.operands.append(use.value)
        return self._outside[use.value]

    def _derive(self, value: Value) -> Ref:
        if value.recipe is None:
            return self._made[value]
        if value.recipe.target is operator.getitem:
            parts, index = value.recipe.operands
            return self.sketch.call(
                operator.getitem, self._derive(parts), self._sized.argument(index)
            )
        op = self._sized.operation(value.recipe, [value])
        assert op is not None
        if op.name in ("view", "_unsafe_view", "relabelled"):
            return self.sketch.reshape(self._derive(op.operands[0].value), op.result.sizes)
        return self.sketch.apply(op, op.with_operands(lambda use: self._derive(use.value)))[0]


def _as_traced(tensor: Tensor, spec: Spec) -> Tensor:
    """Compiled code has its operands' strides built in, and tracing can mispredict them."""
    if tensor.stride() == spec.strides:
        return tensor
    if Spec.of(tensor).has_strides(spec.strides):
        return tensor.as_strided(spec.sizes, spec.strides)
    copy = spec.empty()
    # A dimension that is broadcast has only one place to write to.
    once = tuple(slice(None if stride else 1) for stride in spec.strides)
    copy[once] = tensor[once]
    return copy
