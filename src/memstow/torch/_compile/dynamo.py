"""Asks Dynamo what it is compiling, and what it has left out. All of this is private to PyTorch."""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch._dynamo import config, eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

_PLUMBING = "torch", "memstow", "contextlib", "functools"


def traced_function() -> str:
    """The name and source line of what is being compiled. A method is named by its object's class.

    Call it while compiling.
    """
    frame = InstructionTranslator.current_tx()
    code, variables = frame.f_code, frame.f_locals
    name = code.co_qualname
    # Dynamo's wrapper has the function in `fn`, and a decorator's has the model first in `args`.
    wrapped = variables.get("fn") if code.co_name == "inner" else None
    arguments = variables.get("args")
    first = arguments[0] if isinstance(arguments, tuple) and arguments else None
    owner = getattr(wrapped, "__self__", wrapped) if wrapped else variables.get("self", first)
    if isinstance(owner, nn.Module):
        if code.co_flags & inspect.CO_VARARGS and "<locals>" in name:
            code = getattr(inspect.unwrap(type(owner).forward), "__code__", code)
        name = f"{type(owner).__name__}.{code.co_name}"
    elif wrapped is not None:
        code = getattr(inspect.unwrap(wrapped), "__code__", code)
        name = code.co_qualname
    return f"{name} ({Path(code.co_filename).name}:{code.co_firstlineno})"


def has_graph_break(module: GraphModule) -> bool:
    """Whether the compiled function does more than this graph holds. Call it while compiling."""
    if getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False):
        return True
    # Dynamo runs some frames eagerly and compiles what they call: one with a break in a loop, and
    # the `forward` of PyTorch's own containers.
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "compile_wrapper":
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _PLUMBING or frame.f_code.co_name == "forward":
            return True
        frame = frame.f_back
    return False


def tracing_through_checkpoints() -> contextlib.AbstractContextManager[object]:
    """Lets Dynamo trace a checkpoint that changes a Python object, as transformers' layers do.

    The change is then made once, where eager makes it again in the backward pass.
    """
    name = "skip_fwd_side_effects_in_bwd_under_checkpoint"
    return config.patch({name: True}) if hasattr(config, name) else contextlib.nullcontext()


def surround_calls(
    backend: object, make: Callable[[Any], Callable[[], contextlib.AbstractContextManager[Any]]]
) -> None:
    """Puts a `with` statement around each call of a function that is compiled with `backend`.

    `make` gets the options of each `torch.compile`, and returns what opens that statement. Dynamo
    offers this to backends, but `torch.compile` hides a backend inside a wrapper that lacks it.
    """
    wrap: Any = eval_frame.get_compiler_fn

    def wrap_with_context(compiler: Any) -> Any:
        wrapped = wrap(compiler)
        if getattr(compiler, "compiler_fn", None) is backend:
            wrapped.backend_ctx_ctor = make(compiler.kwargs.get("options"))
        return wrapped

    eval_frame.get_compiler_fn = wrap_with_context  # type: ignore[assignment]
