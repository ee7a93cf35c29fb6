"""Tells the kind of a file from its content, and hands it to its reader."""

import contextlib
import gc
import json
import operator
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from memstow._errors import ArgumentError, FormatError, InputWarning
from memstow._paths import FilePath, naming_file
from memstow._text import listed, quoted
from memstow.formats import _buffer_csv, _chrome_trace, _files, _graph_json, _snapshot, _trace_json
from memstow.formats._plan_writer import BUCKET_FORMAT, PLAN_FORMAT
from memstow.planning._graph import Graph
from memstow.planning._trace import TRACE_FORMAT, Trace

_KINDS = "buffer CSV, graph JSON, ONNX, a torch.export archive, a memory snapshot or a Chrome trace"
_EXTENSIONS = (".gz", ".csv", ".tsv", ".txt", ".json", ".onnx", ".pt2", ".pickle", ".pkl")


def load(
    path: FilePath, dims: Mapping[str, int] | None = None, *, device: str | None = None
) -> Graph | Trace:
    """Read a Graph or a Trace. The content decides the kind, and any kind may be gzipped.

    Graph JSON, ONNX and torch.export archives give a Graph. Saved traces, buffer CSV, PyTorch
    memory snapshots and profiler traces give a Trace. No code in a file is ever run.

    Args:
        path: The file.
        dims: A value for each symbolic dimension, such as {"batch_size": 32}.
        device: Which device of a recording to read, such as "cuda:1". The default is the busiest
            GPU, or the CPU where there is none.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path must be text or a Path; got {quoted(path)}")
    values = _parse_dims({} if dims is None else dims)
    with naming_file(path), _files.open_seekable(path) as file, _gc_disabled():
        try:
            source = _read(file, name_of(path), values, None if device is None else str(device))
        except ArgumentError as error:
            raise FormatError(str(error)) from None
    if unused := [name for name in values if name not in getattr(source, "dims", ())]:
        message = f"{os.fspath(path)} has no symbolic dimension {listed(unused)}"
        warnings.warn(message, InputWarning, stacklevel=2)
    return source


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pauses the garbage collector, whose scans would double the time to load a large file."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def name_of(path: FilePath) -> str:
    """A file's name without its folder and its known extensions."""
    name = Path(path)
    while name.suffix.lower() in _EXTENSIONS:
        name = name.with_suffix("")
    return name.name


def _parse_dims(dims: Mapping[str, int]) -> dict[str, int]:
    try:
        values = {name: operator.index(value) for name, value in dims.items()}
    except (TypeError, AttributeError):
        raise ArgumentError(f"dims must map names to whole numbers; got {quoted(dims)}") from None
    for name, value in values.items():
        if not 0 <= value < 2**63:
            raise ArgumentError(f"dimension {quoted(name)} cannot be {quoted(value)}")
    return values


def _read(file: IO[bytes], name: str, dims: dict[str, int], device: str | None) -> Graph | Trace:
    is_zip = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    if is_zip:
        from memstow.formats._export_archive import read_export_archive

        return read_export_archive(file, name, dims)
    data = _files.read_limited(file)
    if data.startswith(b"\x80"):
        return _snapshot.read_snapshot(data, name, device)
    # An ONNX model starts with its field 1, a number.
    if data.startswith(b"\x08"):
        try:
            from memstow.formats._onnx.reader import read_onnx
        except ImportError as error:
            raise FormatError(f"reading ONNX needs `pip install onnx` ({error})") from None
        return read_onnx(data, name, dims)
    if b"\0" in data[:4096] and json.detect_encoding(data) == "utf-8":
        raise FormatError(f"it is not {_KINDS}")
    text = _files.decode(data)
    del data
    if not text or text.isspace():
        raise FormatError("it is empty")
    if _files.is_json(text):
        return _read_document(_files.parse_json(text), name, device)
    return _buffer_csv.read_table(text, name).trace


def _read_document(document: Any, name: str, device: str | None) -> Graph | Trace:
    if _chrome_trace.is_memory_timeline(document):
        raise FormatError(
            "it is from export_memory_timeline, which has totals over time but no lifetimes; "
            "use export_chrome_trace"
        )
    if isinstance(document, list):
        return _chrome_trace.read_events(document, name, device)
    kind = document.get("format")
    if kind == _graph_json.FORMAT:
        return _graph_json.read_graph(document, name)
    if kind == TRACE_FORMAT:
        return _trace_json.read_trace(document, name)
    if "traceEvents" in document:
        return _chrome_trace.read_events(document["traceEvents"], name, device)
    if kind in (PLAN_FORMAT, BUCKET_FORMAT):
        raise FormatError("it is a plan; give the graph or trace that it was made from")
    raise FormatError(f'the JSON has neither "format": "{_graph_json.FORMAT}" nor "traceEvents"')
