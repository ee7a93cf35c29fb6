"""Blocks of memory and tensors in them. They know no allocator and no framework."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, overload

from memstow import _core
from memstow._errors import ArgumentError, BlockError
from memstow._sizes import format_size, parse_size
from memstow._text import quoted
from memstow.runtime._devices import find_device
from memstow.runtime._layouts import DTYPES, Layout, ShapeLike, Size, parse_layout
from memstow.runtime._streams import DEFAULT_STREAM, parse_stream

if TYPE_CHECKING:
    from memstow.planning._plan import BucketPlan, Plan

_DLPACK_DEVICES = {"cpu": 1, "cuda": 2}
_NO_SYNCHRONISATION = -1


class _Bytes(_core.View):
    """The base of Block and Tensor: a range of a block's bytes that frameworks can import."""

    __slots__ = ("__weakref__", "_device", "_layout")

    def __init__(self, claim: _core.Claim, offset: int, layout: Layout, device: str) -> None:
        shape, (_, code, itemsize, letters), _ = layout
        super().__init__(claim, offset, shape, code, 8 * itemsize, letters)
        self._layout = layout
        self._device = device

    @property
    def ptr(self) -> int:
        """The address of the first byte; 0 in a block of no bytes."""
        return self._address()

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def device(self) -> str:
        return self._device

    def view(self, offset: Size, shape: ShapeLike, dtype: object) -> "Tensor":
        """A dense, row-major tensor `offset` bytes into this. It keeps the block alive.

        It must lie inside this, and its address must be a multiple of its element's size.
        """
        start, layout = parse_size(offset, "offset"), parse_layout(shape, dtype)
        if start + layout.nbytes > self._nbytes:
            # This raises if the block has been freed, which is the more useful error.
            self._address()
            raise ArgumentError(
                f"a view of {layout.nbytes} bytes at offset {start} does not fit in {self._nbytes}"
            )
        if (self._address() + start) % layout.dtype.itemsize:
            raise ArgumentError(
                f"offset {start} is byte {self._offset + start} of the block, but "
                f"{layout.dtype.name} must be aligned to {layout.dtype.itemsize}"
            )
        tensor = Tensor(self._claim, self._offset + start, layout, self._device)
        tensor._block = self._block if isinstance(self, Tensor) else self  # type: ignore[assignment]
        return tensor

    def record_stream(self, stream: object) -> None:
        """Say that work on another stream uses the block, so that its memory waits for that too.

        DLPack does so by itself.
        """
        self._claim.share(parse_stream(stream, find_device(self._device)), False)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, index = self._device.partition(":")
        if kind not in _DLPACK_DEVICES:
            raise BlockError("a simulated device stores no data, so it has none to export")
        return _DLPACK_DEVICES[kind], int(index or 0)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: Sequence[int] | None = None,
        dl_device: Sequence[int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        own_device, device = self.__dlpack_device__(), find_device(self._device)
        if dl_device is not None and tuple(dl_device) != own_device:
            raise BlockError(f"it is on {self._device}, and cannot go to {quoted(dl_device)}")
        if copy and device.is_cuda:
            raise BlockError("memstow does not copy on a GPU; import it, and copy that")
        if stream != _NO_SYNCHRONISATION:
            self._claim.share(parse_stream(stream, device), True)
        is_versioned = max_version is not None and max_version[0] >= 1
        return (self._copy() if copy else self)._to_dlpack(own_device, is_versioned, bool(copy))

    def _copy(self) -> "_Bytes":
        source = self.view(0, self._nbytes, "uint8")
        claim = find_device(self._device).device_allocator.allocate(
            _core.Kind.heap, self._nbytes, 64, DEFAULT_STREAM, _core.Source.direct
        )
        memoryview(Block(claim, self._nbytes, self._device))[:] = memoryview(source)
        return _Bytes(claim, 0, self._layout, self._device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        shape, dtype, nbytes = self._layout
        if not self._device.startswith("cuda") or not dtype.buffer_format:
            raise AttributeError(f"{dtype.name} on {self._device} has no CUDA array interface")
        address = self._address()
        # A consumer of this interface holds only this object, so the memory is pinned until the
        # object dies.
        self._pin()
        order = "|" if dtype.itemsize == 1 else "<"
        return {
            "shape": shape,
            "typestr": f"{order}{dtype.name[0]}{dtype.itemsize}",
            "data": (address if nbytes else 0, False),
            "version": 3,
            "strides": None,
            "stream": self._claim.stream,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Converts to a NumPy array, or raises the buffer protocol's error.

        Without this, NumPy would hide that error and wrap this as an object.
        """
        import numpy

        return (numpy.array if copy else numpy.asarray)(memoryview(self), dtype)

    def __reduce__(self) -> NoReturn:
        raise BlockError("memory cannot be pickled or copied; do that with np.from_dlpack() of it")

    def _describe(self) -> str:
        return f"on {self._device}" + (", freed" if self._claim.is_freed else "")


class Block(_Bytes):
    """Bytes from an allocator. It is freed by `free`, by leaving `with`, or with its last view.

    A block exports itself as bytes, through DLPack and the buffer protocol.
    """

    __slots__ = ()

    def __init__(self, claim: _core.Claim, nbytes: int, device: str) -> None:
        super().__init__(claim, 0, Layout((nbytes,), DTYPES["uint8"], nbytes), device)

    def free(self, *, direct: bool = False) -> None:
        """End the block and its views. Using either from now on raises `BlockError`.

        What was exported stays valid, and the memory is returned when the last of that is gone.
        `direct` returns it to the device, in place of the allocator's cache.
        """
        self._claim.free(bool(direct))

    @overload
    def bind(self, plan: "Plan") -> dict[str, "Tensor"]: ...
    @overload
    def bind(self, plan: "BucketPlan") -> dict[Any, dict[str, "Tensor"]]: ...
    def bind(self, plan: Any) -> Any:
        """Each planned tensor's view, by name; for buckets, such a dict for each key.

        A view has the shape and type that the graph gives, and otherwise is of bytes.
        """
        # Imported late, to keep `import memstow` quick.
        from memstow.runtime._binding import bind

        return bind(self, plan)

    def __enter__(self) -> Self:
        self._address()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._claim.is_freed:
            self.free()

    def __repr__(self) -> str:
        return f"<Block of {format_size(self._nbytes)} {self._describe()}>"


class Tensor(_Bytes):
    """A typed view. `np.from_dlpack`, `torch.from_dlpack` and `memoryview` share its bytes."""

    __slots__ = ("_block",)
    _block: Block

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> str:
        return self._layout.dtype.name

    @property
    def block(self) -> Block:
        return self._block

    @property
    def offset(self) -> int:
        """Bytes from the start of its block."""
        return self._offset

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)} at byte {self._offset} {self._describe()}>"
