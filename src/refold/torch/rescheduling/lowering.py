"""Hands the backend's tasks to the compiler, which chooses their schedule and describes it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from torch.fx import Node

from refold.compiler.candidates import choose_schedule
from refold.compiler.summary import summarise
from refold.compiler.tasks import Candidate, Label, Outside, OutsideArray, TaskGraph, Work
from refold.errors import BudgetError
from refold.ir.graph import Origin, Stage
from refold.memory import Buffer, Schedule
from refold.plan import Plan
from refold.report.contents import Use
from refold.support.text import format_bytes
from refold.torch.rescheduling.names import name_of
from refold.torch.rescheduling.tasks import AtenTasks
from refold.torch.rescheduling.values import type_text, value_of


@dataclass(frozen=True)
class _AtenType:
    """PyTorch's shapes may be symbolic, so a `TensorType` cannot always stand for one."""

    text: str
    nbytes: int

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class AtenLowering:
    """The tasks of a joint graph, together with what else is in memory during one call."""

    tasks: AtenTasks
    held_bytes: int  # of gradients from earlier steps
    arriving: Collection[Node]  # the optional tangents to count

    def schedule(self, setting: str | int, is_entire_step: bool) -> Schedule:
        """Unless it `is_entire_step`, other graphs may run between its forward and backward passes.

        Raises BudgetError.
        """
        try:
            chosen = choose_schedule(setting, self._task_graph, self._checkpointed_seconds)
        except BudgetError as error:
            message = ". ".join([str(error), *self._advice()])
            raise BudgetError(message, error.smallest_bytes) from None
        if not is_entire_step and self.tasks.joint.trains and setting != "keep":
            crowded = self._with_a_neighbour(chosen.schedule.live_bytes)
            chosen = choose_schedule(setting, crowded, self._checkpointed_seconds)
        chosen.check()
        return chosen.schedule

    def plan(self, setting: str | int, schedule: Schedule) -> Plan:
        chosen = Candidate(self._task_graph, schedule)
        baseline = chosen if setting == "keep" else self._task_graph.keeping_all()
        return summarise(chosen, baseline, setting)

    @cached_property
    def _task_graph(self) -> TaskGraph:
        tasks, problem = self.tasks, self.tasks.problem
        absent = tasks.joint.optional_tangents.difference(self.arriving)
        buffers = [
            Buffer(0) if source.node in absent else buffer
            for buffer, source in zip(problem.buffers, tasks.sources, strict=True)
        ]
        stages = {buffer: Stage(task.stage) for task in problem.tasks for buffer in task.writes}
        labels = []
        for number, (node, tensor) in enumerate(tasks.sources):
            origin = Origin(name_of(node) if node else "", stage=stages.get(number, Stage.FORWARD))
            text = "" if tensor is None else type_text(tensor)
            labels.append(Label(origin, _AtenType(text, buffers[number].size)))
        given = [x for x, buffer in zip(labels, buffers, strict=True) if buffer.home is not None]
        return TaskGraph(
            replace(problem, buffers=tuple(buffers)),
            tuple(map(_work, tasks.nodes, [Stage(task.stage) for task in problem.tasks])),
            tuple(labels),
            self._outside(given),
        )

    def _outside(self, given: list[Label]) -> Outside:
        arrays = [OutsideArray(label, Use.ARGUMENT) for label in given]
        description = "Parameters, buffers and inputs"
        if self.held_bytes:
            held = Label(Origin("earlier gradients"), _AtenType("", self.held_bytes))
            arrays.append(OutsideArray(held, Use.GRADIENT))
            description = "Parameters, buffers, inputs and earlier gradients"
        return Outside(description, arrays, sum(array.label.type.nbytes for array in arrays))

    @cached_property
    def _checkpointed_seconds(self) -> float:
        """The time that the model's own calls of torch.utils.checkpoint were willing to spend."""
        return sum(
            task.cost
            for task, node in zip(self.tasks.problem.tasks, self.tasks.nodes, strict=True)
            if node and not task.stage and "RECOMPUTE" in str(node.meta.get("recompute"))
        )

    def _with_a_neighbour(self, size: int) -> TaskGraph:
        """Pretends that a graph of that size runs between the passes, which makes the tensors that
        are saved for backward count the most."""
        problem, boundary = self._task_graph.problem, self.tasks.boundary
        assert boundary is not None
        tasks = list(problem.tasks)
        tasks[boundary] = replace(tasks[boundary], scratch=size)
        return replace(self._task_graph, problem=replace(problem, tasks=tuple(tasks)))

    def _advice(self) -> list[str]:
        """Returns sentences for a refusal, on the memory that depends on the user's loop."""
        advice = []
        gradients = [node for node in self.tasks.joint.gradients if node is not None]
        if self.held_bytes:
            advice.append(
                f"Gradients from an earlier step still hold {format_bytes(self.held_bytes)}; "
                "unless they are to accumulate, call zero_grad() before the forward pass"
            )
        elif size := sum(value_of(node).nbytes for node in gradients):
            advice.append(f"Accumulating gradients over steps would take {format_bytes(size)} more")
        if size := sum(value_of(node).nbytes for node in self.arriving):
            advice.append(f"Gradients for outputs other than the loss take {format_bytes(size)}")
        return advice


def _work(node: Node | None, stage: Stage) -> Work:
    if node is None:  # one of the two tasks that stand for autograd
        return Work(None, Origin("the whole model", stage=stage), ())
    origin = Origin(name_of(node), stage=stage)
    return Work(None, origin, (origin,))
