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

    @property
    def peak_bytes(self) -> int:
        return self.tasks.outside_bytes + self.schedule.arena_bytes

    @property
    def cost(self) -> float:
        return self.schedule.cost - self.tasks.preparing_cost


def choose(setting: str | int, kept: Choice, thrifty: Tasks) -> Choice:
    """Picks between `kept`, which recomputes nothing, and schedules of `thrifty`."""
    # A demand to recompute rules `kept` out.
    demanded = any(n.origin.mirror for node in thrifty.nodes for n in workers(node))
    rivals = [] if demanded else [kept]
    with progress("Planning") as advance:
        if isinstance(setting, int):
            return _within_budget(setting, rivals, thrifty, advance)
        if setting == "auto":
            most_cost = (1 + AUTO_EXTRA_TIME) * min(kept.cost, thrifty.cost)
        else:
            forward = [task for task in kept.tasks.problem.tasks if task.stage == Stage.FORWARD]
            most_cost = kept.cost + sum(task.cost for task in forward)
        if thrifty.cost > most_cost and rivals:
            thrifty = kept.tasks
        schedule = memory.leanest(thrifty.problem, max(most_cost - thrifty.cost, 0), advance)
        affordable = [rival for rival in rivals if rival.cost <= most_cost]
        return min([*affordable, Choice(thrifty, schedule)], key=lambda choice: choice.peak_bytes)


def _within_budget(
    budget: int, rivals: list[Choice], tasks: Tasks, advance: Callable[[float], None]
) -> Choice:
    fitting = [rival for rival in rivals if rival.peak_bytes <= budget]
    try:
        schedule = memory.fastest(tasks.problem, budget - tasks.outside_bytes, advance)
        fitting.append(Choice(tasks, schedule))
    except memory.DoesNotFit as floor:
        if not fitting:
            peaks = tasks.outside_bytes + floor.smallest_bytes, *[r.peak_bytes for r in rivals]
            raise BudgetError(_explain(budget, min(peaks), floor, tasks), min(peaks)) from None
    return min(fitting, key=lambda choice: choice.cost)


def _explain(budget: int, smallest: int, floor: memory.DoesNotFit, tasks: Tasks) -> str:
    message = (
        f"the step does not fit in {format_bytes(budget)}; the smallest budget found is "
        f"{smallest} bytes ({format_bytes(smallest)}). Arguments, states, gradients "
        f"and outputs take {format_bytes(tasks.outside_bytes)} of that"
    )
    if smallest == tasks.outside_bytes:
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
