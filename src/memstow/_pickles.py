"""How memstow's objects are named in a pickle, and how the names in older pickles are read.

A pickle names `restore` and a kind of object, so the code that makes the object is free to move.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from memstow._errors import FormatError
from memstow._text import quoted

FORMAT, VERSION = "memstow-pickle", 2

# What makes each kind of object. These are text, since most of them import PyTorch.
MAKERS = {
    "allocator": "memstow.runtime._manager:allocator",
    "budgeted calls": "memstow.torch._compile.coverage:BudgetedCalls",
    "layout state": "memstow.torch._convs.layouts:LayoutState",
    "model watch": "memstow.torch._convs.layouts:ModelWatch",
    "registry": "memstow._tuning_api:Registry",
    "shared registry": "memstow._tuning_api:shared_registry",
    "static step": "memstow._frameworks:static",
    "tuned layer": "memstow.torch._convs.layers:blank_layer",
    "tuning": "memstow.torch._convs.passes:tuning_for",
}

# Version 1 named the makers themselves. Under a module's name, each of those leads to its kind.
# Under a kind, an attribute's old name leads to its new one, or to "" if it has no use any more.
OLD_NAMES = {
    "memstow._frameworks": {"static": "static step"},
    "memstow._tuning_api": {"Registry": "registry", "_shared_registry": "shared registry"},
    "memstow.runtime._manager": {"allocator": "allocator"},
    "memstow.torch._compile.coverage": {"BudgetedCalls": "budgeted calls"},
    "memstow.torch._convs.layers": {"_blank": "tuned layer"},
    "memstow.torch._convs.layouts": {
        "Habit": "layout state",
        "LayoutState": "layout state",
        "ModelWatch": "model watch",
    },
    "memstow.torch._convs.passes": {"tuning_for": "tuning"},
    "memstow.torch._static": {"static": "static step"},
    "layout state": {"feeds_a_neighbour": "", "follows_a_neighbour": ""},
    "tuned layer": {"_memstow_habit": "_memstow_layout_state"},
}


def recipe(kind: str, *arguments: object) -> tuple[Callable[..., Any], tuple[object, ...]]:
    """What `__reduce__` returns for the object that this kind's maker makes of these arguments."""
    return restore, (FORMAT, VERSION, kind, *arguments)


def restore(format_name: str, version: int, kind: str, *arguments: object) -> Any:
    """Makes a pickled object again. This is the one name that pickles rely on."""
    if format_name != FORMAT or version > VERSION or kind not in MAKERS:
        raise FormatError(
            f"the pickle holds {quoted(kind)} in version {quoted(version)} of "
            f"{quoted(format_name)}, which needs a newer memstow"
        )
    return _maker(kind)(*arguments)


def rename_old_attributes(kind: str, restored: object) -> None:
    """Call it from `__setstate__`, once the pickled attributes are in place."""
    attributes = vars(restored)
    for old, new in OLD_NAMES.get(kind, {}).items():
        if old in attributes and new:
            attributes[new] = attributes[old]
        attributes.pop(old, None)


def answer_to_old_names(module: str) -> None:
    """Lets a module lead pickle to the makers that have left it, or have been renamed.

    `pickle.load` and `torch.load` take no table of names. They only ask a module for an attribute.
    """

    def find(name: str) -> Any:
        if name not in OLD_NAMES[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _maker(OLD_NAMES[module][name])

    vars(sys.modules[module])["__getattr__"] = find


def _maker(kind: str) -> Any:
    module, _, name = MAKERS[kind].partition(":")
    return getattr(import_module(module), name)
