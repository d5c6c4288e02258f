"""The plans seen so far that no other beats in both peak and cost."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, log, sqrt

GRADES = 400  # costs are told apart to about 0.1% at 3% extra time, and to 0.4% at double the time


@dataclass(frozen=True, slots=True, eq=False)
class FrontierPoint:
    peak: int
    cost: float
    indices: "array[int]"  # of the nodes that run, in order


class Frontier:
    """The Pareto frontier. To stay small, it holds one plan among those of nearly equal cost."""

    def __init__(self, least_cost: float) -> None:
        self.plans: list[FrontierPoint] = []  # from the lowest peak to the lowest cost
        self._least_cost = least_cost

    def offer(self, peak: int, cost: float, indices: Iterable[int]) -> None:
        plans, grade = self.plans, self._grade(cost)
        start = stop = bisect_right(plans, peak, key=lambda plan: plan.peak)
        if start and plans[start - 1].peak == peak and plans[start - 1].cost > cost:
            start -= 1
        if start and self._grade(plans[start - 1].cost) <= grade:
            return
        while stop < len(plans) and self._grade(plans[stop].cost) >= grade:
            stop += 1
        plans[start:stop] = [FrontierPoint(peak, cost, array("i", indices))]

    def _grade(self, cost: float) -> int:
        if cost <= self._least_cost * (1 + 1e-9) or not self._least_cost:
            return 0
        return ceil(GRADES * sqrt(log(cost / self._least_cost)))
