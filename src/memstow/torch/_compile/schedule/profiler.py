"""Measures what a graph cannot show: a kernel's scratch, its time, and what it really returns."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from cachetools import FIFOCache

from memstow._locks import ProcessLock
from memstow.runtime._device_interface import LimitExceededError
from memstow.torch._compile import internals
from memstow.torch._compile.ir import ops
from memstow.torch._compile.ir.program import Kernel, Program, Value, derivation, roots_of
from memstow.torch._compile.ir.shapes import Shape, has_symbols, is_plain
from memstow.torch._device.base import TorchDevice

profiling_lock = ProcessLock()
"""Serializes profiling and planning.

A worker thread's allocations count towards every open measurement.
"""

SLACK_BYTES = 64
"""Added to each kernel's scratch, to cover the scalars that PyTorch wraps in tensors. These differ
between the forms of a kernel."""


class Cost(NamedTuple):
    """What one kernel was measured to take at one shape."""

    scratch_bytes: int
    seconds: float
    result_bytes: tuple[int, ...]
    """The size of each result's storage, which can be much larger than the result."""
    is_as_traced: bool
    """Whether its results have the strides and the aliasing that tracing predicted."""
    is_too_large: bool = False
    """Whether its trial would have passed a limit. It then takes at least this scratch."""

    def raised_to(self, other: "Cost") -> "Cost":
        """This cost, with any larger size that another run of the kernel had."""
        sizes = zip_longest(self.result_bytes, other.result_bytes, fillvalue=0)
        is_larger = other.scratch_bytes > self.scratch_bytes + SLACK_BYTES // 2
        return Cost(
            other.scratch_bytes if is_larger else self.scratch_bytes,
            self.seconds,
            tuple(map(max, sizes)),
            self.is_as_traced and other.is_as_traced,
        )


Costs = dict[Hashable, Cost]
"""Costs by kernel signature."""

KnownCosts = dict[Hashable, FIFOCache[Hashable, Cost]]
"""Costs of kernels of fixed sizes, for each configuration. `profiling_lock` guards it."""

_COSTS_KEPT = 2**15


MADE_UP: Any = object()
"""Takes the place of an input that has no real value at hand."""


class KernelProfiler:
    """Measures one kernel of each signature alone, on real inputs and synthetic intermediates."""

    def __init__(
        self, program: Program, *, has_budget: bool, known: KnownCosts | None = None
    ) -> None:
        """Profilers that are given one `known` share their measurements of fixed sizes."""
        self._program = program
        self._has_budget = has_budget
        kernels = sorted(program.kernels, key=lambda kernel: bool(kernel.in_place))
        self._samples = {kernel.signature: kernel for kernel in kernels if kernel.trial}
        self._static_costs = {} if known is None else known

    def costs(
        self,
        inputs: Sequence[Any],
        shape: Shape,
        *,
        most_bytes: float = math.inf,
        only: Iterable[Kernel] | None = None,
    ) -> Costs:
        """Measures the kernels at this shape, leaving out those that cannot safely be run alone.

        No trial takes more than `most_bytes`, its made-up operands included.
        """
        device, real = self._program.device, real_roots(self._program, inputs, shape)
        free_bytes = device.memory_info()[0]
        static_costs = self._static_costs.setdefault(device.kernel_config(), FIFOCache(_COSTS_KEPT))
        signatures = self._samples if only is None else (kernel.signature for kernel in only)
        found: Costs = {}
        with internals.below_autograd():
            for signature in signatures:
                if signature in found or (kernel := self._samples.get(signature)) is None:
                    continue
                if (sizes := self._trial_bytes(kernel, real, shape)) is None:
                    continue
                held_bytes, cost = sum(sizes), static_costs.get(signature)
                fits = held_bytes <= most_bytes
                if cost is None and fits and held_bytes <= free_bytes:
                    limit = None if most_bytes == math.inf else int(most_bytes) - sizes[0]
                    try:
                        cost = self._profile(kernel, real, shape, limit)
                    except LimitExceededError:
                        fits = False
                    if cost and not has_symbols(signature):
                        static_costs[signature] = cost
                if not fits or (cost and held_bytes + cost.scratch_bytes > most_bytes):
                    cost = Cost(max(int(most_bytes) + 1 - held_bytes, 0), 0.0, (), True, True)
                if cost:
                    found[signature] = cost
        return found

    def _trial_bytes(
        self, kernel: Kernel, real: Mapping[Value, Any], shape: Shape
    ) -> tuple[int, int] | None:
        """The size of a trial's made-up operands, and that of its new results."""
        assert kernel.trial is not None
        missing = [root for root in roots_of(kernel.trial.operands) if root not in real]
        if any(root.layout is None for root in missing):
            return None
        made = kernel.results[1:] if self._has_budget and kernel.in_place else kernel.results
        operand_bytes, result_bytes = (
            sum(shape(value.layout.nbytes) for value in values if value.layout)
            for values in (missing, made)
        )
        return operand_bytes, result_bytes

    def _profile(
        self, kernel: Kernel, real: Mapping[Value, Any], shape: Shape, limit: int | None
    ) -> Cost | None:
        assert kernel.trial is not None
        function, values = kernel.trial[:2]
        if self._has_budget:
            # Profiling must stay within the budget too, and the plan may rely on running in place.
            function = next(iter(kernel.in_place.values()), function)
        # Zeros are the safest filling for indices. Ones suit divisors and probabilities, and as
        # counts they take the scratch that zeros do not.
        program, worst = self._program, None
        missing = (root for root in roots_of(values) if root not in real)
        tries_both = self._has_budget and any(map(_holds_integers, missing))
        for filler in (0, 1) if program.device.survives_bad_operands else (0,):
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                cost = self._run(
                    kernel, function, made_up(program, values, real, filler), shape, limit
                )
                worst = worst.raised_to(cost) if worst else cost
                if not tries_both:
                    break
        return worst

    def _run(
        self,
        kernel: Kernel,
        function: Callable[..., Any],
        operands: Sequence[Any],
        shape: Shape,
        limit: int | None,
    ) -> Cost:
        device = self._program.device
        cost = measure(device, kernel, function, operands, shape, limit)[1]
        if not self._has_budget:
            return cost
        # The first run may have paid for building the kernel, and for fresh pages.
        again = measure(device, kernel, function, operands, shape)[1]
        return cost._replace(seconds=min(cost.seconds, again.seconds))


def real_roots(program: Program, inputs: Sequence[Any], shape: Shape) -> dict[Value, Any]:
    """The roots whose real values a trial uses."""
    given = {program.shape: shape, **dict(zip(program.inputs, inputs, strict=True))}
    return {
        root: item for root, item in given.items() if item is not MADE_UP and not _is_mask(root)
    }


def real_values(program: Program, values: Iterable[Value], real: Mapping[Value, Any]) -> list[Any]:
    """Each value that can be derived from `real` roots, and `MADE_UP` for the others."""
    return [
        made_up(program, [value], real)[0] if real.keys() >= {*value.roots} else MADE_UP
        for value in values
    ]


def made_up(
    program: Program, values: Sequence[Value], real: Mapping[Value, Any], filler: int = 0
) -> list[Any]:
    """Operands for a trial: real where `real` has their roots, and otherwise full of `filler`."""
    held: dict[Value, Any] = {}
    for root in roots_of(values):
        if root in real:
            held[root] = real[root]
        else:
            assert root.layout is not None
            # A mask that selects everything takes the most scratch.
            held[root] = real[program.shape].filled(root.layout, True if _is_mask(root) else filler)

    def fetch(wanted: Sequence[Value]) -> list[Any]:
        return [held.get(value, program.memory[value.slot]) for value in wanted]

    for value in derivation(values):
        assert value.recipe is not None
        held[value] = value.recipe.function(*fetch(value.recipe.operands))
    return fetch(values)


def _is_mask(value: Value) -> bool:
    return value.layout is not None and value.layout.dtype == torch.bool


def _holds_integers(value: Value) -> bool:
    dtype = value.layout.dtype if value.layout else torch.float32
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def depends_on_values(kernel: Kernel) -> bool:
    """Whether two kernels of this signature may well take different amounts of memory."""
    has_indices = any(_holds_integers(root) or _is_mask(root) for root in kernel.reads)
    return has_indices or not kernel.is_known


def measure(
    device: TorchDevice,
    kernel: Kernel,
    function: Callable[..., Any],
    operands: Sequence[Any],
    shape: Shape,
    limit: int | None = None,
) -> tuple[Any, Cost]:
    """Calls a kernel once, and returns its result and its Cost."""
    with profiling_lock():
        # A GPU's libraries allocate a workspace in each thread's first call, and keep it for good.
        watermark = device.watermark() if device.is_asynchronous else None
        start_bytes = watermark.live_bytes() if watermark else 0
        returned, peak, seconds = device.measure(lambda: function(*operands), limit=limit)
        kept_bytes = watermark.live_bytes() - start_bytes if watermark else 0
    seen = {storage.data_ptr() for storage in _storages(operands)}
    result_bytes, new_bytes, is_as_traced = [], 0, True
    overwritten = kernel.results[0] if function in kernel.in_place.values() else None
    for value, tensor in zip(kernel.results, ops.leaves(returned), strict=False):
        storages = _storages(tensor)
        new = [storage for storage in storages if storage.data_ptr() not in seen]
        seen.update(storage.data_ptr() for storage in new)
        new_bytes += _bytes_on(device, new)
        # A sparse result can hold on to an operand, which the plan would otherwise count as freed.
        owns_all = value is overwritten or not is_plain(tensor)
        result_bytes.append(_bytes_on(device, storages if owns_all else new))
        if value.layout and is_plain(tensor) and tensor.numel() > 0:
            is_as_traced &= bool(new) != (value is overwritten)
            is_as_traced &= _has_strides(tensor, [*map(shape, value.layout.strides)])
    scratch_bytes = max(peak - max(new_bytes, kept_bytes), 0)
    return returned, Cost(scratch_bytes, seconds, tuple(result_bytes), is_as_traced)


def _bytes_on(device: TorchDevice, storages: Sequence[torch.UntypedStorage]) -> int:
    here = (storage for storage in storages if storage.device == device.device)
    return sum(storage.nbytes() for storage in here)


def _storages(tree: object) -> list[torch.UntypedStorage]:
    tensors = (item for item in ops.leaves(tree) if isinstance(item, torch.Tensor))
    return [storage for tensor in tensors for storage in internals.storages(tensor)]


def _has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strides, strict=False)
    return all(size == 1 or real == traced for size, real, traced in axes)
