"""The settings of PyTorch that a replay must share with the forward pass, such as autocast."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import overrides

_C: Any = torch._C


def _set_function_modes(modes: list[Any]) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


# Each setting's reader and writer. Programs commonly change these for a part of a step alone.
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], object]], ...] = (
    (_C._get_flash_sdp_enabled, _C._set_sdp_use_flash),
    (_C._get_mem_efficient_sdp_enabled, _C._set_sdp_use_mem_efficient),
    (_C._get_math_sdp_enabled, _C._set_sdp_use_math),
    (_C._get_cudnn_sdp_enabled, _C._set_sdp_use_cudnn),
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    (_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    # The default device is one of these modes.
    (overrides._get_current_function_mode_stack, _set_function_modes),
)


class Modes:
    """The settings at the time that this object was made."""

    def __init__(self, device: torch.device) -> None:
        self._values = [read() for read, _ in _SETTINGS]
        self._caches_casts = torch.is_autocast_cache_enabled()
        self.autocast = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in dict.fromkeys(("cpu", device.type))
        )

    @contextlib.contextmanager
    def restored(self, *, needs_cast_cache: bool) -> Iterator[None]:
        """Without `needs_cast_cache`, autocast's cache is left off where that saves memory."""
        # Outside autocast the cache of weights' casts is empty, and filling it only takes memory.
        is_cache_live = any(torch.is_autocast_enabled(kind) for kind, _, _ in self.autocast)
        caches_casts = self._caches_casts and (is_cache_live or needs_cast_cache)
        with contextlib.ExitStack() as stack:
            for (read, write), value in zip(_SETTINGS, self._values, strict=True):
                if (present := read()) != value:
                    stack.callback(write, present)
                    write(value)
            for kind, dtype, is_enabled in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled, caches_casts))
            stack.enter_context(torch.enable_grad())
            yield


def is_transformed() -> bool:
    """Whether PyTorch is tracing or transforming the code, or someone else is saving its tensors.

    `fit` leaves such code alone. The user's own checkpoints are the commonest case.
    """
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
        or not _C._autograd._saved_tensors_hooks_is_enabled()
    )


def innermost_pack_hook() -> Any:
    """The function to which autograd now gives each tensor that it saves, or None."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def collective_count() -> int:
    """How many collective operations this process has started, over all its process groups."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    count = 0
    for group in torch.distributed.distributed_c10d._world.pg_map:
        # Some backends keep no count.
        with contextlib.suppress(RuntimeError):
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def never_compile(function: Callable[..., Any], *, nor_its_callees: bool = True) -> None:
    """Stops `torch.compile` from compiling a function that runs at a graph break.

    `torch.compiler.disable` does the same, but importing the compiler takes seconds.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    callees = skip if nor_its_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))
