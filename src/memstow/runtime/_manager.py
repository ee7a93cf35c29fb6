"""One allocator for each device and kind."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, overload

from memstow import _core
from memstow._errors import ArgumentError
from memstow._pickles import recipe
from memstow._sizes import parse_size
from memstow._text import quoted
from memstow.runtime import _settings
from memstow.runtime._blocks import Block, Tensor
from memstow.runtime._devices import Device, find_device, lock
from memstow.runtime._layouts import ShapeLike, Size, parse_layout
from memstow.runtime._settings import Settings, default, parse_kind
from memstow.runtime._stats import Stats, with_rss
from memstow.runtime._streams import parse_stream

if TYPE_CHECKING:
    from memstow.planning._plan import BucketPlan, Plan

MOST_ALIGNMENT = 2 * 1024**2


class Allocator:
    """Hands out one device's memory in one way. Get it from `memstow.allocator`. Thread-safe."""

    def __init__(self, kind: str, device: Device) -> None:
        self._kind = _core.Kind[kind]
        self._device = device
        self._settings: Settings | None = None

    @property
    def kind(self) -> str:
        return self._kind.name

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def settings(self) -> Mapping[str, Any]:
        """Its current settings, read-only. To change some, pass them to `memstow.allocator`."""
        return MappingProxyType(self._settings or {})

    def alloc(self, nbytes: Size, alignment: Size = 64, *, stream: object = None) -> Block:
        """A block whose contents are undefined.

        `alignment` is a power of two, at most 2 MiB; every block is aligned to 64 at least, and
        on a GPU to 512. There it is for use on `stream`, by default the default stream.
        Raises `memstow.OutOfMemoryError` if releasing what is cached does not make room.
        """
        count, boundary = parse_size(nbytes, "nbytes"), parse_size(alignment, "alignment")
        if boundary.bit_count() != 1 or boundary > MOST_ALIGNMENT:
            raise ArgumentError(
                f"alignment must be a power of two, at most 2 MiB; got {quoted(alignment)}"
            )
        handle = parse_stream(stream, self._device)
        claim = self._device.device_allocator.allocate(
            self._kind, count, boundary, handle, _core.Source.direct
        )
        return Block(claim, count, self.device)

    def empty(self, shape: ShapeLike, dtype: object, *, stream: object = None) -> Tensor:
        """A tensor in a block of its own, which is freed when nothing refers to it."""
        layout = parse_layout(shape, dtype)
        return self.alloc(layout.nbytes, stream=stream).view(0, layout.shape, layout.dtype.name)

    @overload
    def bind(self, plan: "Plan") -> dict[str, Tensor]: ...
    @overload
    def bind(self, plan: "BucketPlan") -> dict[Any, dict[str, Tensor]]: ...
    def bind(self, plan: Any) -> Any:
        """As `Block.bind`, in a new block of the plan's size and alignment."""
        from memstow.runtime._binding import size_and_alignment

        return self.alloc(*size_and_alignment(plan)).bind(plan)

    def stats(self) -> Stats:
        return with_rss(self._device.device_allocator.stats(self._kind))

    def reset_peak(self) -> None:
        self._device.device_allocator.reset_peak(self._kind)

    def release(self) -> int:
        """Return what is cached to the device, and say how many bytes. Live blocks stay."""
        return self._device.device_allocator.release(self._kind)

    def __repr__(self) -> str:
        return f"memstow.allocator({self.kind!r}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return recipe("allocator", self.kind, self.device)

    def _resolve(self, given: Mapping[str, object]) -> Settings:
        """The settings that would result from `given`, checked but not applied."""
        if self._device.is_cuda:
            return _resolve_for_gpus(
                self.kind, given, self._settings or _for_all_gpus.get(self.kind)
            )
        if self._settings is None and self._device.is_simulated:
            # What a simulation counts must not depend on the clock.
            given = {"idle_seconds": None, **given}
        return _settings.resolve(self.kind, given, self._settings)

    def _configure(self, given: Mapping[str, object]) -> Self:
        if given or self._settings is None:
            with lock():
                settings = self._resolve(given)
                self._device.device_allocator.configure(self._kind, _settings.to_native(settings))
                self._settings = settings
        return self


_allocators: dict[tuple[str, str], Allocator] = {}
_for_all_gpus: dict[str, Settings] = {}


def _resolve_for_gpus(kind: str, given: Mapping[str, object], earlier: Settings | None) -> Settings:
    # By default a GPU keeps its idle memory, since releasing waits for the GPU and lets other
    # processes take the memory.
    idle_seconds = given.get("idle_seconds", None if earlier else default(None))
    if isinstance(idle_seconds, _settings.Default):
        given = {**given, "idle_seconds": default(None)}
    return _settings.resolve(kind, given, earlier)


def configure_gpus(kind: str, given: Mapping[str, object]) -> None:
    """Applies settings to every GPU, now or when first used.

    It opens no GPU, since that would take memory on each.
    """
    with lock():
        _for_all_gpus[kind] = _resolve_for_gpus(kind, given, _for_all_gpus.get(kind))
        _core.set_cuda_defaults(_core.Kind[kind], _settings.to_native(_for_all_gpus[kind]))
        for index in _core.open_cuda_indices():
            unconfigured(kind, find_device(f"cuda:{index}"))._configure(given)


def allocator(kind: str = default("heap"), device: object = "cpu", **settings: Any) -> Allocator:
    """The process's allocator of this kind for this device.

    Settings that are given replace the earlier ones, for all its users. The others stay as they
    are, and at first come from their MEMSTOW_* variables.

    Args:
        kind: "naive" takes each block from the device. "pooled" rounds sizes to pages and keeps
            freed blocks; "rounded" does so with powers of two. "heap" reuses any free bytes.
        device: "cpu", "cuda", "cuda:1", or a simulated one such as "sim:16GiB".
        limit: The most bytes that it may reserve, "auto" or None.
        idle_seconds: What is cached for this long goes back to the device. None keeps it.
        huge_pages: Ask the kernel for transparent huge pages.
        page_size: Pools round every size up to this (4096).
        large_size: "pooled" rounds sizes above this up to its multiples (2 MiB).
        linear_cutoff: "rounded" turns from powers of two to multiples of this (16 MiB).
        reserve_percent: A pool empties its cache before it takes any of the device's last 5%.
        max_cached: The most bytes that a pool keeps; None is no cap. "auto" is the most that it
            has had in use, within 32 MiB and half the device.
    """
    return unconfigured(parse_kind(kind, "kind"), find_device(device))._configure(settings)


def unconfigured(kind: str, device: Device) -> Allocator:
    """The allocator for this kind and device, without applying any settings to it."""
    key = kind, device.name
    return _allocators.get(key) or _allocators.setdefault(key, Allocator(kind, device))
