"""Runs a Program under the plan for each call's shapes."""

import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from memstow._errors import BudgetWarning
from memstow.torch._compile import coverage, internals
from memstow.torch._compile.executor.labelling import Labeller
from memstow.torch._compile.executor.staged_backward import StagedBackward
from memstow.torch._compile.executor.unreached_hooks import Hooks, skip_hooks_on_none
from memstow.torch._compile.ir.program import Program
from memstow.torch._compile.ir.shapes import is_plain
from memstow.torch._compile.lowering.builders import Overwriting, gradient_slots, outputs_executable
from memstow.torch._compile.lowering.executable import run, run_tracked
from memstow.torch._compile.options import INDUCTOR, Options
from memstow.torch._compile.planners.budgeted import BudgetPlanner
from memstow.torch._compile.planners.unbudgeted import UnbudgetedPlanner
from memstow.torch._compile.schedule.audit import Audit
from memstow.torch._compile.schedule.plan import Plan
from memstow.torch._compile.schedule.plan_cache import PlanCache
from memstow.torch._explain import note_run
from memstow.torch._explanation import GraphReport
from memstow.torch._watch import current


class ForwardContext(int):
    """The plan and the non-tensor values that one forward pass saves for its backward pass.

    It is an int subclass, so that AOTAutograd saves it as it would a size.
    """

    runner: "Runner"
    plan: Plan
    audit: Audit | None
    """The plan's audit, if this run is being measured."""
    numbers: dict[int, Any]
    """The saved values that are not tensors, by slot."""
    is_hooked: bool
    """Whether the saved tensors went through the caller's saved-tensor hooks."""
    found_gradients: bool
    """Whether every parameter had a `.grad` when the forward pass ran."""
    pending_backward: "_PendingBackward | None"
    input_ids: Sequence[int]
    path: str
    """While a report is being recorded, the path of the module that was called."""
    is_linked = False
    """Whether the call that made this context has found its autograd node."""
    staged_backward: StagedBackward | None = None
    leaves: Sequence[torch.Tensor] = ()
    """The inputs whose gradients go to `.grad`."""
    _inner_inputs: Sequence[tuple["weakref.ref[torch.Tensor]", Hooks]] = ()
    incoming_bytes: Mapping[int, int] = {}
    """In a measured run, the size of the storage of each output's gradient, by its address."""

    def note_inputs(self, leaves: Sequence[torch.Tensor], inner: Iterable[torch.Tensor]) -> None:
        """`inner` has the inputs whose hooks cannot be found through autograd's graph."""
        self.leaves = leaves
        self._inner_inputs = [(weakref.ref(each), internals.gradient_hooks(each)) for each in inner]

    def hooks_of_inner_inputs(self) -> Iterator[Hooks]:
        # Hooks outlive their tensor, and a tensor that is alive may have been given new ones.
        for reference, hooks in self._inner_inputs:
            yield hooks if (tensor := reference()) is None else internals.gradient_hooks(tensor)

    def note_incoming_gradients(self, gradients: Iterable[Any]) -> None:
        self.incoming_bytes = _storage_sizes(gradients)


class _Call(threading.local):
    accumulates = False
    """Whether every parameter of the graph that is being called has a `.grad` already."""


class _PendingBackward:
    """A token that lives from a forward pass until its backward runs or its graph is dropped."""


class Runner:
    """Runs one Program. AOTAutograd calls `infer`, or else `forward` and `backward`."""

    def __init__(self, program: Program, name: str, options: Options) -> None:
        self.program = program
        self.call = _Call()
        cache = PlanCache(program, options.budget, is_on=options.cache)
        fuses = options.kernels == INDUCTOR and program.is_on_device and program.symbols.are_exact
        self._planner = (
            BudgetPlanner(program, name, options, cache)
            if options.budget is not None or fuses
            else UnbudgetedPlanner(program, name, cache)
        )
        # This turns false for a loop that calls zero_grad() between forward and backward.
        self._keeps_gradients = True
        self._worst: GraphReport | None = None
        # Plans differ in what they save, but autograd needs a fixed number of tensors.
        roots = [program.shape, *program.inputs, *(r for k in program.forward for r in k.results)]
        self._savable = [value.slot for value in roots]
        self._labeller = Labeller(program)
        self._outputs = outputs_executable(program)
        self._views_out = [value for value in program.outputs if value.base]
        self.saved_count = len(self._savable) + len(self._views_out)

    def infer(self, inputs: list[Any]) -> list[Any]:
        _, _, memory = self._run_forward(inputs, accumulates=False)
        return [memory[value.slot] for value in self.program.outputs]

    def forward(self, inputs: list[Any]) -> list[Any]:
        """Runs the forward pass. Returns its outputs, the saved tensors and a ForwardContext."""
        context = ForwardContext()
        context.runner, context.input_ids = self, [*map(id, inputs)]
        context.path = current.watcher.current_path if current.watcher else ""
        context.is_hooked = internals.saved_tensors_are_hooked()
        # A checkpoint runs this again later, and must get the same plan whatever `.grad` then is.
        context.found_gradients = self.call.accumulates and not context.is_hooked
        accumulates = context.found_gradients and self._keeps_gradients
        context.plan, context.audit, memory = self._run_forward(inputs, accumulates=accumulates)
        context.pending_backward = _PendingBackward()
        if context.is_hooked:
            context.plan.hooked_calls.add(context.pending_backward)
        context.numbers = {}
        needed = context.plan.lowered.saved
        nothing = torch.empty(0, device=self.program.device.device)
        saved = []
        for slot in self._savable:
            is_tensor = slot in needed and isinstance(memory[slot], torch.Tensor)
            saved.append(memory[slot] if is_tensor else nothing)
            if slot in needed and not is_tensor:
                context.numbers[slot] = memory[slot]
        # Outputs that are views are saved too, so that autograd notices if the caller changes bytes
        # that backward will read.
        for value in self._views_out:
            is_read = value.storage.slot in needed and isinstance(memory[value.slot], torch.Tensor)
            saved.append(memory[value.slot] if is_read else nothing)
        return [*(memory[value.slot] for value in self.program.outputs), *saved, context]

    def backward(self, arguments: list[Any]) -> list[Any]:
        """Runs the backward pass. Takes the ForwardContext, the saved tensors and the tangents."""
        program, slots = self.program, gradient_slots(self.program)
        context: ForwardContext = arguments[0]
        context.pending_backward = None
        tangents = dict(zip(program.tangents, arguments[1 + self.saved_count :], strict=True))
        absent = tuple(value for value, real in tangents.items() if real is None and value.layout)
        executable = context.plan.lowered.backward(
            absent,
            may_overwrite=self._overwriting(context, tangents.values()),
            accumulates=context.staged_backward is not None,
        )
        if absent and executable.gives != context.plan.lowered.backward().gives:
            skip_hooks_on_none(context.hooks_of_inner_inputs())
        if context.found_gradients:
            self._keeps_gradients = have_gradients(context.leaves)
        if context.plan.consumed_bytes and not internals.backward_accumulates():
            self._warn_of_kept_gradients(context.plan)
        if context.audit:
            # AOTAutograd copies a gradient whose strides it did not expect, and keeps both.
            given_directly = _storage_sizes(tangents.values())
            copied = context.incoming_bytes.keys() - given_directly.keys()
            context.audit.note_copies(sum(map(context.incoming_bytes.__getitem__, copied)))
            executable = context.audit.measuring(executable)
            internals.after_backward(context.audit.review)
        if current.watcher:
            executable = self._labeller.labelled(
                executable, current.watcher, context.path, is_backward=True
            )
        given = dict(zip(self._savable, arguments[1:], strict=False)) | context.numbers
        given |= {value.slot: real for value, real in tangents.items()}
        memory = [*program.memory, *(None for _ in slots)]
        for slot in executable.needs.intersection(given):
            memory[slot] = given[slot]
        # Only `memory` may refer to the tensors, so that each is freed after its last use.
        for holder in (arguments, tangents, given):
            holder.clear()
        if context.staged_backward:
            return context.staged_backward.start(executable, memory, slots)
        run(executable.instructions, memory)
        return memory[slots.start :]

    def _warn_of_kept_gradients(self, plan: Plan) -> None:
        report, gradient_bytes = plan.report, plan.consumed_bytes
        if isinstance(report.budget, int) and report.budget < report.peak_bytes + gradient_bytes:
            warnings.warn(
                f"{report.name}: the plan expected to add each gradient to the existing .grad, so "
                "those that autograd.grad returns may come on top of the budget. Call zero_grad() "
                "before the forward pass",
                BudgetWarning,
                stacklevel=1,
            )

    def _overwriting(self, context: ForwardContext, tangents: Iterable[Any]) -> Overwriting:
        """Decides which tensors this backward pass may overwrite."""
        if any(map(internals.is_batched, tangents)):
            return Overwriting.NOTHING
        if not internals.backward_keeps_graph():
            return Overwriting.OWN if context.is_hooked else Overwriting.ANY
        report = context.plan.report
        if isinstance(report.budget, int) and report.budget < report.peak_bytes_before:
            warnings.warn(
                f"{report.name}: with retain_graph, saved tensors may come on top of the budget",
                BudgetWarning,
                stacklevel=1,
            )
        return Overwriting.OWN

    def _note_run(self, report: GraphReport) -> None:
        coverage.note_graph_run()
        if self._worst is None or report.peak_bytes >= self._worst.peak_bytes:
            self._worst = report
        note_run(self, report, None if report is self._worst else self._worst)

    def _run_forward(
        self, inputs: list[Any], *, accumulates: bool
    ) -> tuple[Plan, Audit | None, list[Any]]:
        program = self.program
        shape = program.symbols.bind(inputs)
        plan = self._planner.plan_for(inputs, shape, accumulates=accumulates)
        audit = plan.audit if plan.audit and plan.audit.is_due() else None
        self._note_run(plan.report)
        memory = list(program.memory)
        memory[program.shape.slot] = shape
        for position, value in enumerate(program.inputs):
            memory[value.slot] = inputs[position]
        inputs.clear()
        executable = audit.measuring(plan.lowered.forward) if audit else plan.lowered.forward
        if watcher := current.watcher:
            executable = self._labeller.labelled(
                executable, watcher, watcher.current_path, is_backward=False
            )
        restore_label = watcher and watcher.restoring()
        run(executable.instructions, memory)
        if restore_label:
            restore_label()
        run_tracked(self._outputs.instructions, memory)
        if audit:
            audit.review()
        return plan, audit, memory


def have_gradients(leaves: Sequence[torch.Tensor]) -> bool:
    return bool(leaves) and all(leaf.grad is not None for leaf in leaves)


def _storage_sizes(tensors: Iterable[Any]) -> dict[int, int]:
    storages = (each for item in tensors if is_plain(item) for each in internals.storages(item))
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
