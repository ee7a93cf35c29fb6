"""Slices the head of TRL's trainers, in versions that project the logits themselves.

Those never call the last layer. They work on tiles of up to 4,096 rows, of which they may hold
several copies in float32, and that is more than a usual batch's whole logits.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from memstow.torch._events import Patches
from memstow.torch._fit.inexact.rows import Host

_MODULE, _FUNCTION = "trl.kernels.chunked_logprob", "ChunkedLogProbFunction"
_ROWS = "TOKEN_CHUNK_SIZE"
# How many things the head does to a tile, as `Host` counts them.
_STEPS = 3


def install(patches: Patches, host_for: Callable[[Tensor, int], Host | None]) -> None:
    """`host_for` takes the hidden states and the bytes of their logits. None leaves those whole."""
    module: Any = sys.modules.get(_MODULE)
    if not (hasattr(module, _FUNCTION) and hasattr(module, _ROWS)):
        return

    def in_slices(original: Callable[..., Any], rows: int | None, *args: Any) -> Any:
        usual_rows = getattr(module, _ROWS)
        try:
            setattr(module, _ROWS, min(rows or usual_rows, usual_rows))
            return original(*args)
        finally:
            setattr(module, _ROWS, usual_rows)

    def wrap_forward(original: Callable[..., Any]) -> Any:
        def forward(ctx: Any, hidden: Tensor, weight: Tensor, *args: Any) -> Any:
            host = host_for(hidden, 4 * len(hidden) * len(weight))
            fixed_bytes = 4 * weight.numel() * (1 + weight.requires_grad)
            ctx.memstow_rows = host and host.rows_per_slice(
                len(hidden), len(weight), _STEPS, fixed_bytes
            )
            return in_slices(original, ctx.memstow_rows, ctx, hidden, weight, *args)

        return staticmethod(forward)

    def wrap_backward(original: Callable[..., Any]) -> Any:
        def backward(ctx: Any, *gradients: Any) -> Any:
            return in_slices(original, getattr(ctx, "memstow_rows", None), ctx, *gradients)

        return staticmethod(backward)

    patches.apply(getattr(module, _FUNCTION), "forward", wrap_forward)
    patches.apply(getattr(module, _FUNCTION), "backward", wrap_backward)
