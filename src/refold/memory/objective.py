"""What the search minimises: time, plus a penalty that grows steeply with the peak.

The peak is made smooth, since a true maximum gives no credit for lowering one of two equal peaks.
That also says how much each run's level matters, so a move can be judged before it is made.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from math import log

import numpy as np
from numpy.typing import NDArray

from refold.memory.timeline import Time, Timeline

STEEPNESS = 4


@dataclass(frozen=True)
class Objective:
    target: float  # the peak at which a hundredth less memory is worth a hundredth more time
    blur: float = 0  # levels within about this many bytes of the peak count towards it

    def price(self, peak: float) -> float:
        """The fraction of time that is worth paying for each fraction of memory."""
        return float((peak / self.target) ** STEEPNESS)

    def energy(self, cost: float, peak: float) -> float:
        return log(cost + 1e-12) + self.price(peak) / STEEPNESS


def target_for(peak: float, price: float) -> float:
    """The target under which memory has this price at this peak."""
    return float(peak / price ** (1 / STEEPNESS))


class Assessment:
    """The objective's value for a timeline, and how much each run contributes to it."""

    def __init__(self, timeline: Timeline, objective: Objective) -> None:
        levels = timeline.levels()
        self.peak = int(levels.max())
        self._weights = np.exp((levels - self.peak) / objective.blur)
        total = float(self._weights.sum())
        smooth_peak = self.peak + objective.blur * log(total)
        self.energy = objective.energy(timeline.cost, smooth_peak)
        self._seconds_per_byte = objective.price(smooth_peak) * timeline.cost / smooth_peak / total
        self._timeline = timeline

    @cached_property
    def _cumulative_weights(self) -> tuple[list[Time], NDArray[np.float64]]:
        return self._timeline.times.copy(), self._weights.cumsum()

    def crowded_time(self, chance: float) -> Time:
        """A run near the peak, given a uniform random number."""
        times, weight_until = self._cumulative_weights
        return times[int(weight_until.searchsorted(chance * weight_until[-1]))]

    def rent(self, size: int, start: Time, stop: Time) -> float:
        """The seconds that it is worth not to hold `size` bytes between two runs."""
        times, weight_until = self._cumulative_weights
        first, last = bisect_right(times, start) - 1, bisect_left(times, stop) - 1
        weight = weight_until.item(max(last, 0)) - weight_until.item(max(first, 0))
        return size * weight * self._seconds_per_byte
