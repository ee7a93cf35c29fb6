"""Lists what ATen's schemas say of writes and aliases. Run it to rewrite memstow's table."""

import json
from pathlib import Path

import torch

TABLE = Path(__file__).parents[2] / "src" / "memstow" / "formats" / "_aten_effects.json"


def effects():
    """Rows of: the arguments written, the argument that each result aliases, and the ops."""
    groups = {}
    for schema in torch._C._jit_get_all_schemas():
        library, _, name = schema.name.partition("::")
        tensors = [a for a in schema.arguments if a.alias_info and "Tensor" in str(a.type)]
        if library != "aten" or not tensors:
            continue
        writes = tuple(a.name for a in tensors if a.alias_info.is_write)
        # A list of results, such as split's, has no set of its own.
        aliases = tuple(
            next(
                (
                    a.name
                    for a in tensors
                    if result.alias_info
                    and (
                        a.alias_info.before_set & result.alias_info.before_set
                        or "*" in a.alias_info.after_set
                    )
                ),
                "",
            )
            for result in schema.returns
            if "Tensor" in str(result.type)
        )
        groups.setdefault((writes, aliases), set()).add(
            f"{name}.{schema.overload_name or 'default'}"
        )
    return [[list(w), list(a), " ".join(sorted(ops))] for (w, a), ops in sorted(groups.items())]


if __name__ == "__main__":
    TABLE.write_text("[\n" + ",\n".join(map(json.dumps, effects())) + "\n]\n")
