"""Wraps every private name of PyTorch's that the backend uses. Each has a test."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import schemas
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._higher_order_ops import auto_functionalize
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, is_nested_int
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["FakeTensor", "OpOverload"]

Boxed = Callable[[list[Any]], list[Any]]
"""A function that empties its list of arguments, so that no caller keeps the tensors alive."""

_NO_BOUND = 2**62

# Tracing


def trace(module: GraphModule, inputs: list[Any], **compilers: Any) -> Callable[..., Any]:
    """Runs AOTAutograd on a graph, with settings that keep eager's results."""
    with (
        # A backward pass is meant to run outside autocast, and eager's formulas assume so.
        torch._functorch.config.patch(backward_pass_autocast="off"),
        # This keeps a random op whose result is unused, since it still advances the generator.
        torch._inductor.config.patch(fallback_random=True),
        _tangents_without_gaps(),
        _autocast_cache_kept() if _uses_autocast(module, inputs) else contextlib.nullcontext(),
    ):
        backend = aot_autograd(keep_inference_input_mutations=True, **compilers)
        return backend(module, inputs)


def _tangents_without_gaps() -> contextlib.AbstractContextManager[object]:
    """Makes tracing assume a compact gradient for an output that is a slice, such as `x[:, 0]`.

    It would assume the slice's own strides, and copy each real gradient into a buffer with gaps.
    """
    meta = schemas.MemoryFormatMeta
    guess = meta.from_tensor

    def guess_compact(output: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_static = output.layout == torch.strided and not output._has_symbolic_sizes_strides
        if is_static and not torch.ops.aten.is_non_overlapping_and_dense(output):
            return meta(memory_format=suggested_format(output))
        return guess(output, *args, **kwargs)

    return mock.patch.object(meta, "from_tensor", staticmethod(guess_compact))


@contextlib.contextmanager
def _autocast_cache_kept() -> Iterator[None]:
    """Keeps autocast's cache of cast weights working while tracing.

    Eager casts a leaf once however often it is used, and so sums its gradients in the low
    precision. Tracing normally turns that cache off, and makes no tensor a leaf.
    """
    mirror = torch._mirror_autograd_meta_to  # type: ignore[attr-defined]

    def mirror_leaves_too(source: torch.Tensor, copy: torch.Tensor) -> None:
        if source.is_leaf and source.requires_grad:
            copy.requires_grad_()
        else:
            mirror(source, copy)

    with (
        mock.patch.object(proxy_tensor, "disable_autocast_cache", contextlib.nullcontext),
        mock.patch.object(torch, "_mirror_autograd_meta_to", mirror_leaves_too),
    ):
        try:
            yield
        finally:
            torch.clear_autocast_cache()


def _uses_autocast(module: GraphModule, inputs: list[Any]) -> bool:
    kinds = {item.device.type for item in inputs if isinstance(item, torch.Tensor)}
    is_on = any(torch.amp.is_autocast_available(k) and torch.is_autocast_enabled(k) for k in kinds)
    return is_on or _calls(module, torch.amp._enter_autocast)  # type: ignore[attr-defined]


def _calls(module: GraphModule, target: object) -> bool:
    parts = (part for part in module.modules() if isinstance(part, GraphModule))
    return any(node.target is target for part in parts for node in part.graph.nodes)


def boxed(function: Boxed) -> Boxed:
    """Marks a function as Boxed, so that AOTAutograd passes it one list."""

    def call(arguments: list[Any]) -> list[Any]:
        return function(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that Dynamo does not trace into it."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return,no-untyped-call]


@contextlib.contextmanager
def tracing_overrides(
    decompositions: Mapping[Any, Callable[..., Any] | None],
    shapes: Mapping[Any, Callable[..., Any]],
) -> Iterator[None]:
    """Overrides how some ops are traced, for the length of a `with` statement.

    `decompositions` replaces an op's Python decomposition, and None leaves the op as in eager.
    `shapes` gives a shape rule to an op that has none for symbolic sizes.
    """
    keys = torch._C.DispatchKey
    originals = {op: dict(op.py_kernels) for op in (*decompositions, *shapes)}
    try:
        for op, kernel in decompositions.items():
            for key in (keys.Autograd, keys.CompositeImplicitAutograd):
                if op.py_kernels.pop(key, None) and kernel:
                    op.py_kernels[key] = kernel
        for op, kernel in shapes.items():
            op.py_kernels.setdefault(keys.Meta, kernel)
        for op in originals:
            op._dispatch_cache.clear()
        yield
    finally:
        for op, original in originals.items():
            op.py_kernels.clear()
            op.py_kernels.update(original)
            op._dispatch_cache.clear()


def is_whole_joint_graph(module: GraphModule) -> bool:
    """Whether the partitioner was given the top-level joint graph, and not a nested region."""
    return "desc" in module.graph.output_node().meta


def partition_region(
    joint: GraphModule, inputs: Any, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """Splits a nested region into forward and backward with PyTorch's own partitioner."""
    # With fallback_random on, the forward pass's random ops would be kept in backward too.
    with torch._inductor.config.patch(fallback_random=False):
        return default_partition(joint, inputs, **options)


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def is_tagged_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def checkpoint_region(node: Node) -> int | None:
    """The id of the user's checkpoint that asks for this node to be recomputed, or None."""
    policies = CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE
    return node.meta.get("ac_graph_id", 0) if node.meta.get("recompute") in policies else None


def enclosing_checkpoint(node: Node) -> int | None:
    """The id of the user's checkpoint around this node, even a selective one that saves it."""
    return node.meta.get("ac_graph_id", 0) if "recompute" in node.meta else None


def new_fake_mode() -> FakeTensorMode:
    """A mode in which ops work out the sizes and strides of their results, and no values."""
    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def any_symint() -> torch.SymInt:
    return ShapeEnv().create_unbacked_symint()


def inputs_are_independent() -> bool:
    """Whether no output aliases an input, and no input that needs a gradient is mutated.

    Call it while compiling.
    """
    metadata: Any = TracingContext.get().fw_metadata
    return metadata.num_outputs_aliased_to_inputs == 0 and not any(
        info.requires_grad and (info.mutates_data or info.mutates_metadata)
        for info in metadata.input_info
    )


def weight_positions() -> list[int]:
    """Which inputs are a module's parameters and buffers. Call it while compiling."""
    metadata: Any = TracingContext.get().fw_metadata
    written = {index for index, info in enumerate(metadata.input_info) if info.mutates_data}
    return [index for index in metadata.static_input_indices if index not in written]


def is_freezing_asked_for() -> bool:
    """Whether the user has turned on Inductor's own setting, as TORCHINDUCTOR_FREEZING=1 does."""
    return bool(torch._inductor.config.freezing)


def identity_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Changes when a tensor is replaced or written to, unless that is done through `.data`."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def outputs_share_storage() -> bool:
    """Whether several outputs are views of one result. Call it while compiling."""
    metadata: Any = TracingContext.get().fw_metadata
    return any("alias_of_intermediate" in info.output_type.name for info in metadata.output_info)


def has_custom_backward(module: GraphModule) -> bool:
    return _calls(module, torch.ops.higher_order.autograd_function_apply)


# Mutation

FUNCTIONAL_CUSTOM_OP = auto_functionalize.auto_functionalized_v2
"""Calls a mutating custom op on copies. Returns the op's results, and then those copies."""


def mutated_tensors(call: Node) -> list[Node]:
    """The tensors that a call of FUNCTIONAL_CUSTOM_OP copies."""
    return call.kwargs["_all_bases"]  # type: ignore[return-value]


def mutated_position(result: Node) -> int:
    """Which of `mutated_tensors` this result is the copy of. Negative for the op's own results."""
    call, index = result.args
    assert isinstance(call, Node)
    assert isinstance(index, int)
    return index - len(call.meta["val"]) + len(mutated_tensors(call))


def stop_copying(call: Node, positions: Collection[int]) -> None:
    """Makes a call of FUNCTIONAL_CUSTOM_OP change some of its `mutated_tensors` themselves."""
    count = len(mutated_tensors(call))
    copied = tuple(position for position in range(count) if position not in positions)

    def without_those(results: Sequence[Any]) -> tuple[Any, ...]:
        first = len(results) - count
        return tuple(None if i - first in positions else each for i, each in enumerate(results))

    def custom_op(op: OpOverload, **options: Any) -> tuple[Any, ...]:
        return without_those(auto_functionalize.auto_functionalized_v2_dense(op, copied, **options))

    call.target, call.meta["val"] = custom_op, without_those(call.meta["val"])


@contextlib.contextmanager
def layouts_kept_by(names: Collection[str]) -> Iterator[None]:
    """Makes these in-place ops keep the strides of a permuted tensor while tracing.

    Tracing replaces each with its ordinary form, whose result may be contiguous.
    """
    dispatch: Any = FunctionalTensorMode.__torch_dispatch__

    def keeping(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_listed = isinstance(op, OpOverload) and op.overloadpacket.__name__ in names
        if not (is_listed and _is_permuted(args[0])):
            return dispatch(mode, op, types, args, kwargs)
        aten = torch.ops.aten
        changed = dispatch(mode, aten.clone.default, types, args[:1])
        dispatch(mode, op, types, (changed, *args[1:]), kwargs)
        return dispatch(mode, aten.copy_.default, types, (args[0], changed))

    with mock.patch.object(FunctionalTensorMode, "__torch_dispatch__", keeping):
        yield


def _is_permuted(tensor: object) -> bool:
    if not isinstance(tensor, FunctionalTensor) or tensor.layout != torch.strided:
        return False
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [size_hint(stride) for size, stride in axes if size_hint(size) > 1]
    return strides != sorted(strides, reverse=True)


# Ops


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def default_arguments(op: OpOverload) -> dict[str, Any]:
    return {each.name: each.default_value for each in op._schema.arguments}


def written_arguments(op: OpOverload) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def direct(function: Callable[..., Any]) -> Callable[..., Any]:
    """The C++ entry point of an op, which saves a Python frame. Other functions are unchanged."""
    return function._op if type(function) is OpOverload else function


def can_view(tensor: torch.Tensor, sizes: Sequence[int]) -> bool:
    """Whether a tensor can take these sizes without a copy."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return like.reshape(sizes).untyped_storage() is like.untyped_storage()


def suggested_format(tensor: torch.Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)


# Symbolic sizes


def expression(value: torch.SymInt) -> sympy.Expr:
    """The formula for a symbolic size, in a normal form so that equal sizes compare equal."""
    return _normal_form(value.node.shape_env, value.node.expr)


@functools.lru_cache(maxsize=256)
def _normal_form(environment: ShapeEnv, formula: sympy.Expr) -> sympy.Expr:
    return sympy.expand(environment.simplify(formula))


def is_ragged(value: torch.SymInt) -> bool:
    """Whether this stands for the varying dimension of a nested tensor, which is no number."""
    return is_nested_int(value) or is_nested_int(value.node.hint)


def size_hint(value: int | torch.SymInt) -> int:
    """The value of a size in the call that was traced, or 0 if it depends on data."""
    return value if isinstance(value, int) else int(value.node.hint or 0)


def nbytes_hint(tensor: torch.Tensor) -> int:
    """The bytes of a tensor's elements in the call that was traced."""
    return size_hint(tensor.numel()) * tensor.element_size()


def upper_bounds(value: torch.SymInt) -> dict[sympy.Symbol, int | None]:
    """The upper bound of each symbol in a size, or None for a symbol that has no bound."""
    ranges = value.node.shape_env.var_to_range
    return {
        symbol: int(ranges[symbol].upper) if ranges[symbol].upper < _NO_BOUND else None
        for symbol in expression(value).free_symbols
    }


# Running


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Turns off autograd and autocast, whose work the traced graph already holds."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_id() -> int:
    return torch._C._current_graph_task_id()


def backward_accumulates() -> bool:
    """Whether the running backward pass adds every gradient to `.grad`, unlike `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()  # type: ignore[no-any-return,no-untyped-call]


def running_node() -> Any:
    return torch._C._current_autograd_node()


def leaf_of(node: Any) -> torch.Tensor | None:
    """The leaf into whose `.grad` this autograd node adds, if it is such a node."""
    kind: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    return node.variable if isinstance(node, kind) else None


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The hooks from `register_hook`, in the dictionary from which autograd calls them."""
    return tensor._backward_hooks or {}


def storages(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The storages that hold a strided or sparse tensor's bytes. Any other kind has none here."""
    if tensor.layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        is_stored = torch._C._has_storage(tensor) and not tensor._is_zerotensor()
        parts = [tensor] if is_stored else []
    return [part.untyped_storage() for part in parts]


def after_backward(callback: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def is_batched(gradient: object) -> bool:
    """Whether this is a batch of gradients, as under `is_grads_batched`."""
    is_legacy = torch._C._functorch.is_legacy_batchedtensor
    return isinstance(gradient, torch.Tensor) and is_legacy(gradient)


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def takes_gradient_early(leaf: torch.Tensor) -> bool:
    """Whether a leaf's gradient is consumed on arrival: added to `.grad`, or given to a hook."""
    return leaf.grad is not None or bool(leaf._post_accumulate_grad_hooks)


def saved_numbers(output: torch.Tensor) -> tuple[Any, list[Any]]:
    """The autograd node behind a compiled graph's output, and the numbers that it has saved."""
    node = (output if output._base is None else output._base).grad_fn
    if not hasattr(node, "symints"):
        node = output.grad_fn
    return node, getattr(node, "symints", [])
