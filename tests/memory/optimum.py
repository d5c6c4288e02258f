"""True optima to compare the planner with."""

from functools import cache
from heapq import heappop, heappush
from math import inf

from refold.memory import Problem


def least_cost(problem: Problem, limit: int) -> float | None:
    """Over all orders and repeats, by Dijkstra's search on (values ever made, values held).

    Each task must write one buffer, in the arena, with no scratch and not in place.
    """
    steps = [
        (sum(1 << read for read in set(task.reads)), 1 << task.writes[0], task.cost)
        for task in problem.tasks
    ]

    @cache
    def weight(held: int) -> int:
        return sum(buffer.size for bit, buffer in enumerate(problem.buffers) if held >> bit & 1)

    queue = [(0.0, 0, 0)]  # the cost of the repeats; made, negated to go deep first; held
    seen = set()
    while queue:
        extra, negated, held = heappop(queue)
        if (made := -negated, held) in seen:
            continue
        seen.add((made, held))
        if made.bit_count() == len(steps):
            return extra + sum(task.cost for task in problem.tasks)
        for needs, result, cost in steps:
            if held & result:
                heappush(queue, (extra, -made, held ^ result))
            elif not needs & ~held and weight(held | result) <= limit:
                heappush(
                    queue, (extra + cost * bool(made & result), -(made | result), held | result)
                )
    return None


@cache
def fewest_forward_runs(layers: int, slots: int, spare: int = 1) -> float:
    """For `uniform_chain`, with room for `slots` activations and the gradient.

    The recurrence of binomial checkpointing. Until there is a gradient, its room is `spare`.
    """
    if layers <= slots + spare:
        return layers
    if slots + spare < 2:
        return inf
    return min(
        stored
        + fewest_forward_runs(layers - stored, slots - 1, spare)
        + fewest_forward_runs(stored - 1, slots, 0)
        for stored in range(1, layers)
    )
