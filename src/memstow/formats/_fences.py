"""Keeps the ops of a branch or a loop's body together, in whatever order a plan runs a graph."""

from dataclasses import replace

from memstow.planning._graph import Op


class FencedOps:
    """A list of ops, in which no op may be moved across a fence."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._fence: int | None = None

    def add(self, op: Op) -> None:
        if self._fence is not None:
            op = replace(op, after=[*op.after, self.ops[self._fence].name])
        self.ops.append(op)

    def add_fence(self, op: Op) -> None:
        earlier = [other.name for other in self.ops[self._fence :]]
        self._fence = len(self.ops)
        self.ops.append(replace(op, after=list(dict.fromkeys([*op.after, *earlier]))))
