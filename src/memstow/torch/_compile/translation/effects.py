"""Keeps side effects in order, and forbids recomputing a kernel whose inputs may change."""

from collections.abc import Container, Iterable, Mapping, Sequence

from memstow.torch._compile.ir.program import Kernel, Value


def order_effects(
    writes: Mapping[Kernel, Sequence[Value]],
    random: Container[Kernel],
    mutable_inputs: Iterable[Value],
) -> None:
    """Sets each kernel's `after`, and clears `remat` where a rerun could read changed data.

    `writes` maps every kernel, in traced order, to the roots that it mutates. `mutable_inputs` are
    the inputs that something outside the graph may change.
    """
    changing = {root for roots in (*writes.values(), mutable_inputs) for root in roots}
    last_writer: dict[Value, Kernel] = {}
    readers_since: dict[Value, list[Kernel]] = {root: [] for root in changing}
    previous_effect = previous_check = None
    for kernel, written in writes.items():
        after: list[Kernel | None] = []
        for root in changing.intersection(kernel.reads):
            after.append(last_writer.get(root))
            if root in written:
                after += [*readers_since[root], previous_check]
                last_writer[root], readers_since[root] = kernel, []
            else:
                readers_since[root].append(kernel)
        if kernel.remat and not changing.isdisjoint(kernel.remat.reads):
            kernel.remat = None
        # A check, such as an assertion, may raise. Later mutations must wait for it.
        if kernel.is_check or kernel in random or not kernel.is_known:
            after.append(previous_effect)
            previous_effect = kernel
            previous_check = kernel if kernel.is_check else previous_check
        kernel.after = sorted({other for other in after if other}, key=lambda other: other.name)
