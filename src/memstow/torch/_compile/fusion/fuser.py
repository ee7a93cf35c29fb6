"""Replaces stretches of a schedule by compiled ones, where they fit and are no slower."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from memstow.planning._graph import Graph
from memstow.planning._schedule import Schedule
from memstow.runtime._device_interface import LimitExceededError
from memstow.torch._compile import internals
from memstow.torch._compile.fusion.lifetimes import Lifetimes, Merged
from memstow.torch._compile.fusion.stretches import Stretch, can_fuse
from memstow.torch._compile.ir.program import Kernel, Value
from memstow.torch._compile.ir.sized import SizedProgram
from memstow.torch._compile.ir.sketch import Sketch
from memstow.torch._compile.lowering.builders import KernelRun, kernel_runs, split_at_turn
from memstow.torch._compile.schedule.profiler import (
    MADE_UP,
    SLACK_BYTES,
    Cost,
    Costs,
    made_up,
    measure,
    real_values,
)

# A stretch that takes less than this share of its program's time is not worth compiling.
_LEAST_SHARE = 0.004
# A stretch that does not fit is halved, at most this often.
_MOST_HALVINGS = 2
# A busy machine can slow any one trial. So a stretch is dropped only if it is slower by more than
# this factor in each of this many trials.
_TOLERANCE, _MOST_TRIALS = 1.05, 8


class Fused(NamedTuple):
    forward: list[KernelRun]
    backward: list[KernelRun]
    peak_bytes: int
    costs: Costs
    """Those of the stretches."""
    kernel_count: int
    """How many runs of kernels the stretches replace."""
    saved_seconds: float


class Fuser:
    """Stretches that compute the same, as repeated layers do, are compiled once."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Callable[..., Sequence[Any]] | None] = {}

    def fuse(
        self,
        sized: SizedProgram,
        graph: Graph,
        schedule: Schedule,
        seconds: Mapping[str, float],
        real: Mapping[Value, Any],
        limit: int,
        frozen: Mapping[Value, Any],
    ) -> Fused:
        """`seconds` has each op's time, and `real` the roots that trials need not make up.

        The roots in `frozen` are compiled in as constants.
        """
        runs, lifetimes = kernel_runs(sized.program, schedule), Lifetimes(graph, schedule)
        times = [seconds.get(step.op.name, 0.0) for step in schedule.steps]
        found: dict[int, tuple[Kernel, Merged, Cost]] = {}

        def attempt(steps: range, halvings: int) -> None:
            if len(steps) < 2 or sum(times[steps.start : steps.stop]) < _LEAST_SHARE * sum(times):
                return
            members, sizes = (
                [run.kernel for run in runs[steps.start : steps.stop] if run],
                lifetimes.results(steps),
            )
            values = {value.name: value for kernel in members for value in kernel.results}
            stretch = Stretch(sized, members, [values[name] for name in sizes])
            given = real_values(
                sized.program, stretch.operands, {**frozen, sized.program.shape: sized.shape}
            )
            constants = {i: each for i, each in enumerate(given) if frozen and each is not MADE_UP}
            if not sizes or (compiled := self._compile(stretch.sketch, constants)) is None:
                return
            kernel = stretch.kernel(compiled, f"stretch {steps.start}", constants)
            room = limit - lifetimes.live_before(steps.start)
            most_seconds = _TOLERANCE * sum(times[steps.start : steps.stop])
            cost = _trial(sized, kernel, real, room, most_seconds)
            peak_bytes = cost and cost.scratch_bytes + SLACK_BYTES + sum(sizes.values())
            if cost is None or not peak_bytes or peak_bytes > room:
                middle = steps.start + len(steps) // 2
                for half in (
                    (range(steps.start, middle), range(middle, steps.stop)) if halvings else ()
                ):
                    attempt(half, halvings - 1)
            elif (
                cost.is_as_traced
                and all(map(int.__le__, cost.result_bytes, sizes.values()))
                and cost.seconds <= most_seconds
            ):
                found[steps.start] = kernel, Merged(steps, peak_bytes), cost

        for steps in _fusable(sized, runs):
            while steps:
                first = lifetimes.longest_within(steps, limit)
                attempt(first, _MOST_HALVINGS)
                steps = steps[max(len(first), 1) :]
        merged = [each for _, each, _ in found.values()]
        for kernel, (steps, _), _ in found.values():
            runs[steps.start : steps.stop] = [KernelRun(kernel, None), *[None] * (len(steps) - 1)]
        return Fused(
            *split_at_turn(schedule, runs),
            peak_bytes=lifetimes.checked_peak(merged),
            costs={kernel.signature: cost for kernel, _, cost in found.values()},
            kernel_count=sum(len(each.steps) for each in merged),
            saved_seconds=sum(times[step] for each in merged for step in each.steps)
            - sum(cost.seconds for _, _, cost in found.values()),
        )

    def _compile(
        self, sketch: Sketch, constants: Mapping[int, Any]
    ) -> Callable[..., Sequence[Any]] | None:
        from memstow.torch._compile.fusion.inductor import compile_sketch

        key = sketch.key(), *((index, each.data_ptr()) for index, each in constants.items())
        if key not in self._compiled:
            try:
                self._compiled[key] = compile_sketch(sketch, constants)
            except Exception as error:
                self._compiled[key] = None
                cause = str(error).strip().partition("\n")[0]
                message = f"Inductor failed, so some ops keep PyTorch's own kernels: {cause}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self._compiled[key]


def _fusable(sized: SizedProgram, runs: Sequence[KernelRun | None]) -> Iterator[range]:
    """The longest spans of steps that can be compiled together.

    A span depends on one set of the outputs' gradients, since the backward pass skips whatever
    follows from an unused output alone.
    """
    fusable = functools.cache(functools.partial(can_fuse, sized))
    tangents = {value: frozenset([value]) for value in sized.program.tangents}
    start, current = 0, frozenset[Value]()
    for time, run in enumerate([*runs, None]):
        own = frozenset[Value]().union(
            *(tangents.get(r, ()) for r in (run.kernel.reads if run else ()))
        )
        tangents |= dict.fromkeys(run.kernel.results if run else (), own)
        if run is None or not fusable(run.kernel):
            yield range(start, time)
            start = time + 1
        elif own != current:
            yield range(start, time)
            start = time
        current = own


def _trial(
    sized: SizedProgram, kernel: Kernel, real: Mapping[Value, Any], room: int, most_seconds: float
) -> Cost | None:
    """What a compiled stretch really takes. None if that is more than `room`."""
    program, function = sized.program, kernel.call.function
    with internals.below_autograd():
        operands = made_up(program, kernel.call.operands, real)
        try:
            cost = measure(program.device, kernel, function, operands, sized.shape, room)[1]
            for _ in range(_MOST_TRIALS):
                again = measure(program.device, kernel, function, operands, sized.shape, room)[1]
                cost = cost.raised_to(again)._replace(seconds=min(cost.seconds, again.seconds))
                if cost.seconds <= most_seconds:
                    break
        except LimitExceededError:
            return None
    return cost
