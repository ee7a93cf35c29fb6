"""Keeps tensors in a file that has no name, so that nothing is left behind even after a kill.

A home is a mapping of the file, which lets `state_dict` and `torch.save` read it. Copies go through
`pread` and `pwrite` instead, which take no page faults and add nothing to the process's RSS.

A forked child must see the homes as they were, as it does all other memory. So a fork freezes the
file: both processes map it privately, and each moves to a file of its own before it saves again.
"""

import ctypes
import functools
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from torch import Tensor

from memstow._errors import FileError
from memstow._sizes import format_size
from memstow._text import printable
from memstow.runtime._devices import memory_info
from memstow.torch._device.stores import Pairs, Store, Transfer

_PIECE_BYTES = 16 * 2**20
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


class _FileTransfer(Transfer):
    def __init__(
        self, threads: ThreadPoolExecutor, copy: Callable[[Pairs], None], pairs: Pairs
    ) -> None:
        # The task is given the list and empties it, so that the worker holds no tensor afterwards.
        self._future = threads.submit(copy, list(pairs))

    def wait(self) -> None:
        self._future.result()

    finish = wait


class FileStore(Store):
    """Uses the first of `folders` that has room for the first reservation."""

    def __init__(self, folders: list[Path]) -> None:
        super().__init__()
        self._folders = folders
        self._file: IO[bytes] | None = None
        self._mappings: list[mmap.mmap] = []
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="memstow-offload")
        self._unsynced_bytes = 0
        self._has_forked = False
        _open_stores().add(self)

    @property
    def is_frozen(self) -> bool:
        return self._has_forked

    def freeze(self) -> None:
        offset, was_frozen, self._has_forked = 0, self._has_forked, True
        for mapping in () if was_frozen else self._mappings:
            assert self._file is not None
            _map_privately(mapping, self._file.fileno(), offset)
            offset += len(mapping)

    def load(self, pairs: Pairs) -> Transfer:
        return self._start(self._read, pairs)

    def save(self, pairs: Pairs) -> Transfer:
        # Reading the homes, as `torch.save` does, maps their pages. This takes them out of RSS.
        for mapping in () if self._has_forked else self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)
        return self._start(self._write, pairs)

    def _start(self, copy: Callable[[Pairs], None], pairs: Pairs) -> Transfer:
        if all(tensor.device.type == "cpu" for tensor, _ in pairs):
            return _FileTransfer(self._threads, copy, pairs)
        for tensor, home in pairs:
            staging = home.new_empty_strided(home.shape, home.stride())
            if copy == self._read:
                copy([(staging, home)])
                tensor.copy_(staging)
            else:
                copy([(staging.copy_(tensor), home)])
        return Transfer()

    def _grow(self, offset: int, nbytes: int) -> memoryview:
        try:
            if self._file is None:
                self._folders.sort(key=lambda folder: shutil.disk_usage(folder).free < nbytes)
                self._file = tempfile.TemporaryFile(dir=self._folders[0], buffering=0)  # noqa: SIM115
                # The mappings have descriptors of their own, so homes outlive this one.
                weakref.finalize(self, self._file.close).atexit = False
            # The disk's blocks are taken now, so that no later write can fail for want of them.
            os.posix_fallocate(self._file.fileno(), offset, nbytes)
            self._mappings.append(mmap.mmap(self._file.fileno(), nbytes, offset=offset))
            return memoryview(self._mappings[-1])
        except OSError as error:
            if self._file is not None:
                self._file.truncate(offset)
            raise FileError(
                error.errno,
                f"cannot keep {format_size(nbytes)} of optimizer state in "
                f"{printable(str(self._folders[0]))}: {error.strerror}. No state was lost. Free "
                "some disk space, or name another folder with `offload`",
            ) from None

    def _read(self, pairs: Pairs) -> None:
        for descriptor, piece, offset in self._pieces(pairs):
            while len(piece):
                count = os.preadv(descriptor, [piece], offset)
                if not count:
                    raise FileError("the file of offloaded optimizer state has been cut short")
                piece, offset = piece[count:], offset + count

    def _write(self, pairs: Pairs) -> None:
        free_bytes = memory_info("cpu")[0]
        for descriptor, piece, offset in self._pieces(pairs):
            start, nbytes = offset, len(piece)
            while len(piece):
                count = os.pwrite(descriptor, piece, offset)
                piece, offset = piece[count:], offset + count
            if free_bytes < 2 * self._capacity:
                self._limit_page_cache(descriptor, start, nbytes, free_bytes)

    def _limit_page_cache(self, descriptor: int, offset: int, nbytes: int, free_bytes: int) -> None:
        """A container's limit counts the page cache, and dirty pages cannot be taken back."""
        # On dirty pages, this advice starts the writing without waiting for it.
        os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)
        self._unsynced_bytes += nbytes
        if self._unsynced_bytes > free_bytes / 2:
            self._unsynced_bytes = 0
            os.fdatasync(descriptor)

    def _pieces(self, pairs: Pairs) -> Iterator[tuple[int, memoryview, int]]:
        assert self._file is not None
        assert isinstance(pairs, list)
        while pairs:
            tensor, home = pairs.pop(0)
            data, offset = _bytes_of(tensor), self._offsets[home.data_ptr()]
            for start in range(0, len(data), _PIECE_BYTES):
                yield self._file.fileno(), data[start : start + _PIECE_BYTES], offset + start


@functools.cache
def _open_stores() -> weakref.WeakSet[FileStore]:
    stores: weakref.WeakSet[FileStore] = weakref.WeakSet()
    os.register_at_fork(before=lambda: [store.freeze() for store in list(stores)])  # type: ignore[func-returns-value]
    return stores


def _map_privately(mapping: mmap.mmap, descriptor: int, offset: int) -> None:
    """Maps the same part of the file at the same address, so that writes no longer reach it."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    if libc.mmap(address, len(mapping), access, flags, descriptor, offset) != address:
        raise FileError(ctypes.get_errno(), "cannot keep offloaded state apart from a forked child")


def _bytes_of(tensor: Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
