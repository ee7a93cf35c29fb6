"""The public names for tuning, which the package loads on first use."""

import os
import sys
from typing import TYPE_CHECKING, Any, TypeVar

from memstow._errors import ArgumentError
from memstow._frameworks import hook_frameworks
from memstow._pickles import answer_to_old_names, recipe
from memstow._text import quoted
from memstow.torch._hooks.build import cache_folder
from memstow.torch._static import is_module
from memstow.tune._choice import Choices
from memstow.tune._registry import Tuner, parse_policy

if TYPE_CHECKING:
    from torch import nn

Model = TypeVar("Model", bound="nn.Module")


class Registry(Tuner):
    """Finds the fastest algorithm for each key that fits a workspace limit. Thread-safe.

    Args:
        path: A file in which choices last, and which processes may share. None keeps them in
            memory. A choice holds for one kind of processor, thread count and PyTorch version.
        progress: Whether to show a bar while tuning. None does so on a terminal.
    """

    def _install_hooks(self) -> None:
        hook_frameworks()

    def _software(self) -> tuple[int, str | None]:
        if torch := sys.modules.get("torch"):
            return torch.get_num_threads(), str(torch.__version__)
        return len(os.sched_getaffinity(0)), None

    def __reduce__(self) -> tuple[Any, ...]:
        is_shared = self in _shared.values()
        return recipe("shared registry") if is_shared else recipe("registry", self.path)


_shared: dict[object, Registry] = {}


def shared_registry() -> Registry:
    """The default registry, whose file is in memstow's cache folder."""
    path = cache_folder() / "tuning.json"
    return _shared.get(path) or _shared.setdefault(path, Registry(path))


def tune_convs(
    model: Model,
    workspace_limit: int | str | None = "64MiB",
    mode: str = "limited",
    registry: Registry | None = None,
    *,
    channels_last: bool | None = None,
) -> Model:
    """Have each 1-D and 2-D convolution run the fastest algorithm whose scratch fits the limit.

    The model is changed in place and returned. Each shape is tuned when it is first met, apart for
    the forward pass and the two gradients. Results may differ in rounding.

    Args:
        model: An `nn.Module`. Its other layers are left as they are.
        workspace_limit: The most that a convolution may allocate besides its result.
        mode: "limited", "fastest" (ignores the limit) or "off" (the first algorithm that fits).
        registry: Where choices are kept. The default is a file in memstow's cache folder.
        channels_last: None passes activations on channels-last where nothing can tell. True does
            so always, the model's outputs included, and False never.
    """
    _require_module(model)
    limit, mode = parse_policy(workspace_limit, mode)
    if not isinstance(registry, Registry | None):
        raise ArgumentError(f"registry must be a memstow.Registry; got {quoted(registry)}")
    if not isinstance(channels_last, bool | None):
        raise ArgumentError(f"channels_last must be None or a bool; got {quoted(channels_last)}")
    from memstow.torch._convs import layers, passes

    layers.tune(model, passes.tuning_for(registry or shared_registry(), limit, mode), channels_last)
    return model


def untune_convs(model: Model) -> Model:
    """Undo `tune_convs`, as before scripting or quantizing. Returns the model."""
    _require_module(model)
    from memstow.torch._convs import layers

    layers.untune(model)
    return model


def conv_choices(model: "nn.Module") -> Choices:
    """What has been chosen for a tuned model's convolutions so far, and why. Print it."""
    _require_module(model)
    from memstow.torch._convs import layers

    return layers.choices_of(model)


def _require_module(model: object) -> None:
    if not is_module(model):
        raise ArgumentError(f"expected a torch.nn.Module; got {quoted(model)}")


answer_to_old_names(__name__)
