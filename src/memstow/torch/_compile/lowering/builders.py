"""Writes a schedule out as the executables of its forward and backward passes."""

import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from memstow.planning._schedule import Schedule
from memstow.torch._compile import internals
from memstow.torch._compile.ir.program import TURN, Call, Kernel, Program, Value, roots_of
from memstow.torch._compile.ir.shapes import Layout, Shape
from memstow.torch._compile.lowering.executable import Assembler, Executable


class Overwriting(enum.IntEnum):
    """Which tensors a backward pass may overwrite."""

    NOTHING = 0
    OWN = 1
    """Only those that it has made itself, so that the saved tensors can be used again."""
    ANY = 2


class KernelRun(NamedTuple):
    """One step of a schedule: a kernel, and the root that it overwrites if it runs in place."""

    kernel: Kernel
    overwrites: Value | None


def kernel_runs(program: Program, schedule: Schedule) -> list[KernelRun | None]:
    """What each step of a schedule runs. A step such as the turn runs nothing."""
    kernels = {kernel.name: kernel for kernel in program.kernels}
    return [
        KernelRun(kernel, next((r for r in kernel.in_place if r.name == overwrites), None))
        if (kernel := kernels.get(op.name))
        else None
        for op, overwrites in schedule.steps
    ]


def split_at_turn(
    schedule: Schedule, runs: Sequence[KernelRun | None]
) -> tuple[list[KernelRun], list[KernelRun]]:
    """Splits a schedule's runs into those of the forward pass and those of the backward."""
    turn = next((i for i, step in enumerate(schedule.steps) if step.op.name == TURN), len(runs))
    return [run for run in runs[:turn] if run], [run for run in runs[turn:] if run]


def forward_executable(
    program: Program, runs: Sequence[KernelRun], saved: Iterable[int]
) -> Executable:
    assembler = Assembler()
    for run in runs:
        _add_run(assembler, run)
    return assembler.finish([*saved, *(root.slot for root in roots_of(program.outputs))])


def outputs_executable(program: Program) -> Executable:
    """Builds the executable that derives the outputs which are views.

    It is separate from the forward pass, since it runs with autograd on.
    """
    assembler = Assembler()
    assembler.derive(program.outputs)
    executable = assembler.finish(value.slot for value in program.outputs)
    # Nothing is freed here, since backward may need the same values.
    return executable._replace(instructions=[i._replace(frees=()) for i in executable.instructions])


def gradient_slots(program: Program) -> range:
    """The slots that receive the gradients. They come after the program's own slots."""
    return range(len(program.memory), len(program.memory) + len(program.gradients))


def backward_executable(
    program: Program,
    runs: Sequence[KernelRun],
    *,
    absent: Collection[Value] = (),
    may_overwrite: Overwriting = Overwriting.ANY,
) -> Executable:
    """Builds the backward pass. `absent` has the tangents of outputs that the loss did not use."""
    assembler = Assembler()
    pruner = _Pruner(program, assembler, absent)
    due = _gradients_due(program, runs)
    written: set[Value] = set()
    for step in range(len(runs) + 1):
        for slot, gradient in due.get(step, ()):
            if pruner.has(gradient):
                assembler.add(Call(_itself, [gradient]), slot)
        if step == len(runs):
            break
        run = runs[step]
        if may_overwrite < (Overwriting.OWN if run.overwrites in written else Overwriting.ANY):
            run = KernelRun(run.kernel, None)
        if pruner.needs(run):
            _add_run(assembler, run)
        written.update(run.kernel.results)
    return assembler.finish(gradient_slots(program))


def _add_run(assembler: Assembler, run: KernelRun) -> None:
    kernel, overwrites = run
    function = kernel.in_place[overwrites] if overwrites else kernel.call.function
    call = Call(function, kernel.call.operands)
    assembler.add(call, kernel.destination, kernel.results, kernel=kernel)


def _gradients_due(
    program: Program, runs: Sequence[KernelRun]
) -> dict[int, list[tuple[int, Value]]]:
    """Maps a number of runs to the gradients, with their slots, to hand over after that many.

    A hook may change a gradient or even its input, so each waits for the last use of both.
    """
    last_use: dict[Value, int] = {}
    for step, (kernel, _) in enumerate(runs, 1):
        tensors_read = [root for root in kernel.reads if root.layout]
        last_use |= dict.fromkeys([*tensors_read, *kernel.results], step)
    due: dict[int, list[tuple[int, Value]]] = {}
    for index, slot in enumerate(gradient_slots(program)):
        gradient = program.gradients[index]
        if gradient.is_constant and program.memory[gradient.slot] is None:
            continue
        roots = [*gradient.roots, *program.inputs[index : index + 1]]
        step = max((last_use.get(root, 0) for root in roots), default=0)
        due.setdefault(step, []).append((slot, gradient))
    return due


class _Pruner:
    """Skips the backward of unused outputs, as eager does, in place of feeding it zeros."""

    def __init__(self, program: Program, assembler: Assembler, absent: Collection[Value]) -> None:
        self._shape = program.shape
        self._assembler = assembler
        self._absent = set(absent)
        self._gradients = set(program.tangents)

    def has(self, value: Value) -> bool:
        """Whether this value will exist, that is, it does not come from an absent gradient."""
        return self._absent.isdisjoint(value.roots)

    def needs(self, run: KernelRun) -> bool:
        """Whether this kernel must run. If so, its absent operands are first filled with zeros."""
        kernel = run.kernel
        incoming = self._gradients.intersection(kernel.reads)
        absent = incoming & self._absent
        if incoming:
            self._gradients.update(kernel.results)
        if absent and absent == incoming and kernel.is_pure:
            self._absent.update(kernel.results)
            return False
        self._absent.difference_update(kernel.results)
        if absent and self._passes_through(run):
            return False
        for root in sorted(absent, key=lambda value: value.slot):
            self._assembler.add(Call(_zeros(root.layout), [self._shape]), root.slot, [root])
        return True

    def _passes_through(self, run: KernelRun) -> bool:
        """Replaces an add with an absent operand by its other operand. Returns whether it did."""
        kernel, operands = run.kernel, run.kernel.call.operands
        if kernel.call.function is not internals.direct(torch.ops.aten.add.Tensor):
            return False
        present, result = [value for value in operands if self.has(value)], kernel.results[0]
        if len(present) != 1 or present[0].layout is None:
            return False
        if run.overwrites is present[0].storage:
            self._assembler.add(Call(_itself, present), result.slot, [result])
        else:
            call = Call(_copier(result.layout), [self._shape, *present])
            self._assembler.add(call, result.slot, [result])
        return True


def _itself(value: object) -> object:
    return value


def _zeros(layout: Layout | None) -> Callable[[Shape], torch.Tensor | None]:
    return lambda shape: shape.filled(layout, 0) if layout else None


def _copier(layout: Layout | None) -> Callable[[Shape, torch.Tensor], torch.Tensor]:
    assert layout is not None
    return lambda shape, source: shape.empty(layout).copy_(source)
