"""The archive that torch.export.save writes. Only its JSON is read, so PyTorch is not needed."""

import re
import zipfile
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import IO, Any

from memstow._errors import Error, FormatError
from memstow._text import listed, quoted
from memstow.formats._aten import ELEMENT_BYTES, TensorLayout
from memstow.formats._export_graph import GraphBuilder, Node
from memstow.formats._expressions import Dimensions
from memstow.formats._files import decode, parse_json, read_limited
from memstow.planning._graph import Graph

Json = dict[str, Any]

_PROGRAM = re.compile(r"(?:[^/]*/)?(?:models/[^/]+|serialized_exported_program)\.json")
# These only switch a mode around their body, which therefore runs exactly once.
_WRAPPERS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")
_COND = "higher_order.cond"
_STRIDED = 7
# That of torch 2.5.
_OLDEST_SCHEMA = 7


def read_export_archive(file: IO[bytes], name: str, dims: Mapping[str, int]) -> Graph:
    program = _read_program(file)
    try:
        return _Reader(program, Dimensions(dims)).read(name)
    except Error:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        _refuse_if_old(program)
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise FormatError(f"the exported program is damaged, or too new ({cause})") from None


def _refuse_if_old(program: Any) -> None:
    version = program.get("schema_version") if isinstance(program, dict) else None
    major = version.get("major") if isinstance(version, dict) else version
    if type(major) is int and 0 < major < _OLDEST_SCHEMA:
        raise FormatError(
            f"the exported program is too old: it has schema version {major}, and memstow reads "
            f"{_OLDEST_SCHEMA} and later. Export the model again with torch.export.export and "
            "torch.export.save, under torch 2.5 or later"
        ) from None


def _read_program(file: IO[bytes]) -> Any:
    try:
        with zipfile.ZipFile(file) as archive:
            programs = [name for name in archive.namelist() if _PROGRAM.fullmatch(name)]
            if not programs:
                raise FormatError(
                    "the zip file holds no program from torch.export.save "
                    "(save a spreadsheet as CSV; a checkpoint has no graph)"
                )
            if len(programs) > 1:
                raise FormatError(f"it holds several programs, {listed(programs)}; save one alone")
            with archive.open(programs[0]) as member:
                return parse_json(decode(read_limited(member)))
    except Error:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        RuntimeError,
        ValueError,
        OverflowError,
    ) as error:
        raise FormatError(f"the zip file is cut off or damaged ({error})") from None


def _tensor_names(argument: Any) -> Iterator[str]:
    """The names of the tensors in an argument or a list of them, at any depth."""
    if isinstance(argument, list):
        for entry in argument:
            yield from _tensor_names(entry)
    elif "name" in argument:
        yield argument["name"]
    else:
        for kind, value in argument.items():
            if kind == "as_string_to_argument":
                yield from _tensor_names(list(value.values()))
            elif "tensor" in kind:
                yield from _tensor_names(value)


def _has_symbols(arguments: Iterable[Json]) -> bool:
    return any(kind.startswith("as_sym_") for argument in arguments for kind in argument)


class _Reader:
    def __init__(self, program: Json, dimensions: Dimensions) -> None:
        self._program, self._dimensions = program, dimensions
        self._layouts: dict[str, TensorLayout] = {}
        self._problems: list[str] = []

    def read(self, name: str) -> Graph:
        graph = self._program["graph_module"]["graph"]
        inputs = list(_tensor_names(graph["inputs"]))
        names = {tensor: tensor for tensor in inputs}
        # A size that depends on data is named u0, u1 and so on, and counts at its upper bound.
        ranges = self._program.get("range_constraints", {}).items()
        bounds = {key: each.get("max_val") for key, each in ranges if re.fullmatch(r"u\d+", key)}
        self._dimensions.assume({key: most for key, most in bounds.items() if most is not None})
        for tensor in inputs:
            self._add_layout(tensor, graph["tensor_values"][tensor])
        nodes = list(self._nodes(graph, names, ""))
        self._dimensions.require_all(self._problems)
        self._check_ranges()
        builder = GraphBuilder(self._layouts, inputs)
        for node in nodes:
            builder.add(node)
        outputs = [names[tensor] for tensor in _tensor_names(graph["outputs"])]
        return builder.finish(outputs, name, self._dimensions.used)

    def _nodes(self, graph: Json, names: dict[str, str], prefix: str) -> Iterator[Node]:
        """Yields a graph's nodes, with the bodies of wrappers inlined.

        `names` maps this graph's tensors to their names in the whole program.
        """
        for position, node in enumerate(graph["nodes"]):
            target = node["target"].removeprefix("torch.ops.")
            arguments = {e["name"] or str(i): e["arg"] for i, e in enumerate(node["inputs"])}
            tensors = {
                key: [names[tensor] for tensor in found]
                for key, argument in arguments.items()
                if (found := list(_tensor_names(argument)))
            }
            outputs = list(_tensor_names(node["outputs"]))
            name = prefix + (node.get("name") or next(iter(outputs), f"node_{position}"))
            bodies = [a["as_graph"]["graph"] for a in arguments.values() if "as_graph" in a]
            passed = [tensor for found in tensors.values() for tensor in found]
            if target in _WRAPPERS:
                [body] = bodies
                results = yield from self._inlined(body, passed, f"{name}.")
                names.update(zip(outputs, results, strict=True))
                continue
            if target != _COND and (bodies or target.startswith("higher_order.")):
                self._problems.append(
                    f"{target} node {quoted(name)}: no control flow but torch.cond can be planned"
                )
            for tensor in outputs:
                names[tensor] = prefix + tensor
                if target != _COND:
                    self._add_layout(names[tensor], graph["tensor_values"][tensor])
            if target == _COND:
                operands = passed[len(list(_tensor_names(node["inputs"][0]["arg"]))) :]
                results = [names[tensor] for tensor in outputs]
                yield from self._branches(name, bodies, passed, operands, results)
                continue
            scalars = {key: next(iter(a.values()), None) for key, a in arguments.items()}
            yield Node(
                name,
                target,
                tensors,
                scalars,
                [names[tensor] for tensor in outputs],
                takes_numbers=_has_symbols(arguments.values()),
                gives_numbers=_has_symbols(node["outputs"]),
            )

    def _inlined(
        self, body: Json, passed: list[str], prefix: str
    ) -> Generator[Node, None, list[str]]:
        """Yields a body's nodes, and returns the names of its results."""
        inner = dict(zip(_tensor_names(body["inputs"]), passed, strict=True))
        yield from self._nodes(body, inner, prefix)
        return [inner[tensor] for tensor in _tensor_names(body["outputs"])]

    def _branches(
        self,
        name: str,
        bodies: list[Json],
        read: list[str],
        operands: list[str],
        results: list[str],
    ) -> Iterator[Node]:
        """Lays one branch after the other, so that they share bytes. Each ends with a copy."""

        def fence(label: str, inputs: list[str], outputs: list[str]) -> Node:
            return Node(label, _COND, {"read": inputs}, {}, outputs, True, False, is_fence=True)

        if_true, if_false = bodies
        yield fence(f"{name}.begin", read, [])
        made = yield from self._inlined(if_true, operands, f"{name}.true.")
        copies = [f"{tensor}.true" for tensor in results]
        yield fence(f"{name}.true", made, copies)
        other = yield from self._inlined(if_false, operands, f"{name}.false.")
        for copy, *choices in zip(copies, made, other, strict=True):
            layouts = (self._layouts[tensor] for tensor in choices)
            self._layouts[copy] = max(layouts, key=TensorLayout.extent_bytes)
        for result, copy in zip(results, copies, strict=True):
            self._layouts[result] = self._layouts[copy]
        end = fence(name, [*copies, *other], results)
        yield replace(end, passes_on=list(zip(copies, results, strict=True)))

    def _add_layout(self, name: str, meta: Json) -> None:
        if meta["layout"] != _STRIDED or meta["dtype"] not in ELEMENT_BYTES:
            raise FormatError(f"tensor {quoted(name)} is sparse, or of an unknown type")
        if len(meta["sizes"]) > 64:
            raise FormatError(f"tensor {quoted(name)} has over 64 dimensions")
        sizes = [
            self._number(size, f"axis {axis} of {quoted(name)}")
            for axis, size in enumerate(meta["sizes"])
        ]
        strides = [
            0 if size == 1 else self._number(stride, quoted(name))
            for size, stride in zip(sizes, meta["strides"], strict=True)
        ]
        offset = self._number(meta["storage_offset"], quoted(name))
        self._layouts[name] = TensorLayout(
            meta["dtype"], str(meta["device"]), tuple(sizes), tuple(strides), offset
        )

    def _number(self, value: Json, place: str) -> int:
        if "as_int" in value:
            number = value["as_int"]
        else:
            number = self._dimensions.evaluate(value["as_expr"]["expr_str"], place)
            if number is None:
                return 2  # goes on, so that the error can list every dimension
        if type(number) is not int or not 0 <= number < 2**63:
            raise FormatError(f"{place} cannot be {quoted(number)}")
        return number

    def _check_ranges(self) -> None:
        for name, value in self._dimensions.used.items():
            bounds = self._program.get("range_constraints", {}).get(name, {})
            least, most = bounds.get("min_val"), bounds.get("max_val")
            # PyTorch writes 2 for a dimension that it lets be 0 or 1 as well.
            if (least is not None and least > 2 and value < least) or (most and value > most):
                raise FormatError(
                    f"{name}={value} is outside the range that it was exported for, "
                    f"{least} to {most or 'any size'}"
                )
