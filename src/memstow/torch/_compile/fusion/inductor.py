"""The one place that calls Inductor. It is imported only for `"kernels": "inductor"`."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch._inductor
from torch.fx import Graph

from memstow.torch._compile.ir import kernels, ops
from memstow.torch._compile.ir.sketch import Sketch

_aten = torch.ops.aten
_SUMS = _aten.sum.default, _aten.sum.dim_IntList, _aten.mean.default, _aten.mean.dim
_MOST_TERMS_IN_FLOAT32 = 64


def compile_sketch(
    sketch: Sketch, frozen: Mapping[int, torch.Tensor]
) -> Callable[..., Sequence[Any]]:
    """The inputs at the positions in `frozen` become constants, and are no longer passed."""
    module = sketch.graph()
    graph, inputs = module.graph, []
    for node in graph.find_nodes(op="call_function", target=kernels.safe_softmax):
        node.target = _aten._safe_softmax.default
    _widen_long_sums(graph)
    placeholders = graph.find_nodes(op="placeholder")
    for position, node in enumerate(placeholders):
        if position not in frozen:
            inputs.append(ops.fake_of(node))
            continue
        module.register_buffer(node.name, frozen[position].detach())
        with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
            node.replace_all_uses_with(graph.get_attr(node.name))
        graph.erase_node(node)
    module.recompile()
    options = {"freezing": bool(frozen), "cpp.threads": torch.get_num_threads()}

    def compile_without_gradients() -> Callable[..., Sequence[Any]]:
        with torch.no_grad():
            return torch._inductor.compile(module, inputs, options=options)  # type: ignore[no-any-return]

    # A new thread is free of the modes that surround a compiled graph's call, which upset tracing.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(compile_without_gradients).result()


def _widen_long_sums(graph: Graph) -> None:
    """On a CPU, Inductor adds terms one by one, which rounds worse than PyTorch's tree of sums."""
    for node in [each for each in graph.nodes if each.target in _SUMS]:
        terms, total = ops.fake_of(node.all_input_nodes[0]), ops.fake_of(node)
        is_long = terms.numel() > _MOST_TERMS_IN_FLOAT32 * total.numel()
        if is_long and total.is_cpu and terms.dtype == total.dtype == torch.float32:
            node.update_kwarg("dtype", torch.float64)
            with graph.inserting_after(node):
                narrow = graph.call_function(
                    _aten._to_copy.default, (node,), {"dtype": total.dtype}
                )
            node.replace_all_uses_with(narrow)
            narrow.update_arg(0, node)
