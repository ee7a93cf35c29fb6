"""Measures what a graph cannot show: each kernel's scratch, its time, and what it really returns."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from memstow import _core
from memstow._locks import ProcessLock
from memstow.torch._compile import internals, ops
from memstow.torch._compile.program import Call, Kernel, Program, Value, derivation, roots_of
from memstow.torch._compile.shapes import Shape, has_symbols, is_plain

_meter_lock = ProcessLock()


class Cost(NamedTuple):
    scratch_bytes: int
    seconds: float
    result_bytes: Sequence[int]
    """A result can be a small part of a large block."""
    is_as_traced: bool
    """Its results have the strides predicted, and share no bytes with other tensors."""


Costs = dict[Hashable, Cost]
"""By signature."""


class Prober:
    """Runs one kernel of each signature alone, on the real inputs and otherwise on zeros."""

    def __init__(self, program: Program, *, needs_times: bool) -> None:
        self._program = program
        self._needs_times = needs_times
        self._samples = {kernel.signature: kernel for kernel in program.kernels if kernel.trial}
        self._shapeless: dict[Hashable, Costs] = {}

    def costs(self, inputs: Sequence[Any], shape: Shape) -> Costs:
        """Leaves out the kernels that cannot be tried."""
        program = self._program
        real = {program.shape: shape, **dict(zip(program.inputs, inputs, strict=True))}
        shapeless = self._shapeless.setdefault(kernel_settings(), {})
        found = dict(shapeless)
        with internals.bare_kernels():
            for signature, kernel in self._samples.items():
                if signature not in found and (cost := self._try(kernel, real, shape)):
                    found[signature] = cost
                    if not has_symbols(signature):
                        shapeless[signature] = cost
        return found

    def _try(self, kernel: Kernel, real: Mapping[Value, Any], shape: Shape) -> Cost | None:
        assert kernel.trial is not None
        function = kernel.trial.function
        operands = self._made_up(kernel.trial, real, shape)
        if operands is None:
            return None
        try:
            cost = measure(kernel, function, operands, shape)[1]
            if self._needs_times:
                # The first run may have paid for building the kernel, and for fresh pages.
                again = measure(kernel, function, operands, shape)[1]
                cost = cost._replace(seconds=min(cost.seconds, again.seconds))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError):
            # Zeros are not valid for it, as for an inverse or an integer division.
            return None
        return cost

    def _made_up(self, call: Call, real: Mapping[Value, Any], shape: Shape) -> list[Any] | None:
        held: dict[Value, Any] = {}
        for root in roots_of(call.operands):
            if root in real:
                held[root] = real[root]
            elif root.layout:
                held[root] = shape.empty(root.layout).zero_()
            else:
                return None

        def fetch(values: Sequence[Value]) -> list[Any]:
            return [held.get(value, self._program.memory[value.slot]) for value in values]

        for value in derivation(call.operands):
            assert value.recipe is not None
            held[value] = value.recipe.function(*fetch(value.recipe.operands))
        return fetch(call.operands)


def kernel_settings() -> Hashable:
    """What else decides which kernel runs, and how much scratch it takes."""
    return torch.get_num_threads(), torch.backends.mkldnn.enabled


def measure(
    kernel: Kernel, function: Callable[..., Any], operands: Sequence[Any], shape: Shape
) -> tuple[Any, Cost]:
    with _meter_lock():
        _core.start_meter()
        try:
            start = time.perf_counter()
            returned = function(*operands)
            seconds = time.perf_counter() - start
        finally:
            peak = _core.stop_meter()
    seen = {item.untyped_storage().data_ptr() for item in ops.leaves(operands) if is_plain(item)}
    result_bytes, is_as_traced = [], True
    for value, tensor in zip(kernel.results, ops.leaves(returned), strict=False):
        if value.layout is None or not is_plain(tensor):
            result_bytes.append(0)
            continue
        storage = tensor.untyped_storage()
        is_new = storage.data_ptr() not in seen
        seen.add(storage.data_ptr())
        result_bytes.append(storage.nbytes() if is_new else 0)
        if tensor.numel() > 0:
            is_as_traced &= is_new and _has_strides(tensor, [*map(shape, value.layout.strides)])
    return returned, Cost(max(peak - sum(result_bytes), 0), seconds, result_bytes, is_as_traced)


def _has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strides, strict=False)
    return all(size == 1 or real == traced for size, real, traced in axes)
