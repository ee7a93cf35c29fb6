"""Divides any model into the blocks that `fit` can recompute, and remembers facts about each."""

import enum
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

# A module with more than this share of the model's layers is too large to recompute at once. The
# first figure applies to any module, the second to one that has blocks inside, and the third to
# one that has several blocks of one class inside, such as a stage of a ResNet.
_TOO_LARGE, _TOO_LARGE_WITH_BLOCKS, _TOO_LARGE_WITH_A_STACK = 1 / 2, 1 / 3, 1 / 8
_FAILURES_BEFORE_KEEPING = 2


class Role(enum.Enum):
    LAYER = enum.auto()
    """One of PyTorch's simple layers. It saves little besides its input, so it is not replayed."""
    BLOCK = enum.auto()
    """A module that is replayed whole. The calls inside it are not followed."""
    CONTAINER = enum.auto()
    """A module that calls blocks and layers. Replaying it recomputes a run of them together."""


@dataclass(eq=False)
class ModuleFacts:
    """What `fit` has learned about one module. It holds no reference to the module."""

    name: str
    role: Role
    weight_bytes: int
    """The size of its trainable parameters, and so of their gradients."""
    is_new: bool = True
    """A module is new until the end of its first backward pass, and gets extra checks till then."""
    copies_inputs: bool = False
    """Whether the program writes to this module's inputs between its call and the backward pass."""
    kept_because: str | None = None
    """Why its activations could not be evicted."""
    failures: int = 0
    verified: set[Hashable] = field(default_factory=set)
    """The kinds of call for which a replay has been seen to give the same bits."""
    verified_saves: int = 0
    """For a container, how many of its first saved tensors a replay has been seen to reproduce."""
    seconds_per_byte: float = 1e-9
    timed_replays: int = 0
    replay_scratch_bytes: int = 0
    """For a container, what its last replay took besides the activations that it brought back."""
    is_head: bool = False
    """Whether it is the projection that makes the model's logits."""

    @property
    def is_replayable(self) -> bool:
        """One failure is forgiven, since many modules set themselves up in their first call."""
        return self.failures < _FAILURES_BEFORE_KEEPING

    def refuse(self, reason: str, *, for_good: bool = False) -> None:
        self.kept_because = reason
        self.failures += _FAILURES_BEFORE_KEEPING if for_good else 1


def survey(model: nn.Module, *, opens_heads: bool = False) -> dict[nn.Module, ModuleFacts]:
    """Names every module of a model and gives it a role.

    With `opens_heads`, no block holds the last projection, so that its call can be seen.
    """
    heads = _heads(model)
    counts: dict[nn.Module, int] = {}
    total = _count_layers(model, counts)
    found = {}
    # cuDNN draws this dropout from a state of its own, and reseeds that if a generator is rewound.
    has_cudnn_dropout = any(
        isinstance(each, nn.RNNBase) and each.dropout and next(each.parameters()).is_cuda
        for each in model.modules()
    )
    everywhere = "the model has a cuDNN RNN with dropout" if has_cudnn_dropout else None
    for name, module in model.named_modules():
        obstacle = next(_obstacles(module), None)
        is_open = opens_heads and not heads.isdisjoint(module.modules())
        role = _role(module, counts[module] / total, is_blocked=is_open or obstacle is not None)
        found[module] = ModuleFacts(name or type(module).__name__, role, _trainable_bytes(module))
        found[module].is_head = module in heads
        if reason := obstacle or everywhere:
            found[module].refuse(reason, for_good=True)
    return found


def _heads(model: nn.Module) -> set[nn.Module]:
    """The widest linear layer, if it widens its input and no other layer is as wide."""
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    width = max((each.out_features for each in layers), default=0)
    widest = [each for each in layers if each.out_features == width]
    return {each for each in widest if len(widest) == 1 and width >= 2 * each.in_features > 0}


def _trainable_bytes(module: nn.Module) -> int:
    trained = (each for each in module.parameters() if each.requires_grad)
    return sum(each.nbytes for each in trained if not nn.parameter.is_lazy(each))


def _count_layers(module: nn.Module, counts: dict[nn.Module, int]) -> int:
    if module not in counts:
        # This entry ends the recursion if a module has an ancestor among its children.
        counts[module] = 0
        counts[module] = max(1, sum(_count_layers(child, counts) for child in module.children()))
    return counts[module]


def _role(module: nn.Module, share: float, *, is_blocked: bool) -> Role:
    if _is_simple(module) or isinstance(module, torch.jit.ScriptModule | nn.DataParallel):
        return Role.LAYER
    if is_compiled(module):
        # Compiled code cannot be entered, and replaying most of a model at once saves nothing.
        return Role.CONTAINER if share > _TOO_LARGE else Role.BLOCK
    classes = Counter(type(part) for part in _parts(module) if not _is_simple(part))
    limit = _TOO_LARGE
    if classes:
        has_stack = any(
            count > 1 and _has_children(module, kind) for kind, count in classes.items()
        )
        limit = _TOO_LARGE_WITH_A_STACK if has_stack else _TOO_LARGE_WITH_BLOCKS
    return Role.CONTAINER if is_blocked or share > limit else Role.BLOCK


def _has_children(module: nn.Module, kind: type) -> bool:
    """Tells a stack of blocks from, say, two normalization layers of the user's own class."""
    return any(part._modules for part in _parts(module) if type(part) is kind)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """A module's children, with each list or dictionary of modules replaced by its members."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif isinstance(child, nn.Sequential) and not all(map(_is_simple, child)):
            yield from child
        else:
            yield child


def _is_simple(module: nn.Module) -> bool:
    return (
        type(module).forward.__module__.startswith("torch.nn.modules.")
        and not module._modules
        and not isinstance(module, nn.RNNBase | nn.RNNCellBase)
    )


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def _obstacles(module: nn.Module) -> Iterator[str]:
    """The reasons, known before it runs, why a module must not be called a second time."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    for inner in module.modules():
        # A module's own hooks are not replayed, and FSDP2 does its work in hooks.
        is_sharded = isinstance(inner, sharded) and inner is not module
        if is_sharded or isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel):
            yield "it communicates with other devices"
        elif isinstance(inner, torch.jit.ScriptModule):
            yield "TorchScript changes its kernels as it counts calls"
