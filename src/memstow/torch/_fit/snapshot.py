"""Records the Python state that a module's call can reach, so that a replay sees the same.

That state is the module's attributes, buffers and hooks, the objects among its arguments (such as
a cache that it appends to), and the variables that its code names. A replay puts the recorded
contents back into the same objects, runs, and then undoes every change, its own included. Its
arguments are copies.
"""

import contextlib
import contextvars
import copyreg
import functools
import operator
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memstow.torch._device import interface_for, is_measurable
from memstow.torch._fit.fingerprints import checksum
from memstow.torch._fit.generators import Generators
from memstow.torch._fit.tensors import exact_copy, is_plain, span, storage_key, version_of
from memstow.torch._fit.variables import RESEEDING, Variables, is_library

# A buffer up to this size is copied before each call. A larger one must not be written to.
_MOST_COPIED_BYTES = 256 * 2**10
# The same for a frozen parameter. Most are only read, so fewer are copied.
_MOST_COPIED_PARAMETER_BYTES = 4 * 2**10
# The search stops at these depths below an argument and an attribute, and at larger collections.
_MOST_DEPTH, _MOST_ATTRIBUTE_DEPTH, _MOST_ITEMS = 6, 4, 512

_MISSING: Any = object()
_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, object}
    | {torch.dtype, torch.device, torch.Size, types.BuiltinFunctionType, types.ModuleType, type}
)
_COLLECTIONS = dict, list, set, deque
_PLAIN_LIBRARY_CLASSES = ("types", "argparse", "collections")
_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks"
_HOOK_FLAGS = "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"
_TENSOR_TABLES = "_parameters", "_buffers"
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class _Deferred:
    """Stands in the snapshot for a value that each replay needs afresh, such as a buffer's copy."""

    __slots__ = "__weakref__", "make"

    def __init__(self, make: Callable[["_Thaw"], Any]) -> None:
        self.make = make


class _Thaw:
    """Turns recorded values into those that one replay sees. Equal objects stay equal."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = inputs
        self.made: dict[_Deferred, Any] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) is not _Deferred:
            return value
        if value not in self.made:
            self.made[value] = value.make(self)
        return self.made[value]


class Snapshot:
    """The state before one call of a module.

    The call's `inputs` are not kept here, so that their memory can be evicted. A `thorough`
    snapshot also takes checksums, which show writes that bypass autograd's version counters.
    """

    def __init__(
        self,
        module: nn.Module,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        inputs: Sequence[Tensor],
        variables: Variables,
        *,
        with_own_hooks: bool,
        thorough: bool,
    ) -> None:
        self.generators = Generators()
        self.storages: set[int] = set()
        """The keys of the storages that the state keeps alive. Evicting them frees nothing."""
        self.obstacle: str | None = None
        self._collections: list[tuple[Any, Any]] = []
        self._variables: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._context: list[tuple[contextvars.ContextVar[Any], Any]] = []
        self._shared: list[tuple[Tensor, int]] = []
        self._weights: list[tuple[Tensor, int]] = []
        self._devices = {tensor.device for tensor in inputs}
        self._searched: set[Any] = set()
        self._known_variables = variables
        self._frozen: dict[int, Any] = {id(each): _input(i) for i, each in enumerate(inputs)}

        self._frozen[id(module)] = module
        self._record_module(module, with_hooks=with_own_hooks)
        for hooks in (
            nn.modules.module._global_forward_pre_hooks,
            nn.modules.module._global_forward_hooks,
        ):
            for hook in hooks.values():
                self._freeze(hook, _MOST_DEPTH)
        # Arguments are recorded as recipes for copies. The objects themselves may come to hold
        # this call's results, and then the graph would keep itself alive through the snapshot.
        self._arguments = self._freeze(arguments, _MOST_DEPTH + 2, as_copy=True)
        del self._frozen, self._searched, self._known_variables
        for device in self._devices:
            if is_measurable(device):
                self.generators.add(interface_for(device).default_generator())
        self._hook_count = self._count_hooks()
        watched = self._weights + self._shared if thorough else []
        self._checksums = [(tensor, checksum(tensor)) for tensor, _ in watched]

    def was_written(self) -> bool:
        """Whether a tensor that the snapshot has no copy of has changed."""
        return (
            _any_written(self._shared)
            or self._count_hooks() != self._hook_count
            or _any_written(self._weights)
            or not all(torch.equal(checksum(tensor), before) for tensor, before in self._checksums)
        )

    def _count_hooks(self) -> int:
        return sum(len(each._backward_hooks or ()) for each, _ in self._weights)

    def has_weights_that_step_in_backward(self) -> bool:
        return any(each._post_accumulate_grad_hooks for each, _ in self._weights)

    def weights_were_written(self) -> bool:
        return _any_written(self._weights)

    def weights_are_present(self) -> bool:
        """FSDP2 frees a block's gathered weights between its forward and backward passes."""
        return all(each.untyped_storage().nbytes() or not each.numel() for each, _ in self._weights)

    def finish(self) -> None:
        """Call this when the module has returned."""
        self.generators.finish()
        self._checksums = []

    @contextlib.contextmanager
    def restored(self, inputs: Sequence[Tensor]) -> Iterator[tuple[Any, Any]]:
        """Puts the recorded state in place for a `with` statement, and yields the arguments."""
        thaw = _Thaw(inputs)
        collections = [(each, _contents(each)) for each, _ in self._collections]
        places = [(holder, name) for (_, name), (holder, _) in self._variables.items()]
        values = [_read(*place) for place in places]
        tokens = [variable.set(thaw(value)) for variable, value in self._context]
        try:
            for collection, contents in self._collections:
                if isinstance(contents, dict):
                    _refill(
                        collection, dict(zip(contents, map(thaw, contents.values()), strict=True))
                    )
                else:
                    _refill(collection, list(map(thaw, contents)))
            for place, (_, value) in zip(places, self._variables.values(), strict=True):
                _write(*place, thaw(value))
            with self.generators.rewound():
                yield thaw(self._arguments)
        finally:
            for token in tokens:
                token.var.reset(token)
            for collection, contents in collections:
                _refill(collection, contents)
            for place, value in zip(places, values, strict=True):
                _write(*place, value)

    def _record_module(self, module: nn.Module, *, with_hooks: bool = True) -> None:
        attributes = vars(module)
        contents = attributes.copy()
        self._collections.append((attributes, contents))
        for table in _TENSOR_TABLES:
            if tensors := attributes[table]:
                frozen = {name: self._freeze_weight(each) for name, each in tensors.items()}
                self._collections.append((tensors, frozen))
        for child in module._modules.values():
            self._freeze(child, _MOST_DEPTH)
        for name in attributes.keys() - _MODULE_INTERNALS:
            if type(value := attributes[name]) not in _ATOMS:
                is_tensor = isinstance(value, Tensor)
                contents[name] = (
                    self._freeze_state(value)
                    if is_tensor
                    else self._freeze(value, _MOST_ATTRIBUTE_DEPTH)
                )
        for table, flags in zip(_HOOK_TABLES, _HOOK_FLAGS, strict=True):
            contents[table] = OrderedDict(hooks := attributes[table])
            if hooks:
                contents[flags] = attributes[flags].copy()
                for hook in hooks.values() if with_hooks else ():
                    self._freeze(hook, _MOST_DEPTH)
        self._record_variables(type(module).forward, type(module))

    def _record_variables(self, function: Any, owner: type | None) -> None:
        if (key := (function, owner)) not in self._searched:
            self._searched.add(key)
            for holder, name in self._known_variables[key]:
                if holder is RESEEDING:
                    self.generators.is_reseeded = True
                else:
                    self._record_variable(holder, name, _MOST_ATTRIBUTE_DEPTH)

    def _record_variable(self, holder: Any, name: str, depth: int) -> None:
        if (id(holder), name) not in self._variables:
            self._variables[id(holder), name] = holder, self._freeze(_read(holder, name), depth)

    def _freeze(self, value: Any, depth: int, *, as_copy: bool = False) -> Any:
        """Records what is mutable in a value. Returns what stands for the value in the snapshot."""
        if type(value) in _ATOMS:
            return value
        if (frozen := self._frozen.get(id(value), _MISSING)) is not _MISSING:
            return frozen
        if issubclass(type(value), Tensor):
            frozen = self._freeze_tensor(value, self._shared)
        elif isinstance(value, tuple):
            frozen = self._freeze_tuple(value, depth, as_copy=as_copy)
        elif as_copy and depth and _can_rebuild(value):
            return self._freeze_as_copy(value, depth - 1)
        else:
            frozen = self._frozen[id(value)] = value
            if issubclass(type(value), nn.Module):
                self._record_module(value)
            elif depth:
                self._record_object(value, depth - 1)
        self._frozen[id(value)] = frozen
        return frozen

    def _freeze_tuple(self, value: tuple[Any, ...], depth: int, *, as_copy: bool) -> Any:
        if not depth or len(value) > _MOST_ITEMS:
            return value
        items = [self._freeze(item, depth - 1, as_copy=as_copy) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        make = getattr(type(value), "_make", type(value))
        return _Deferred(lambda thaw: make(list(map(thaw, items))))

    def _freeze_as_copy(self, value: Any, depth: int) -> _Deferred:
        """Records a list, a dictionary or a plain object so that each replay builds its own."""
        kind: Any = type(value)

        def build(thaw: _Thaw) -> Any:
            # The copy is registered while it is empty, since its contents may refer to it.
            copy = thaw.made[frozen()] = kind.__new__(kind)
            if kind is list:
                copy.extend(map(thaw, contents.values()))
            else:
                items = zip(contents, map(thaw, contents.values()), strict=True)
                (copy if kind is dict else vars(copy)).update(items)
            return copy

        deferred = self._frozen[id(value)] = _Deferred(build)
        frozen: Any = weakref.ref(deferred)
        contents = dict(
            enumerate(value) if kind is list else value if kind is dict else vars(value)
        )
        for key, item in contents.items():
            if type(item) not in _ATOMS:
                contents[key] = self._freeze(item, depth, as_copy=True)
        return deferred

    def _record_object(self, value: Any, depth: int) -> None:
        if type(value) is dict:
            self._record_collection(value, depth)
            return
        if isinstance(value, _COLLECTIONS):
            self._record_collection(value, depth)
        elif isinstance(value, types.FunctionType):
            self._record_variables(value, None)
            return
        elif isinstance(value, types.MethodType):
            self._freeze(value.__self__, depth)
            self._record_variables(value.__func__, type(value.__self__))
            return
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._freeze(part, depth)
        elif isinstance(value, contextvars.ContextVar):
            if (present := value.get(None)) is not None:
                self._context.append((value, self._freeze(present, _MOST_DEPTH, as_copy=True)))
        elif self.generators.add(value):
            return
        elif hasattr(type(value), "__next__") and not hasattr(type(value), "fileno"):
            self.obstacle = "it can reach an iterator, which cannot be rewound"
        kind = type(value)
        is_ours = not is_library(kind.__module__) or kind.__module__ in _PLAIN_LIBRARY_CLASSES
        if is_ours and not isinstance(value, type | types.ModuleType | torch.optim.Optimizer):
            if kind.__dictoffset__:
                self._freeze(vars(value), depth + 1)
            for name in copyreg._slotnames(kind):  # type: ignore[attr-defined]
                self._record_variable(value, name, depth)

    def _record_collection(self, collection: Any, depth: int) -> None:
        contents = _contents(collection)
        if len(contents) <= _MOST_ITEMS:
            for key, item in contents.items() if type(contents) is dict else enumerate(contents):
                if type(item) not in _ATOMS:
                    contents[key] = self._freeze(item, depth)
        self._collections.append((collection, contents))

    def _freeze_weight(self, tensor: Tensor | None) -> Any:
        if tensor is not None and nn.parameter.is_lazy(tensor):
            self.obstacle = "its lazy parameters were not made yet"
            return tensor
        return None if tensor is None else self._freeze_state(tensor)

    def _freeze_state(self, tensor: Tensor) -> Any:
        """Freezes a module's own tensor. A small one is copied, since the call may update it."""
        if id(tensor) not in self._frozen:
            is_parameter = isinstance(tensor, nn.Parameter)
            most_bytes = _MOST_COPIED_PARAMETER_BYTES if is_parameter else _MOST_COPIED_BYTES
            is_fixed = not tensor.requires_grad and is_plain(tensor)
            if is_fixed and 0 < span(tensor) * tensor.element_size() <= min(
                most_bytes, tensor.untyped_storage().nbytes()
            ):
                self.storages.add(storage_key(tensor))
                copy, attributes = exact_copy(tensor), vars(tensor).copy()
                self._frozen[id(tensor)] = _Deferred(
                    lambda _: _copy_of(copy, attributes, is_parameter)
                )
            else:
                self._frozen[id(tensor)] = self._freeze_tensor(tensor, self._weights)
        return self._frozen[id(tensor)]

    def _freeze_tensor(self, tensor: Tensor, watched: list[tuple[Tensor, int]]) -> Any:
        if not is_plain(tensor):
            return tensor
        self._devices.add(tensor.device)
        self.storages.add(storage_key(tensor))
        if tensor.grad_fn is None:
            watched.append((tensor, version_of(tensor)))
            return tensor
        # Holding the tensor itself would keep an earlier step's graph alive.
        alias, attributes = tensor.detach(), vars(tensor).copy()
        watched.append((alias, version_of(alias)))
        return _Deferred(lambda _: stand_in_for(alias, attributes, requires_grad=True))


def stand_in_for(values: Tensor, attributes: dict[str, Any], *, requires_grad: bool) -> Tensor:
    """A tensor with these values that belongs to no graph, so a replay can add no hook to one."""
    tensor = values.detach()
    if requires_grad:
        # Autocast would keep a cast of a leaf in its cache, but not a cast of a view.
        tensor = torch.ops.aten.alias(tensor.requires_grad_())
    vars(tensor).update(attributes)
    return tensor


def _copy_of(values: Tensor, attributes: dict[str, Any], is_parameter: bool) -> Tensor:
    copy = (
        nn.Parameter(exact_copy(values), requires_grad=False)
        if is_parameter
        else exact_copy(values)
    )
    vars(copy).update(attributes)
    return copy


def _can_rebuild(value: Any) -> bool:
    kind: Any = type(value)
    if kind is list or kind is dict:
        return len(value) <= _MOST_ITEMS
    return _is_plain_class(kind) and len(vars(value)) <= _MOST_ITEMS


@functools.lru_cache(maxsize=1024)
def _is_plain_class(kind: Any) -> bool:
    """Whether all the state of a class's instances is in their `__dict__`."""
    return bool(
        (not is_library(kind.__module__) or kind is types.SimpleNamespace)
        and kind.__dictoffset__
        and kind.__new__ in (object.__new__, types.SimpleNamespace.__new__)
        and not copyreg._slotnames(kind)  # type: ignore[attr-defined]
        and not any(hasattr(kind, name) for name in ("__del__", "__next__"))
        and not issubclass(kind, nn.Module | torch.optim.Optimizer)
    )


def _input(index: int) -> _Deferred:
    return _Deferred(lambda thaw: thaw.inputs[index])


def _any_written(watched: list[tuple[Tensor, int]]) -> bool:
    return any(version_of(tensor) != version for tensor, version in watched)


def _contents(collection: Any) -> Any:
    if type(collection) is dict:
        return collection.copy()
    if isinstance(collection, dict):
        return dict(_base_of(collection).items(collection))
    return list(collection)


def _base_of(mapping: dict[Any, Any]) -> Any:
    """A subclass may forbid changes, as transformers' outputs do, so its methods are bypassed."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _refill(collection: Any, contents: Any) -> None:
    """Gives a collection these contents. Other threads may use it, so equal ones are left."""
    if not isinstance(collection, dict):
        if len(collection) != len(contents) or not all(map(operator.is_, collection, contents)):
            collection.clear()
            (collection.update if isinstance(collection, set) else collection.extend)(contents)
        return
    base = _base_of(collection)
    if len(collection) != len(contents) or not all(
        map(operator.is_, base.keys(collection), contents)
    ):
        base.clear(collection)
    elif all(map(operator.is_, base.values(collection), contents.values())):
        return
    if base is dict:
        dict.update(collection, contents)
    else:
        for key, value in contents.items():
            base.__setitem__(collection, key, value)


def _read(holder: Any, name: str) -> Any:
    if isinstance(holder, dict):
        return holder.get(name, _MISSING)
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # An empty closure cell raises the second.
        return _MISSING


def _write(holder: Any, name: str, value: Any) -> None:
    if _read(holder, name) is value:
        return
    if isinstance(holder, dict):
        holder.pop(name) if value is _MISSING else holder.update({name: value})
    elif value is _MISSING:
        delattr(holder, name)
    else:
        # The object may be a frozen dataclass.
        (type if isinstance(holder, type) else object).__setattr__(holder, name, value)
