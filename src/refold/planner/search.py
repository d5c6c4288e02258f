"""Simulated annealing towards a falling target for the peak, which traces cost against peak.

The search is never told the budget. Every budget picks from the same frontier, so more memory is
never slower, and a size that was once reached is reached again.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from math import log, sqrt
from random import Random

from refold.planner.frontier import Frontier, FrontierPoint
from refold.planner.graph import Vertex
from refold.planner.lifetimes import peak
from refold.planner.moves import Mover, drop
from refold.planner.objective import Assessment, Objective, target_for
from refold.planner.segments import segmented_plans
from refold.planner.timeline import Timeline

Progress = Callable[[float], object]

# A price is the fraction of time that is worth paying for each fraction of memory.
FIRST_PRICE, LAST_PRICE = 0.02, 8.0
STEP = 0.88  # from one round's target to the next
BLURS = (0.05, 0.015)  # of the peak: each round first takes a broad view of it, then a narrow one
FLOOR_BLURS = (0.015, 0.005) * 3
GIANT = 0.1  # of the peak: the size of a value, such as logits, that segments cannot help with


class Search:
    def __init__(self, graph: Sequence[Vertex], order: Sequence[Vertex]) -> None:
        self.frontier = Frontier(sum(node.cost for node in order))
        self._graph = graph
        self._order = order
        self._random = Random(0)
        for sequence in chain([order], segmented_plans(order)):
            cost = sum(node.cost for node in sequence)
            self.frontier.offer(peak(sequence), cost, (node.index for node in sequence))

    def sequence(self, plan: FrontierPoint) -> list[Vertex]:
        return [self._graph[index] for index in plan.indices]

    def rounds(
        self, progress: Progress | None = None, last_price: float = LAST_PRICE
    ) -> Iterator[float]:
        """Anneal towards ever lower targets, and yield the cost at which each round ends."""
        plans = self.frontier.plans
        timeline = Timeline(self._order)
        first_target = target = target_for(plans[-1].peak, FIRST_PRICE)
        done = 0.0
        while 0 < (last_target := target_for(plans[0].peak, last_price)) < target:
            timeline = self._round(timeline, target)
            target *= STEP
            done = max(done, min(log(first_target / target) / log(first_target / last_target), 1))
            if progress:
                progress(done)
            yield timeline.cost

    def start_afresh(self) -> None:
        """Anneal for the least peak from the leanest segments, however lean the frontier is.

        The rounds can end far from the floor, held by a choice that paid while memory was cheap.
        """
        starts = segmented_plans(self._order, largest=GIANT * peak(self._order))
        timeline = Timeline(min(chain([self._order], starts), key=peak))
        for blur in FLOOR_BLURS:
            level = int(timeline.levels().max())
            objective = Objective(target_for(level + 1, LAST_PRICE), blur * level + 1)
            self._anneal(timeline, objective, LAST_PRICE)

    def _round(self, timeline: Timeline, target: float) -> Timeline:
        sharp = Objective(target)
        best = min(self.frontier.plans, key=lambda plan: sharp.energy(plan.cost, plan.peak))
        objectives = [Objective(target, blur * best.peak + 1) for blur in BLURS]
        starts = timeline, Timeline(self.sequence(best))
        timeline = min(starts, key=lambda start: Assessment(start, objectives[-1]).energy)
        for objective in objectives:
            self._anneal(timeline, objective, sharp.price(best.peak))
        return timeline

    def _anneal(self, timeline: Timeline, objective: Objective, price: float) -> None:
        nodes = len(self._graph)
        # While memory is cheap the choices are easy, and so are worth less effort.
        effort = min(320 * sqrt(nodes), 8 * nodes**2) * min(0.12 + 2 * price, 1.2)
        # A small share of one task's cost, except on graphs small enough to be explored at large.
        heat = min(price, 1) * (0.05 + 3 / nodes) / nodes
        assessment_effort = 3 + len(timeline.times) / 500  # in edits, which take about as long

        mover = Mover(timeline, self._random)
        now = Assessment(timeline, objective)
        spent = 0.0
        while spent < effort:
            edits = timeline.edits
            if mover.propose(now):
                new = Assessment(timeline, objective)
                self.frontier.offer(new.peak, timeline.cost, timeline.indices)
                tolerance = heat * (1 - spent / effort) * self._random.expovariate(1)
                if new.energy <= now.energy + tolerance:
                    timeline.commit()
                    now = new
                spent += assessment_effort
            timeline.undo()
            spent += 1 + timeline.edits - edits


def without_idle_repeats(sequence: Sequence[Vertex], room: int = 0) -> list[Vertex]:
    """The sequence, less every repeat that neither lowers its peak nor keeps it within `room`."""
    timeline = Timeline(sequence)
    ceiling = max(timeline.levels().max(), room)
    length = None
    while length != len(timeline.times):
        length = len(timeline.times)
        times = timeline.times[::-1]
        if room:  # which not every repeat can have, so the dearest go first
            times.sort(key=lambda time: -timeline.node_at[time].cost)
        for time in times:
            if time in timeline.node_at and timeline.is_repeat(time):
                drop(timeline, time)
                if (level := timeline.levels().max()) <= ceiling:
                    timeline.commit()
                    ceiling = max(level, room)
                else:
                    timeline.undo()
    return [timeline.node_at[time] for time in timeline.times]
