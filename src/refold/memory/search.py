"""Simulated annealing towards a falling target for the peak, which traces cost against peak.

The search is never told the budget. Every budget picks from the same frontier, so more memory is
never slower, and a size that was once reached is reached again. A round follows from the problem
and its own number, so the cache keeps its outcome for the next budget.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from math import log, sqrt
from random import Random
from typing import NamedTuple

from refold import cache
from refold.memory.frontier import Frontier, FrontierPoint
from refold.memory.graph import Vertex
from refold.memory.lifetimes import peak
from refold.memory.moves import Mover, SizeSampler, drop
from refold.memory.objective import Assessment, Objective, target_for
from refold.memory.segments import segmented_plans
from refold.memory.timeline import Timeline

Progress = Callable[[float], object]  # is told the fraction of a search that is done

# A price is the fraction of time that is worth paying for each fraction of memory.
FIRST_PRICE, LAST_PRICE = 0.02, 8.0
STEP = 0.88  # from one round's target to the next
BLURS = (0.05, 0.015)  # of the peak: each round first takes a broad view of it, then a narrow one
FLOOR_BLURS = (0.015, 0.005) * 3
LARGE = 5000  # nodes, beyond which rounds grow fewer and none takes more effort
GIANT = 0.1  # of the peak: the size of a value, such as logits, that segments cannot help with


class _Outcome(NamedTuple):
    """What one part of the search found, in the form that the cache keeps."""

    plans: list[FrontierPoint | int]  # the frontier; a number is a place on the one before
    last: "array[int]"  # the sequence that it ended with
    cost: float  # of that sequence


class Search:
    """The search for one problem, which `key` names in the cache."""

    def __init__(self, graph: Sequence[Vertex], order: Sequence[Vertex], key: str) -> None:
        self.frontier = Frontier(sum(node.cost for node in order))
        self._graph, self._order, self._key = graph, order, key
        self._last = array("i", [node.index for node in order])
        self._parts = 0
        self._advance("segments", self._offer_segments)

    def sequence(self, plan: FrontierPoint) -> list[Vertex]:
        return [self._graph[index] for index in plan.indices]

    def rounds(
        self, progress: Progress | None = None, last_price: float = LAST_PRICE
    ) -> Iterator[float]:
        """Anneal towards ever lower targets, and yield the cost at which each round ends."""
        plans, step = self.frontier.plans, STEP
        if last_price > 1:  # a search that stops at a low price takes few rounds in any case
            step **= max(len(self._graph) / LARGE, 1)
        first_target = target = target_for(plans[-1].peak, FIRST_PRICE)
        done = 0.0
        while 0 < (last_target := target_for(plans[0].peak, last_price)) < target:
            cost = self._advance(f"round to {target}", partial(self._round, target))
            target *= step
            done = max(done, min(log(first_target / target) / log(first_target / last_target), 1))
            if progress:
                progress(done)
            yield cost

    def start_afresh(self) -> None:
        """Anneal for the least peak from the best segmented plan, ignoring the frontier.

        The rounds can end far from the floor, held by a choice that paid while memory was cheap.
        """
        self._advance("afresh", self._anneal_from_segments)

    def _advance(self, name: str, part: Callable[[Random], Timeline | None]) -> float:
        """Does a part of the search, or recalls its outcome."""
        before = list(self.frontier.plans)

        def work() -> _Outcome:
            timeline = part(Random(self._parts))
            places = {plan: place for place, plan in enumerate(before)}
            plans = [places.get(plan, plan) for plan in self.frontier.plans]
            last = (timeline.indices, timeline.cost) if timeline else (self._last, 0)
            return _Outcome(plans, *last)

        self._key, self._parts = cache.key_for(self._key, name), self._parts + 1
        plans, self._last, cost = cache.recall(self._key, work)
        self.frontier.plans[:] = [before[x] if isinstance(x, int) else x for x in plans]
        return cost

    def _offer_segments(self, _: Random) -> None:
        for sequence in chain([self._order], segmented_plans(self._order)):
            cost = sum(node.cost for node in sequence)
            self.frontier.offer(peak(sequence), cost, (node.index for node in sequence))

    def _anneal_from_segments(self, random: Random) -> Timeline:
        starts = segmented_plans(self._order, largest=GIANT * peak(self._order))
        timeline = Timeline(min(chain([self._order], starts), key=peak))
        for blur in FLOOR_BLURS:
            level = int(timeline.levels().max())
            objective = Objective(target_for(level + 1, LAST_PRICE), blur * level + 1)
            self._anneal(Mover(timeline, self._sampler, random), objective, LAST_PRICE)
        return timeline

    def _round(self, target: float, random: Random) -> Timeline:
        sharp = Objective(target)
        best = min(self.frontier.plans, key=lambda plan: sharp.energy(plan.cost, plan.peak))
        objectives = [Objective(target, blur * best.peak + 1) for blur in BLURS]
        starts = [self._last]
        if best.indices != self._last:
            starts.append(best.indices)
        timelines = [Timeline([self._graph[index] for index in start]) for start in starts]
        timeline = min(timelines, key=lambda start: Assessment(start, objectives[-1]).energy)
        for objective in objectives:
            self._anneal(Mover(timeline, self._sampler, random), objective, sharp.price(best.peak))
        return timeline

    @cached_property
    def _sampler(self) -> SizeSampler:
        return SizeSampler(self._order)

    def _anneal(self, mover: Mover, objective: Objective, price: float) -> None:
        timeline, nodes = mover.timeline, len(self._graph)
        # While memory is cheap the choices are easy, and so are worth less effort.
        effort = min(320 * sqrt(min(nodes, LARGE)), 8 * nodes**2) * min(0.2 + 2 * price, 1.2)
        # A small share of one task's cost, except on graphs small enough to be explored at large.
        heat = min(price, 1) * (0.05 + 3 / nodes) / nodes
        assessment_effort = 3 + len(timeline.times) / 500  # in edits, which take about as long

        now = Assessment(timeline, objective)
        spent = 0.0
        while spent < effort:
            edits = timeline.edits
            if mover.propose(now):
                new = Assessment(timeline, objective)
                self.frontier.offer(new.peak, timeline.cost, timeline.indices)
                tolerance = heat * (1 - spent / effort) * mover.random.expovariate(1)
                if new.energy <= now.energy + tolerance:
                    timeline.commit()
                    now = new
                spent += assessment_effort
            timeline.undo()
            spent += 1 + timeline.edits - edits


def without_idle_repeats(sequence: Sequence[Vertex], limit: int = 0) -> list[Vertex]:
    """Drops every repeat that neither lowers the peak nor keeps it within `limit` bytes."""
    timeline = Timeline(sequence)
    ceiling = max(timeline.levels().max(), limit)
    length = None
    while length != len(timeline.times):
        length = len(timeline.times)
        times = timeline.times[::-1]
        if limit:  # there is not space to drop them all, so the costliest go first
            times.sort(key=lambda time: -timeline.node_at[time].cost)
        for time in times:
            if time in timeline.node_at and timeline.is_repeat(time):
                drop(timeline, time)
                if (level := timeline.levels().max()) <= ceiling:
                    timeline.commit()
                    ceiling = max(level, limit)
                else:
                    timeline.undo()
    return [timeline.node_at[time] for time in timeline.times]
