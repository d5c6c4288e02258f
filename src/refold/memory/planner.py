"""The three questions that the planner answers."""

from collections.abc import Callable

from refold.errors import Error
from refold.memory.addresses import assign_addresses
from refold.memory.graph import build_graph
from refold.memory.lifetimes import peak
from refold.memory.order import lean_order
from refold.memory.problem import Problem, Schedule
from refold.memory.segments import Segmenter

Progress = Callable[[float], object]


class DoesNotFit(Error):
    """No schedule was found for the arena, but `fastest` accepts one of `smallest_bytes`.

    `task` runs at the peak of that schedule, while `buffers` (largest first) are alive.
    """

    def __init__(self, smallest_bytes: int, task: int, buffers: tuple[int, ...]) -> None:
        super().__init__(smallest_bytes, task, buffers)
        self.smallest_bytes = smallest_bytes
        self.task = task
        self.buffers = buffers

    def __str__(self) -> str:
        return f"the arena needs {self.smallest_bytes:,} bytes while task {self.task} runs"


def keep(problem: Problem) -> Schedule:
    """A schedule that repeats only the tasks that must be repeated."""
    return assign_addresses(lean_order(build_graph(problem)))


def _candidates(problem: Problem) -> list[Schedule]:
    order = lean_order(build_graph(problem))
    found = [assign_addresses(order)]
    if order:
        segmenter, room = Segmenter(order), float(peak(order))
        while room > 64 and (plan := segmenter.plan(room := room * 0.8)):
            found.append(assign_addresses(plan))
    return found


def leanest(problem: Problem, extra_cost: float, progress: Progress | None = None) -> Schedule:
    found = _candidates(problem)
    limit = max(found[0].cost, sum(task.cost for task in problem.tasks) + extra_cost)
    return min((s for s in found if s.cost <= limit), key=lambda s: (s.arena_bytes, s.cost))


def fastest(problem: Problem, arena_bytes: int, progress: Progress | None = None) -> Schedule:
    found = _candidates(problem)
    fitting = [s for s in found if s.arena_bytes <= arena_bytes]
    if not fitting:
        raise DoesNotFit(min(s.arena_bytes for s in found), 0, ())
    return min(fitting, key=lambda s: s.cost)
