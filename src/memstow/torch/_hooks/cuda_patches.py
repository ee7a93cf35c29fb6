"""Patches the parts of `torch.cuda` that work only with PyTorch's own caching allocator."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from memstow import _core
from memstow._errors import HookError, HookWarning
from memstow.runtime._devices import memory_info, reset_peak
from memstow.runtime._manager import allocator

_FIGURES = ("current", "peak", "allocated", "freed")
_BYTES = {
    "allocated_bytes": "live_bytes",
    "active_bytes": "live_bytes",
    "requested_bytes": "live_bytes",
    "reserved_bytes": "reserved_bytes",
}
_UNKNOWN = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
_COUNTS = (
    "num_alloc_retries",
    "num_ooms",
    "num_oom_rejections",
    "num_sync_all_streams",
    "num_device_free",
)


def patch_caching_allocator_api(torch: Any, current_kind: Callable[[], str]) -> None:
    """Makes PyTorch's memory functions answer from memstow, or raise a clear error.

    It replaces functions of `torch._C`, so that names imported earlier are covered too.
    """

    def set_fraction(fraction: float, index: int) -> None:
        device = f"cuda:{index}"
        allocator(current_kind(), device, limit=int(fraction * memory_info(device)[1]))

    def get_fraction(index: int) -> float:
        limit = allocator(current_kind(), f"cuda:{index}").settings["limit"]
        return limit / memory_info(f"cuda:{index}")[1] if isinstance(limit, int) else 1.0

    replacements: dict[str, Callable[..., Any]] = {
        "_cuda_memoryStats": memory_stats,
        "_accelerator_getDeviceStats": memory_stats,
        "_cuda_resetPeakMemoryStats": _reset_peak,
        "_accelerator_resetPeakStats": _reset_peak,
        "_cuda_resetAccumulatedMemoryStats": lambda _: None,
        "_accelerator_resetAccumulatedStats": lambda _: None,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_emptyCache": torch.cuda.empty_cache,
        "_cuda_getMemoryFraction": get_fraction,
        "_cuda_setMemoryFraction": set_fraction,
        "_cuda_memorySnapshot": _refuse_history,
        "_cuda_record_memory_history": _record_history,
        "_cuda_record_memory_history_legacy": _record_history,
    }
    for name, function in replacements.items():
        setattr(torch._C, name, function)
    _keep_benchmark_off(torch)
    # CUDA graphs are refused before capture starts. If the hook refused them later, the stream and
    # the generator would be left capturing.
    torch.cuda.graph.__enter__ = torch.cuda.CUDAGraph.capture_begin = _refuse_graphs


def memory_stats(index: int) -> dict[str, Any]:
    """A GPU's counters in the form of PyTorch's, with zeros for what memstow does not count."""
    is_open = index in _core.open_cuda_indices()
    counters = _core.cuda_allocator(index).stats(None) if is_open else {}

    def figures(name: str = "") -> dict[str, int]:
        known = {"current": counters.get(name, 0), "peak": counters.get(f"peak_{name}", 0)}
        return dict.fromkeys(_FIGURES, 0) | known

    by_pool = {
        key: {"all": figures(name), "large_pool": figures(name), "small_pool": figures()}
        for key, name in (dict.fromkeys(_UNKNOWN, "") | _BYTES).items()
    }
    by_pool["allocation"]["all"]["allocated"] = counters.get("allocations", 0)
    return {
        **by_pool,
        **dict.fromkeys(_COUNTS, 0),
        "num_device_alloc": counters.get("device_calls", 0),
        "max_split_size": -1,
        "reserved_bytes_by_private_pools": {},
        "oversize_allocations": figures(),
        "oversize_segments": figures(),
    }


def _reset_peak(index: int) -> None:
    if index in _core.open_cuda_indices():
        reset_peak(f"cuda:{index}")


def _refuse_graphs(*_: object, **__: object) -> NoReturn:
    raise HookError(
        "memstow's CUDA allocator cannot serve CUDA graphs. Leave out torch.cuda.graph and "
        'mode="reduce-overhead", or memstow.install("cuda")'
    )


def _record_history(enabled: object, *_: object) -> None:
    """Libraries turn the history off as they clean up, whether or not it was on."""
    if enabled:
        _refuse_history()


def _refuse_history(*_: object, **__: object) -> NoReturn:
    raise HookError(
        "PyTorch's memory snapshots need its own allocator. Record one without "
        'memstow.install("cuda") and give it to `memstow replay`, or use a static step\'s trace()'
    )


def _keep_benchmark_off(torch: Any) -> None:
    """Keeps `cudnn.benchmark` off, with a warning if it is asked for.

    cuDNN's search asks the allocator for its largest free block, which a plug-in cannot say.
    """
    set_benchmark, get_benchmark = torch._C._set_cudnn_benchmark, torch._C._get_cudnn_benchmark

    def set_off(is_wanted: bool) -> None:
        if is_wanted:
            warnings.warn(
                "torch.backends.cudnn.benchmark stays off, since it needs PyTorch's own allocator. "
                "memstow.tune_convs(model) times convolutions in its place",
                HookWarning,
                stacklevel=3,
            )
        set_benchmark(False)

    set_off(get_benchmark())
    torch._C._set_cudnn_benchmark = set_off
    vars(type(torch.backends.cudnn))["benchmark"].setter = set_off
