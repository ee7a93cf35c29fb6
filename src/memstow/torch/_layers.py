"""Finds a model's layers: the repeated parts that a user would checkpoint or compile."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

# A module with more than this share of the model's simple modules is a container. The first figure
# applies to any module, the second to one that has layers inside, and the third to one that has
# several layers of one class inside, such as a stage of a ResNet.
_TOO_LARGE, _TOO_LARGE_WITH_LAYERS, _TOO_LARGE_WITH_A_STACK = 1 / 2, 1 / 3, 1 / 8


def find_layers(model: nn.Module, opened: nn.Module | None = None) -> dict[nn.Module, str]:
    """The outermost modules that are no containers, with their names. None of them holds `opened`.

    A simple module between layers, such as an embedding, is listed too.
    """
    counts: dict[nn.Module, int] = {}
    total = _count_simple_modules(model, counts)
    names = {module: name for name, module in model.named_modules()}
    found, seen, open_modules = {}, {model}, [model]
    while open_modules:
        module = open_modules.pop()
        holds_opened = opened is not None and module is not opened and opened in module.modules()
        if holds_opened or _is_container(module, counts[module] / total):
            children = [each for each in module.children() if each not in seen]
            seen.update(children)
            open_modules += reversed(children)
        else:
            found[module] = names[module] or type(module).__name__
    return found


def find_head(model: nn.Module) -> nn.Linear | None:
    """The projection that makes the logits: the one widest linear module, if it widens a lot."""
    linears = [each for each in model.modules() if isinstance(each, nn.Linear)]
    width = max((each.out_features for each in linears), default=0)
    widest = [each for each in linears if each.out_features == width]
    return widest[0] if len(widest) == 1 and width >= 2 * widest[0].in_features > 0 else None


def is_simple(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's own modules that have no parts."""
    is_own = type(module).forward.__module__.startswith("torch.nn.modules.")
    is_recurrent = isinstance(module, nn.RNNBase | nn.RNNCellBase)
    is_opaque = isinstance(module, torch.jit.ScriptModule | nn.DataParallel)
    return is_opaque or (is_own and not module._modules and not is_recurrent)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def _count_simple_modules(module: nn.Module, counts: dict[nn.Module, int]) -> int:
    if module not in counts:
        # This entry ends the recursion if a module has an ancestor among its children.
        counts[module] = 0
        counts[module] = max(
            1, sum(_count_simple_modules(child, counts) for child in module.children())
        )
    return counts[module]


def _is_container(module: nn.Module, share: float) -> bool:
    if is_simple(module) or not module._modules:
        return False
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return True
    classes = Counter(type(part) for part in _parts(module) if not is_simple(part))
    if is_compiled(module) or not classes:
        return share > _TOO_LARGE
    has_stack = any(count > 1 and _has_children(module, kind) for kind, count in classes.items())
    return share > (_TOO_LARGE_WITH_A_STACK if has_stack else _TOO_LARGE_WITH_LAYERS)


def _has_children(module: nn.Module, kind: type) -> bool:
    """Tells a stack of layers from, say, two normalizations of the user's own class."""
    return any(part._modules for part in _parts(module) if type(part) is kind)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """A module's children, with each list or dictionary of modules replaced by its members."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif isinstance(child, nn.Sequential) and not all(map(is_simple, child)):
            yield from child
        else:
            yield child
