"""Compares a plan with its real runs.

A trial runs a kernel on made-up operands. Its real scratch can depend on the values, a sparse
result has no size until it exists, and some kernels cannot have a trial at all.
"""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

from memstow._errors import BudgetWarning
from memstow._sizes import format_size
from memstow.torch._compile.ir.program import Kernel
from memstow.torch._compile.ir.shapes import Shape
from memstow.torch._compile.lowering.executable import Executable
from memstow.torch._compile.schedule.profiler import SLACK_BYTES, Costs, depends_on_values, measure
from memstow.torch._device.base import TorchDevice
from memstow.torch._explanation import GraphReport


class Audit:
    """Measures the kernels in a plan's 1st, 2nd, 4th, 8th run and so on."""

    def __init__(
        self,
        device: TorchDevice,
        shape: Shape,
        costs: Costs,
        report: GraphReport,
        peak_with: Callable[[Costs], int],
    ) -> None:
        """`peak_with` gives the peak of the plan's schedule under other costs."""
        self._device, self._shape = device, shape
        self._report, self._peak_with = report, peak_with
        self.costs = dict(costs)
        """The most that each kernel has taken, in its trial or in a real run."""
        self.has_new_costs = False
        self.excess_bytes = 0
        """How much higher than planned those costs make the peak."""
        self._is_reviewed = True
        self._has_warned = False
        self._runs = 0

    @property
    def is_over_budget(self) -> bool:
        budget, peak = self._report.budget, self._report.peak_bytes + self.excess_bytes
        return isinstance(budget, int) and self.excess_bytes > 0 and peak > budget

    def is_due(self) -> bool:
        """Counts a run, and says whether to measure it."""
        self._runs += 1
        return self._runs.bit_count() == 1 and not self._device.is_capturing()

    def measuring(self, executable: Executable) -> Executable:
        """The same executable, with a measurement of each kernel that could bring news."""
        instructions = list(executable.instructions)
        seen: set[Hashable] = set()
        keys: dict[Kernel, Hashable] = {}
        for index, kernel in enumerate(executable.kernels):
            if kernel is None:
                continue
            instruction = instructions[index]
            if kernel not in keys:
                keys[kernel] = kernel if depends_on_values(kernel) else hash(kernel.signature)
            key = keys[kernel], instruction.function is kernel.call.function
            if key not in seen:
                seen.add(key)
                function = functools.partial(self._measure, kernel, instruction.function)
                instructions[index] = instruction._replace(function=function)
        return executable._replace(instructions=instructions)

    def note_copies(self, nbytes: int) -> None:
        """Takes the size of the outputs' gradients that are live beside their copies."""
        # The gradient of a sum is one number that stands for a whole tensor.
        if nbytes > SLACK_BYTES:
            cause = "an output's gradient had to be copied to other strides"
            self._warn_if_over(self._report.peak_bytes + nbytes, cause)

    def review(self) -> None:
        """Warns if the kernels that have run so far took the plan past its budget."""
        if self._is_reviewed:
            return
        self._is_reviewed = True
        peak = self._peak_with(self.costs)
        self.excess_bytes = max(peak - self._report.peak_bytes, 0)
        self.has_new_costs |= self.excess_bytes > 0
        cause = "a kernel needed more than its trial showed. The next call is planned again"
        self._warn_if_over(peak, cause)

    def _warn_if_over(self, peak: int, cause: str) -> None:
        budget = self._report.budget
        if isinstance(budget, int) and peak > budget and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._report.name} takes {format_size(peak)} with these values, over its budget "
                f"of {format_size(budget)}: {cause}",
                BudgetWarning,
                stacklevel=1,
            )

    def _measure(self, kernel: Kernel, function: Callable[..., Any], *operands: Any) -> Any:
        returned, cost = measure(self._device, kernel, function, operands, self._shape)
        assumed = self.costs.get(kernel.signature)
        if (worst := cost if assumed is None else assumed.raised_to(cost)) != assumed:
            self.costs[kernel.signature], self._is_reviewed = worst, False
            # An unmeasured kernel was planned as if it took no time.
            self.has_new_costs |= assumed is None
        return returned
