"""Reads from a traced node which module and which line it comes from."""

import functools
import re

from torch.fx import Node

from memstow._text import is_library
from memstow.torch._compile.ir.program import Source

# Dynamo names a module by the way to reach it, such as L['self']._modules['layers'][0].
_PLUMBING = frozenset(
    {"L", "G", "self", "fn", "args", "getattr", "_modules", "_orig_mod", "__self__"}
)


def source_of(node: Node) -> Source:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    way = next(reversed(stack.values()))[0] if stack else ""
    return _source(way, node.meta.get("stack_trace") or "")


@functools.lru_cache(4096)
def _source(way: str, stack_trace: str) -> Source:
    names = re.findall(r"[\w-]+", re.sub(r"L\['args'\]\[0\]", "", way))
    frames = re.findall(r'File "(.+?)", line (\d+)', stack_trace)
    own = [f"{path.rpartition('/')[2]}:{line}" for path, line in frames if not is_library(path)]
    return Source(".".join(name for name in names if name not in _PLUMBING), own[-1] if own else "")
