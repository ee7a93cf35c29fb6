"""Splits the bytes that are live at one moment by category, by module and by source line."""

from collections import Counter
from dataclasses import dataclass, field

from memstow._categories import CATEGORIES, WEIGHTS
from memstow.planning._trace import Trace, peak_of

_MOST_DEPTH = 24
_NO_MODULE = "outside any module"


@dataclass
class Branch:
    """A row of the tree of modules. Numbered siblings, such as a model's layers, share one."""

    name: str
    by_category: Counter[str] = field(default_factory=Counter)
    members: set[str] = field(default_factory=set)
    """The numbers that the row stands for."""
    parts: dict[str, "Branch"] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(self.by_category.values())

    @property
    def children(self) -> list["Branch"]:
        return sorted(self.parts.values(), key=lambda each: -each.nbytes)


def moment_of(trace: Trace) -> int:
    """The time that a report describes: when the run ran out of memory, or else its peak."""
    return (
        peak_of(trace._columns)[1] if trace.refused is None else trace.buffers[trace.refused].lower
    )


def live_at(trace: Trace, time: int) -> list[int]:
    return [i for i, buffer in enumerate(trace.buffers) if buffer.lower <= time < buffer.upper]


def by_category(trace: Trace, live: list[int]) -> dict[str, int]:
    """Empty if the trace has no categories."""
    sizes: Counter[str] = Counter()
    for index in live if trace.categories else ():
        sizes[trace.categories[index]] += trace.buffers[index].size
    return {name: sizes[name] for name in CATEGORIES if sizes[name]}


def module_tree(trace: Trace, live: list[int]) -> list[Branch]:
    top, lone = Branch(""), _lone_layers(trace)
    for index in live if any(trace.modules) and trace.categories else ():
        branch = top
        for name, number in _steps(trace.modules[index], lone):
            branch = branch.parts.setdefault(name, Branch(name))
            branch.by_category[trace.categories[index]] += trace.buffers[index].size
            branch.members.update(number)
    return top.children


def _lone_layers(trace: Trace) -> set[str]:
    """The innermost modules that repeat no sibling, as far as the size of their weights tells."""
    weight_bytes = dict.fromkeys(trace.modules, 0)
    for buffer, category, path in zip(trace.buffers, trace.categories, trace.modules, strict=False):
        weight_bytes[path] += buffer.size * (category == WEIGHTS)
    names = (path.split(".", _MOST_DEPTH) for path in weight_bytes)
    outer = {".".join(each[:count]) for each in names for count in range(len(each))}
    kinds = {p: (p.rpartition(".")[0], size) for p, size in weight_bytes.items() if p not in outer}
    counts = Counter(kinds.values())
    return {path for path, kind in kinds.items() if counts[kind] == 1}


def _steps(path: str, lone: set[str]) -> list[tuple[str, list[str]]]:
    """The rows that lead to a module, each with the number that it folds, if it folds one."""
    names = path.split(".", _MOST_DEPTH) if path else [_NO_MODULE]
    steps: list[tuple[str, list[str]]] = []
    for depth, name in enumerate(names, 1):
        if not name.isdecimal() or (depth == len(names) and path in lone):
            steps.append((name, []))
        elif len(steps) > 1 and not steps[-1][1]:
            steps[-1] = f"{steps[-1][0]}.*", [name]
        else:
            steps.append(("*", [name]))
    return steps
