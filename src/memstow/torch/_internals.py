"""The private names of PyTorch's that `fit` and the report need. Each has a test."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

plain_cross_entropy: Any = _C._nn.cross_entropy_loss
is_compiler_on: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback
"""Whether `torch.compile` would compile a function that was called now."""


def is_transformed() -> bool:
    """Whether PyTorch is tracing or transforming the code, so that its tensors may not be real."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
        or not _C._autograd._saved_tensors_hooks_is_enabled()
    )


def has_saved_tensor_hooks() -> bool:
    """Whether the program saves autograd's tensors in its own way, as a checkpoint does."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def keeps_graph() -> bool:
    """Whether the backward pass that is running has `retain_graph`."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


@contextlib.contextmanager
def as_plain_tensors() -> Iterator[None]:
    """Within this, no subclass of Tensor, mode, transform or trace hears of what is done."""
    untraced = _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C._dispatch_key_parse("Tracer")))
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch(), untraced:
        yield


def address_of(tensor: Tensor) -> int:
    """Where a tensor's storage begins. Unlike `data_ptr`, this does not count as a raw write."""
    if hasattr(Tensor, "const_data_ptr") and tensor.numel():
        start: int = _C.TensorBase.const_data_ptr(tensor)
        return start - int(tensor.storage_offset()) * tensor.element_size()
    return tensor.untyped_storage().data_ptr()


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor, such as a view or NumPy's, is over the same storage."""
    return _use_count(tensor) > _lone_use_count()


def _use_count(tensor: Tensor) -> int:
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


@functools.cache
def _lone_use_count() -> int:
    """A storage's Python object may count as a user. That depends on the version of PyTorch."""
    return _use_count(torch.empty(1, device="cpu"))


def never_compile(function: Callable[..., Any], *, nor_its_callees: bool = True) -> None:
    """Stops `torch.compile` from compiling a function that runs at a graph break.

    `torch.compiler.disable` does the same, but importing the compiler takes seconds.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    callees = skip if nor_its_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))
