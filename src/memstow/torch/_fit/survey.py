"""What a fitting knows of its models' modules. It keeps none of them alive."""

import weakref
import zlib
from collections.abc import Iterable, Iterator

from torch import nn

from memstow.torch._layers import find_head, find_layers, is_compiled


class Survey:
    def __init__(self) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        self._parameters: list[weakref.ref[nn.Parameter]] = []
        self.numbers: dict[int, int] = {}
        """By a layer's `id`, the number under which the recorder knows it."""
        self.names: dict[int, str] = {}
        self.heads: set[int] = set()
        """The `id` of each projection that makes a model's logits."""
        self.has_compiled = False

    def update(self, models: Iterable[nn.Module]) -> None:
        modules: dict[nn.Module, None] = {}
        numbers, heads = {}, set()
        for model in models:
            modules.update(dict.fromkeys(model.modules()))
            if (head := find_head(model)) is not None:
                heads.add(id(head))
            for layer, name in find_layers(model, opened=head).items():
                numbers[id(layer)] = self.number_of(name)
        self._modules = [weakref.ref(module) for module in modules]
        self._parameters = [
            weakref.ref(each) for module in modules for each in module.parameters(recurse=False)
        ]
        self.numbers, self.heads = numbers, heads
        self.has_compiled = any(map(is_compiled, modules))

    def number_of(self, name: str) -> int:
        """Jobs share a device's recorder, so a number must mean the same to all of them."""
        number = zlib.crc32(name.encode(errors="replace")) >> 1
        self.names[number] = name
        return number

    def modules(self) -> Iterator[nn.Module]:
        return (module for each in self._modules if (module := each()) is not None)

    def training_state(self) -> tuple[int, bool]:
        """How many parameters are being trained, and whether the last of them has a gradient."""
        trained = [p for each in self._parameters if (p := each()) is not None and p.requires_grad]
        return len(trained), bool(trained) and trained[-1].is_leaf and trained[-1].grad is not None
