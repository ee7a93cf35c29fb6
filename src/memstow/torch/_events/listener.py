"""What can be heard of a PyTorch program."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

CallModule = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class Listener:
    """A method that is given `proceed` surrounds the event, and calls that to let it happen.

    No method is called in code that `torch.compile` traces.
    """

    def call_module(
        self, proceed: CallModule, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return proceed(module, args, kwargs)

    def run_backward(self, proceed: Callable[[], Any]) -> Any:
        """A backward pass that no other one encloses."""
        return proceed()

    def cross_entropy(self, proceed: Callable[..., Tensor], *args: Any) -> Tensor:
        """The arguments are logits, target, weight, reduction, ignored index and smoothing."""
        return proceed(*args)

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer has been made."""

    def before_step(self, optimizer: Optimizer) -> None:
        """This comes before the optimizer's own hooks."""

    def after_step(self, optimizer: Optimizer) -> None:
        """This comes after the optimizer's own hooks."""
