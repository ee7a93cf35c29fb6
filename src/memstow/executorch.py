"""memstow's packer as ExecuTorch's memory planning pass."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from memstow._errors import HookError

__all__ = ["planning_pass"]


def planning_pass(*, timeout: float | None = 10, **options: Any) -> Any:
    """A pass for `ExecutorchBackendConfig(memory_planning_pass=...)`.

    ExecuTorch still works out the lifetimes, and so handles mutable buffers and control flow as it
    always does. Its own planner runs too, and the smaller arena is taken.

    Args:
        timeout: Seconds to search for, at most, for each arena of each graph.
        options: What ExecuTorch's MemoryPlanningPass takes, such as `alignment` or
            `alloc_graph_input`.
    """
    try:
        from executorch.exir.memory_planning import MemoryPlanningAlgorithmSuite, greedy
        from executorch.exir.passes import MemoryPlanningPass
    except ImportError as error:
        raise HookError(f"this needs `pip install executorch` ({error})") from None
    from memstow.planning._pack import deadline_after

    deadline_after(timeout)  # A bad value should fail here, and not deep inside the export.
    algorithms = [greedy, functools.partial(_pack_specs, timeout=timeout)]
    return MemoryPlanningPass(MemoryPlanningAlgorithmSuite(algorithms), **options)


def _pack_specs(
    alignment: int,
    specs: Iterable[Any],
    graph_module: Any,
    graph_signature: object,
    extra_padding: int,
    *,
    timeout: float | None,
) -> Any:
    from executorch.exir.memory_planning import MemoryAlgoResult, SpecAllocResult

    from memstow.planning._pack import pack
    from memstow.planning._trace import Buffer

    # A result that is written in place shares the bytes of its base, and so extends its life.
    arenas: dict[int, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for spec in specs:
        spec.realign(alignment)
        base = spec
        while base.inplace_base is not None:
            base = base.inplace_base
        arenas[1 if base.mem_id is None else base.mem_id][base].append(spec)

    result = MemoryAlgoResult({}, [0] * (max(arenas, default=1) + 1))
    # The branches and bodies of control flow are planned already, at the start of each arena.
    starts = dict(enumerate(getattr(graph_module, "input_mem_buffer_sizes", None) or ()))
    for mem_id, groups in arenas.items():
        buffers = [
            Buffer(
                max(spec.allocated_memory for spec in group),
                min(spec.lifetime[0] for spec in group),
                max(spec.lifetime[1] for spec in group) + 1,
            )
            for group in groups.values()
        ]
        packing, start = pack(buffers, alignment, timeout), starts.get(mem_id, 0)
        result.bufsizes[mem_id] = start + packing.height + extra_padding
        for group, offset in zip(groups.values(), packing.offsets, strict=True):
            for spec in group:
                # Tensors whose bytes overlap must name the same object, so an arena is one object.
                result.spec_dict[spec] = SpecAllocResult(mem_id, 0, start + offset)
    return result
