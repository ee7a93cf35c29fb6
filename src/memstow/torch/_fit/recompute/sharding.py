"""What `fit` does about libraries that shard a model's weights."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from memstow._errors import ArgumentError
from memstow.torch._fit.recompute.recorder import RECORD, Recorder
from memstow.torch._tensors import is_plain

# What stage 3, and stages 1 and 2, put on each parameter.
_ZERO_MARKS = "ds_id", "_hp_mapping"


def refuse_engines(model: nn.Module) -> None:
    """ZeRO frees and swaps the storages of weights and gradients, and steps them in its own way."""
    if any(hasattr(each, mark) for each in model.parameters() for mark in _ZERO_MARKS):
        raise ArgumentError(
            "fit cannot hold a model to a budget under DeepSpeed's ZeRO, which owns its "
            "parameters, gradients and optimizer state. Use one or the other, or FSDP2"
        )


class ShardedModules:
    """Keeps recomputing inside each of FSDP2's modules, whose weights exist only while it runs."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._handles: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()

    def watch(self, modules: Iterable[nn.Module]) -> None:
        sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        for module in modules:
            if isinstance(module, sharded) and module not in self._handles:
                # These run inside FSDP2's own hooks, which gather the weights and free them.
                self._handles[module] = [
                    module.register_forward_pre_hook(self._borrow),
                    module.register_forward_hook(self._cut, prepend=True),
                ]

    def release(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for handle in self._handles.pop(module, ()):
                handle.remove()

    def _borrow(self, module: nn.Module, _: object) -> None:
        self._recorder.note_weights(filter(is_plain, module.parameters()), are_borrowed=True)

    def _cut(self, *_: object) -> None:
        if self._recorder.panel.mode == RECORD:
            self._recorder.cut()
