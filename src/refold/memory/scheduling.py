"""The three questions that the planner answers."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from math import fsum, inf

from refold.cache import key_for
from refold.errors import Error
from refold.memory.addresses import assign_addresses
from refold.memory.frontier import FrontierPoint
from refold.memory.graph import build_graph, least_peak
from refold.memory.lifetimes import at_peak, peak
from refold.memory.order import low_peak_order
from refold.memory.placement import ACCEPTABLE
from refold.memory.problem import Problem, Schedule
from refold.memory.search import LAST_PRICE, Progress, Search, without_idle_repeats

PLACEMENTS = 5  # how many plans may be tried, since not every plan packs well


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


class TooDear(Error):
    """A schedule that fits would cost more than was allowed."""


def keep(problem: Problem) -> Schedule:
    """A schedule that repeats only the tasks that must be repeated."""
    return assign_addresses(low_peak_order(build_graph(problem)), problem.packs)


def leanest(problem: Problem, extra_cost: float, progress: Progress | None = None) -> Schedule:
    """The smallest arena found for at most `extra_cost` seconds over running each task once.

    Forced repeats are made even if they cost more than that.
    """
    graph = build_graph(problem)
    order = low_peak_order(graph)
    kept = assign_addresses(order, problem.packs)
    limit = (fsum(task.cost for task in problem.tasks) + extra_cost) * (1 + 1e-12)
    repeats = (node for node in graph if node.repeatable and node.writes)
    if kept.live_bytes <= least_peak(graph) or all(kept.cost + n.cost > limit for n in repeats):
        return kept

    search = Search(graph, order, key_for(problem))
    # Memory is not pursued at a price where all the allowance would buy under a twentieth of it.
    allowance = extra_cost / kept.cost if kept.cost else inf
    for cost in search.rounds(progress, last_price=min(0.05 + 20 * allowance, LAST_PRICE)):
        if cost > limit + extra_cost / 10:
            break

    @cache
    def placed(plan: FrontierPoint) -> Schedule:
        return assign_addresses(without_idle_repeats(search.sequence(plan)), problem.packs)

    affordable = [plan for plan in search.frontier.plans if plan.cost <= limit]
    smaller = [plan for plan in affordable if plan.peak < kept.live_bytes]
    if not smaller:
        return kept
    found = placed(_first_well_packed(smaller, placed))
    return found if found.arena_bytes < kept.arena_bytes else kept


def fastest(
    problem: Problem, arena_bytes: int, progress: Progress | None = None, extra_cost: float = inf
) -> Schedule:
    """The cheapest schedule found whose arena is at most `arena_bytes`, or `DoesNotFit`.

    It gives up with `TooDear` once that would clearly take over `extra_cost` seconds of repeats.
    """
    graph = build_graph(problem)
    order = low_peak_order(graph)
    if not order:
        return assign_addresses(order, problem.packs)
    if peak(order) <= arena_bytes:
        kept = assign_addresses(order, problem.packs)
        if kept.arena_bytes <= arena_bytes:
            return kept

    search = Search(graph, order, key_for(problem))

    @cache
    def placed(plan: FrontierPoint) -> Schedule:
        return assign_addresses(search.sequence(plan), problem.packs)

    def fitting(cost_limit: float = inf) -> Iterator[FrontierPoint]:
        for plan in reversed(search.frontier.plans):
            promising = plan.peak <= arena_bytes and plan.cost <= cost_limit
            if promising and placed(plan).arena_bytes <= arena_bytes:
                yield plan

    least = search.frontier.plans[-1].cost
    for cost in search.rounds(progress):
        # Once the search spends twice as much on repeats as a plan that fits, it will not beat it.
        if any(fitting(least + (cost - 1.03 * least) / 2)):
            break
        if cost > 1.01 * least + 1.2 * extra_cost and not any(fitting(least + 1.05 * extra_cost)):
            raise TooDear(f"the repeats would take over {extra_cost:g} s")
    if not any(fitting()) and not problem.packs:  # where the lowest peak is the lowest arena
        search.start_afresh()
    if any(fitting()) and not problem.packs:  # so every byte up to the budget can be used
        return assign_addresses(
            without_idle_repeats(search.sequence(next(fitting())), arena_bytes), packs=False
        )
    if any(fitting()):
        return placed(_first_well_packed(fitting(), placed))

    floor = _first_well_packed(search.frontier.plans, placed)
    node, alive = at_peak(search.sequence(floor))
    largest_first = sorted(alive, key=lambda value: (-value.size, value.buffer))
    assert node.task is not None
    raise DoesNotFit(placed(floor).arena_bytes, node.task, tuple(v.buffer for v in largest_first))


def _first_well_packed(
    plans: Iterable[FrontierPoint], placed: Callable[[FrontierPoint], Schedule]
) -> FrontierPoint:
    """The first of the next few plans that wastes little of its arena, or else the very first."""
    tried = []
    for plan in islice(plans, PLACEMENTS):
        if placed(plan).arena_bytes <= ACCEPTABLE * placed(plan).live_bytes:
            return plan
        tried.append(plan)
    return tried[0]
