"""memstow's own graph file."""

import dataclasses
import difflib
from collections.abc import Collection
from typing import Any

from memstow._errors import FormatError
from memstow._text import quoted
from memstow.formats._files import require_version
from memstow.planning._graph import Graph, Op

FORMAT = "memstow-graph"

_OP_KEYS = [field.name for field in dataclasses.fields(Op)]
_LIST_KEYS = ("inputs", "external", "outputs")


def read_graph(document: dict[str, Any], file_name: str) -> Graph:
    require_version(document, 1)
    _refuse_misspelt_keys(document, ("tensors", "ops", *_LIST_KEYS), "the graph")
    if not isinstance(document.get("ops"), list):
        raise FormatError('"ops" must be a list')
    name = document.get("name")
    return Graph(
        document.get("tensors"),  # type: ignore[arg-type]
        [_read_op(entry, index) for index, entry in enumerate(document["ops"])],
        name=name if name and isinstance(name, str) else file_name,
        **{key: document[key] for key in _LIST_KEYS if document.get(key) is not None},
    )


def _read_op(entry: object, index: int) -> Op:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise FormatError(f'ops[{index}] must be an object with a "name"')
    _refuse_misspelt_keys(entry, _OP_KEYS, f"op {quoted(entry['name'])}")
    return Op(**{key: entry[key] for key in _OP_KEYS if entry.get(key) is not None})


def _refuse_misspelt_keys(entry: dict[str, Any], known: Collection[str], place: str) -> None:
    """Raises for a key that is close to a known one that is absent.

    Other unknown keys are the user's own. But a lost "outputs" or "alias" would make a plan unsafe.
    """
    for key in entry:
        if key not in known:
            absent = [name for name in known if name not in entry]
            for meant in difflib.get_close_matches(key.strip().lower()[:40], absent, 1, 0.8):
                raise FormatError(f"{place}: unknown key {quoted(key)}; did you mean {meant!r}?")
