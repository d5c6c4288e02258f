"""What each value of the `memory` option asks of the planner."""

from collections.abc import Callable
from dataclasses import dataclass

from refold import memory
from refold.errors import BudgetError
from refold.ir.graph import Stage
from refold.plan import format_bytes
from refold.progress import progress
from refold.tasks import Tasks, workers

AUTO_EXTRA_TIME = 0.03


@dataclass(frozen=True)
class Choice:
    tasks: Tasks
    schedule: memory.Schedule


def choose(setting: str | int, kept: Choice, thrifty: Tasks, outside_bytes: int) -> Choice:
    """Picks between `kept`, which recomputes nothing, and schedules of `thrifty`.

    `outside_bytes` is what the step needs beside its arena.
    """
    # A demand to recompute rules `kept` out.
    demanded = any(n.origin.mirror for node in thrifty.nodes for n in workers(node))
    rivals = [] if demanded else [kept]
    with progress("Planning") as advance:
        if isinstance(setting, int):
            return _within_budget(setting, rivals, thrifty, outside_bytes, advance)
        if setting == "auto":
            most_cost = (1 + AUTO_EXTRA_TIME) * min(kept.tasks.cost, thrifty.cost)
        else:
            forward = [task for task in kept.tasks.problem.tasks if task.stage == Stage.FORWARD]
            most_cost = kept.tasks.cost + sum(task.cost for task in forward)
        if thrifty.cost > most_cost and rivals:
            thrifty = kept.tasks
        schedule = memory.leanest(thrifty.problem, max(most_cost - thrifty.cost, 0), advance)
        return min([*rivals, Choice(thrifty, schedule)], key=lambda c: c.schedule.arena_bytes)


def _within_budget(
    budget: int, rivals: list[Choice], tasks: Tasks, outside: int, advance: Callable[[float], None]
) -> Choice:
    fitting = [rival for rival in rivals if outside + rival.schedule.arena_bytes <= budget]
    try:
        fitting.append(Choice(tasks, memory.fastest(tasks.problem, budget - outside, advance)))
    except memory.DoesNotFit as floor:
        if not fitting:
            arena = min([floor.smallest_bytes, *[rival.schedule.arena_bytes for rival in rivals]])
            raise BudgetError(
                _explain(budget, outside, arena, floor, tasks), outside + arena
            ) from None
    return min(fitting, key=lambda choice: choice.schedule.cost)


def _explain(budget: int, outside: int, arena: int, floor: memory.DoesNotFit, tasks: Tasks) -> str:
    message = (
        f"the step does not fit in {format_bytes(budget)}; the smallest budget found is "
        f"{outside + arena} bytes ({format_bytes(outside + arena)}). Arguments, states, gradients "
        f"and outputs take {format_bytes(outside)} of that"
    )
    if not arena:
        return message
    node = tasks.nodes[floor.task]
    largest = [tasks.values[buffer] for buffer in floor.buffers[:3]]
    held = ", ".join(
        f"{value.type} from {value.node.origin.name!r} ({format_bytes(value.type.nbytes)})"
        for value in largest
    )
    return (
        f"{message}. The rest is set by the {node.origin.stage.name.lower()} pass of "
        f"{node.origin.name!r}, " + (f"which runs beside {held}" if held else "for its scratch")
    )
