"""Describes a schedule to the user: for `memstow.explain`, and when its budget is refused."""

from collections import Counter

from memstow._errors import BudgetError
from memstow._sizes import format_enough, format_size
from memstow.planning._graph import Graph, Op
from memstow.planning._schedule import Schedule, Scheduler
from memstow.torch._compile.ir.program import END, TURN
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._explanation import GraphReport

_HOLDERS = {TURN: "the outputs and their gradients", END: "the results"}
_WORTH_SLICING = 0.98


def make_report(
    name: str,
    budget: int | str | None,
    flow: Dataflow,
    graph: Graph,
    schedule: Schedule,
    *,
    whole: Dataflow | None = None,
    repeated_seconds: float = 0.0,
) -> GraphReport:
    """Summarizes a schedule, beside the peak that eager would have.

    If the schedule has chains, `whole` is the program before it was sliced, and
    `repeated_seconds` is the time that the chains spend on kernels which have run before.
    """
    once = {op.name for op in graph.ops}
    counts: Counter[str] = Counter()
    times: dict[str, float] = {}
    for op, _ in schedule.steps:
        if op.name not in once:
            counts[op.op] += 1
            times[op.op] = times.get(op.op, 0) + flow.seconds[op.name]
        once.discard(op.name)
    eager = (
        whole.as_in_eager(whole.graph(holds_tangents=True)) if whole else flow.as_in_eager(graph)
    )
    before = Scheduler(*eager).as_listed()
    total = flow.seconds_of(schedule)
    if whole:
        # The times of kernels too large for a trial are rough, and may hide what is run twice.
        extra = max(total - whole.seconds_of(before), repeated_seconds)
    else:
        extra = sum(times.values())
    return GraphReport(
        name=name,
        is_training=flow.is_training,
        budget=budget,
        peak_bytes_before=before.peak_bytes,
        peak_bytes=schedule.peak_bytes,
        in_place=sum(step.overwrites is not None for step in schedule.steps),
        recomputed={kind: counts[kind] for kind in sorted(times, key=times.__getitem__)[::-1]},
        seconds=total - extra,
        extra_seconds=extra,
        input_shapes=flow.varying_shapes,
    )


def refusal(
    name: str, budget: int, flow: Dataflow, graph: Graph, least: Schedule, inexact_bytes: int | None
) -> BudgetError:
    """The error for a budget below `least`. It names the op that holds the most at once.

    `inexact_bytes` is the least with slices, if the user has not allowed those.
    """

    def held_bytes(step: tuple[Op, str | None]) -> int:
        op, overwritten = step
        return sum(graph.tensors[each] for each in {*op.inputs, *op.outputs} - {overwritten})

    widest = max(least.steps, key=held_bytes)
    size, op = format_size(held_bytes(widest)), widest.op
    if op.name == END and flow.is_training:
        floor = f"The gradients alone take {size}"
    elif op.name in _HOLDERS:
        floor = f"{_HOLDERS[op.name].capitalize()} alone take {size}"
    else:
        floor = f"One {flow.describe(op.name)} alone takes {size}, with its operands and scratch"
    if inexact_bytes is not None and inexact_bytes < least.peak_bytes * _WORTH_SLICING:
        floor += (
            f'. With the option "exact": False, which changes rounding, it would need '
            f"{format_enough(inexact_bytes)}"
        )
    else:
        inexact_bytes = None
    return BudgetError(
        f"{name} needs a budget of at least {format_enough(least.peak_bytes)} for these shapes, "
        f"and was given {format_size(budget)}. {floor}",
        least.peak_bytes,
        inexact_bytes,
    )
