"""Keeps gradient hooks from being called for a tensor that only an unused output depends on.

Eager never reaches such a tensor. A compiled graph is one autograd node with an edge to every
input, so autograd goes on along all of them, and would call the hooks there with None.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from memstow.torch._compile import internals

Hooks = dict[int, Callable[..., Any]]


class _UnlessNone:
    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, gradient: object) -> Any:
        return None if gradient is None else self.hook(gradient)


def skip_hooks_on_none(hooks_of_inputs: Iterable[Hooks]) -> None:
    """Until this backward pass ends, these hooks and those of the leaves ahead ignore None."""
    guarded = [hooks for hooks in (*hooks_of_inputs, *_hooks_of_leaves_ahead()) if hooks]
    for hooks in guarded:
        for key, hook in hooks.items():
            hooks[key] = hook if isinstance(hook, _UnlessNone) else _UnlessNone(hook)

    def restore() -> None:
        for hooks in guarded:
            for key, hook in hooks.items():
                hooks[key] = hook.hook if isinstance(hook, _UnlessNone) else hook

    internals.after_backward(restore)


def _hooks_of_leaves_ahead() -> Iterator[Hooks]:
    seen, pending = set(), [internals.running_node()]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        if (leaf := internals.leaf_of(node)) is not None:
            yield internals.gradient_hooks(leaf)
