"""A divided program as the scheduler sees it, with each chain as one kernel."""

import dataclasses
from collections.abc import Mapping
from typing import NoReturn

from memstow.planning._graph import Graph
from memstow.planning._schedule import Schedule, Scheduler
from memstow.torch._compile.ir.program import Call, Kernel, Program, Value
from memstow.torch._compile.ir.sized import SizedProgram
from memstow.torch._compile.schedule.dataflow import Dataflow
from memstow.torch._compile.schedule.profiler import Cost, Costs
from memstow.torch._compile.slicing.chains import Chain, Division

CHAIN = "sliced chain"


class Outline:
    def __init__(
        self,
        sized: SizedProgram,
        division: Division,
        forgotten: frozenset[Value],
        *,
        accumulates: bool,
    ) -> None:
        """`forgotten` has the tensors that the undivided program does not keep for backward."""
        self._shape, self._accumulates = sized.shape, accumulates
        self.kernels = {chain: _kernel(chain, index) for index, chain in enumerate(division.chains)}
        passes: dict[bool, list[Kernel]] = {False: [], True: []}
        for unit in division.units:
            passes[unit.is_backward].append(
                self.kernels[unit] if isinstance(unit, Chain) else unit.kernel
            )
        self.program: Program = dataclasses.replace(
            sized.program,
            forward=passes[False],
            backward=passes[True],
            cheap_to_remat=forgotten,
        )

    def costs(self, whole: Costs, chains: Mapping[Chain, tuple[int, float]]) -> Costs:
        """Adds the scratch and the seconds of each chain to the costs of the single kernels."""
        return whole | {
            self.kernels[chain].signature: Cost(scratch_bytes, seconds, (), True)
            for chain, (scratch_bytes, seconds) in chains.items()
        }

    def problem(self, costs: Costs, headroom: int = 0) -> tuple[Dataflow, Graph, Scheduler]:
        flow = Dataflow(self.program, self._shape, costs)
        graph = flow.graph(holds_tangents=True, accumulates=self._accumulates, headroom=headroom)
        return flow, graph, Scheduler(graph, flow.rules())

    def spare_bytes(self, schedule: Schedule, limit: int) -> dict[Chain, int]:
        """By how much each chain's scratch could grow before a run of it passes the limit."""
        most: dict[str, int] = {}
        for (op, _), live_bytes in zip(schedule.steps, schedule.live_bytes, strict=True):
            most[op.name] = max(most.get(op.name, 0), live_bytes)
        return {chain: limit - most.get(kernel.name, 0) for chain, kernel in self.kernels.items()}


def _kernel(chain: Chain, index: int) -> Kernel:
    call = Call(_has_no_loop, chain.operands)
    kernel = Kernel(f"chain {index}", CHAIN, call, chain.results, None, signature=object())
    kernel.remat = kernel
    return kernel


def _has_no_loop(*_: object) -> NoReturn:
    raise AssertionError("a chain gets its loop before it runs")
