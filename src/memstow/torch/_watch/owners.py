"""Marks the blocks that are weights, gradients, optimizer state and inputs."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from memstow import _core
from memstow._categories import GRADIENTS, STATE, WEIGHTS
from memstow.runtime._labels import Journal, Mark
from memstow.torch._internals import address_of
from memstow.torch._tensors import is_plain, parts_of, tensors_in

GpuMarker = Callable[[Sequence[tuple[int, int]], bool], None]
"""Takes pairs of an address and a mark, and whether they replace earlier marks."""


class Owners:
    def __init__(self, journal: Journal, mark_on_gpu: GpuMarker) -> None:
        self._mark_on_gpu = mark_on_gpu
        self._number_of: Callable[[str, str], int] = functools.cache(
            lambda category, path: journal.number_of(Mark(category, path))
        )
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._mapped: dict[int, weakref.finalize[Any, Any]] = {}

    def add_modules(self, paths: dict[nn.Module, str]) -> None:
        self._paths.update(paths)
        self.mark_weights()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def mark_weights(self) -> None:
        elsewhere = self.mark(WEIGHTS, self._weights())
        # A weight that is mapped from a file takes memory too, though no allocator has seen it.
        mapped = {
            address_of(each) + int(each.storage_offset()) * each.itemsize: (each, path)
            for each, path in elsewhere
            if each.numel()
        }
        for address in self._mapped.keys() - mapped.keys():
            self._mapped.pop(address)()
        for address, (tensor, path) in mapped.items():
            if address not in self._mapped or not self._mapped[address].alive:
                _core.adopt_block(address, tensor.nbytes, self._number_of(WEIGHTS, path))
                self._mapped[address] = weakref.finalize(
                    tensor.untyped_storage(), _core.disown_block, address
                )
                self._mapped[address].atexit = False

    def mark_gradients(self) -> None:
        self.mark(GRADIENTS, [(each.grad, path) for each, path in self._weights() if each.is_leaf])

    def mark_state(self) -> None:
        """Also marks the parameters that belong to no module which has been called."""
        paths = {id(each): path for each, path in self._weights()}
        for optimizer in list(self._optimizers):
            stepped = (each for group in optimizer.param_groups for each in group["params"])
            loose = [each for each in stepped if id(each) not in paths]
            self.mark(WEIGHTS, ((each, "") for each in loose))
            self.mark(GRADIENTS, ((each.grad, "") for each in loose if each.is_leaf))
            states = list(optimizer.state.items())
            self.mark(
                STATE, ((t, paths.get(id(p), "")) for p, state in states for t in tensors_in(state))
            )

    def mark(
        self, category: str, tensors: Iterable[tuple[Tensor | None, str]], *, replaces: bool = True
    ) -> list[tuple[Tensor, str]]:
        """Returns the tensors in main memory that are not on the heap."""
        on_cpu, entries, on_gpu = [], [], []
        for whole, path in tensors:
            if whole is None:
                continue
            number = self._number_of(category, path)
            for tensor in (whole,) if is_plain(whole) else parts_of(whole):
                if tensor.is_cpu:
                    on_cpu.append((tensor, path))
                    entries.append((address_of(tensor), number))
                elif tensor.is_cuda:
                    on_gpu.append((address_of(tensor), number))
        if on_gpu:
            self._mark_on_gpu(on_gpu, replaces)
        return [on_cpu[index] for index in _core.mark_blocks(entries, replaces)]

    def _weights(self) -> list[tuple[Tensor, str]]:
        return [
            (each, path)
            for module, path in list(self._paths.items())
            for table in (module._parameters, module._buffers)
            if table
            for each in table.values()
            if each is not None
        ]
