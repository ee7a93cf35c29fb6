"""Makes a view of a block for each tensor of a plan, at the tensor's planned offset."""

from typing import Any, Protocol

from memstow._errors import ArgumentError
from memstow._text import quoted
from memstow.planning._graph import Graph
from memstow.planning._plan import BucketPlan, Plan
from memstow.planning._validator import validate
from memstow.runtime._layouts import DTYPES, ShapeLike, Size, parse_layout


class Viewable(Protocol):
    """What binding needs of a block."""

    @property
    def ptr(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def view(self, offset: Size, shape: ShapeLike, dtype: object) -> Any: ...


def size_and_alignment(plan: object) -> tuple[int, int]:
    """The size and alignment of a block that can hold this plan."""
    if not isinstance(plan, Plan | BucketPlan):
        raise ArgumentError(f"expected the result of plan or plan_buckets; got {quoted(plan)}")
    plans = plan.plans.values() if isinstance(plan, BucketPlan) else [plan]
    # Addresses can only be aligned to a power of two.
    return plan.arena_bytes, max(each.alignment & -each.alignment for each in plans)


def bind(block: Viewable, plan: Plan | BucketPlan) -> dict[Any, Any]:
    nbytes, alignment = size_and_alignment(plan)
    if block.ptr % alignment:
        raise ArgumentError(f"the plan needs a block that was made with alignment={alignment}")
    if block.nbytes < nbytes:
        raise ArgumentError(f"the plan needs {nbytes} bytes, but the block has {block.nbytes}")
    if isinstance(plan, BucketPlan):
        return {key: _views(block, each) for key, each in plan.plans.items()}
    return _views(block, plan)


def _views(block: Viewable, plan: Plan) -> dict[str, Any]:
    source = plan.source
    # The plan is validated again, since the caller may have changed its dict of offsets.
    validate(source, plan._layout)
    if isinstance(source, Graph):
        return {name: _typed(block, at, source, name) for name, at in plan.offsets.items()}
    sizes = {buffer.name: buffer.size for buffer in source.buffers}
    return {name: block.view(at, sizes[name], "uint8") for name, at in plan.offsets.items()}


def _typed(block: Viewable, offset: int, graph: Graph, name: str) -> Any:
    """A view with the tensor's shape and dtype if the graph has them, and otherwise of bytes."""
    shape, dtype, nbytes = graph.shapes.get(name), graph.dtypes.get(name), graph.tensors[name]
    is_typed = shape is not None and dtype in DTYPES and parse_layout(shape, dtype).nbytes == nbytes
    try:
        if is_typed and shape is not None:
            return block.view(offset, shape, dtype)
        return block.view(offset, nbytes, "uint8")
    except ArgumentError as error:
        raise ArgumentError(f"tensor {quoted(name)}: {error}; plan with alignment=64") from None
