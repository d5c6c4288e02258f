"""What each value of `memory` asks of the planner."""

from collections.abc import Callable
from dataclasses import replace

from refold import memory
from refold.errors import BudgetError
from refold.memory import Problem, Schedule
from refold.memory.terms import blame, budget_error, spare_seconds
from refold.text import format_bytes
from refold.torch.rescheduling.names import name_of
from refold.torch.rescheduling.tasks import AtenTasks
from refold.torch.rescheduling.values import type_text, value_of


def choose(
    tasks: AtenTasks, setting: str | int, whole: bool, advance: Callable[[float], None]
) -> Schedule:
    """`whole` says that no other graph runs between this one's forward and backward passes."""
    problem = tasks.problem
    if isinstance(setting, int):
        try:
            schedule = memory.fastest(problem, setting - tasks.fixed_bytes, advance)
        except memory.DoesNotFit as floor:
            raise _refusal(tasks, setting, floor) from None
    elif setting == "keep":
        schedule = memory.keep(problem)
    else:
        spare = spare_seconds(setting, problem, sum(task.cost for task in problem.tasks))
        spare = max(spare, _checkpointed_seconds(tasks))
        schedule = memory.leanest(problem, spare, advance)
        if not whole and tasks.boundary is not None:
            problem = _with_a_neighbour(problem, tasks.boundary, schedule.live_bytes)
            schedule = memory.leanest(problem, spare, advance)
    memory.check(problem, schedule)
    return schedule


def _checkpointed_seconds(tasks: AtenTasks) -> float:
    """What the model's own calls of torch.utils.checkpoint were willing to spend."""
    return sum(
        task.cost
        for task, node in zip(tasks.problem.tasks, tasks.nodes, strict=True)
        if node and not task.stage and "RECOMPUTE" in str(node.meta.get("recompute"))
    )


def _with_a_neighbour(problem: Problem, boundary: int, size: int) -> Problem:
    """With another graph as large between the passes, which makes saved tensors count the most."""
    tasks = list(problem.tasks)
    tasks[boundary] = replace(tasks[boundary], scratch=size)
    return replace(problem, tasks=tuple(tasks))


def _refusal(tasks: AtenTasks, budget: int, floor: memory.DoesNotFit) -> BudgetError:
    smallest, buffers = tasks.fixed_bytes + floor.smallest_bytes, tasks.problem.buffers
    task, node = tasks.problem.tasks[floor.task], tasks.nodes[floor.task]
    alive = [
        (buffers[buffer].size, type_text(source.tensor), name_of(source.node))
        for buffer in floor.buffers[:3]
        if (source := tasks.sources[buffer]).node and source.tensor is not None
    ]
    stage = "backward" if task.stage else "forward"
    rest = blame(stage, name_of(node) if node else "the whole model", task.scratch, alive)
    if tasks.held_bytes:
        rest += (
            f". Gradients from an earlier step still hold {format_bytes(tasks.held_bytes)}; unless "
            f"they are to accumulate, call zero_grad() before the forward pass"
        )
    elif gradients := _gradient_bytes(tasks):
        rest += f". Accumulating gradients over steps would take {format_bytes(gradients)} more"
    optional = tasks.joint.optional_tangents
    if arrived := sum(
        b.size for b, s in zip(buffers, tasks.sources, strict=True) if s.node in optional
    ):
        rest += f". Gradients for outputs other than the loss take {format_bytes(arrived)}"
    fixed = "Parameters, buffers and inputs"
    return budget_error(budget, smallest, fixed, tasks.fixed_bytes - tasks.held_bytes, rest)


def _gradient_bytes(tasks: AtenTasks) -> int:
    return sum(value_of(node).nbytes for node in tasks.joint.gradients if node is not None)
