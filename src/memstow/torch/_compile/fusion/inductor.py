"""The one place that calls Inductor. It is imported only for `"kernels": "inductor"`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor

from memstow.torch._compile.ir import kernels, ops
from memstow.torch._compile.ir.sketch import Sketch

# A frozen weight is a second copy that no budget could hold, and it would miss later changes.
_OPTIONS = {"freezing": False}


def compile_sketch(sketch: Sketch) -> Callable[..., Sequence[Any]]:
    module = sketch.graph()
    for node in module.graph.find_nodes(op="call_function", target=kernels.safe_softmax):
        node.target = torch.ops.aten._safe_softmax.default
    module.recompile()
    inputs = [ops.fake_of(node) for node in module.graph.find_nodes(op="placeholder")]
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        return torch._inductor.compile(module, inputs, options=_OPTIONS)  # type: ignore[no-any-return]
