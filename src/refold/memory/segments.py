"""Starting plans that cut the runs before the peak into segments, and run each of them again."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import inf

from refold.memory.graph import Datum, Vertex
from refold.memory.lifetimes import profile


def segmented_plans(order: Sequence[Vertex], largest: float = inf) -> Iterator[list[Vertex]]:
    """Plans with ever shorter segments, until the cuts alone would take too much memory.

    Values over `largest` bytes are left alone, since no segment can be shorter than they are.
    """
    segmenter = _Segmenter(order, largest)
    limit = 0.8 * segmenter.held[-1]
    while limit >= 1 and (plan := segmenter.plan(limit)):
        yield plan
        limit *= 0.85


class _Segmenter:
    """Plans for one order. A value is *held* if it is written before the peak and read after it."""

    def __init__(self, order: Sequence[Vertex], largest: float) -> None:
        self.order = order
        self.skips_some = False
        levels = profile(order)
        self.peak_time = levels.index(max(levels))
        self.time = {node: time for time, node in enumerate(order)}
        self.last_early_read: dict[Datum, int] = {}
        held = [0] * self.peak_time
        crossing = [0] * (self.peak_time + 2)
        for time, node in enumerate(order[: self.peak_time]):
            for value in node.writes:
                if value.size > largest:
                    self.skips_some = True
                    continue
                reads = [self.time[reader] for reader in value.readers]
                last = max((read for read in reads if read <= self.peak_time), default=time)
                self.last_early_read[value] = last
                crossing[time + 1] += value.size
                crossing[last + 1] -= value.size
                if max(reads, default=time) > self.peak_time:
                    held[time] += value.size
        self.held = [0, *accumulate(held)]  # bytes written before each time
        self.crossing = list(accumulate(crossing))  # bytes that a cut before each time must store

    def plan(self, limit: float) -> list[Vertex] | None:
        """A sequence in which a segment and the cuts before it hold about `limit` bytes, if any."""
        cuts = self._cuts(limit)
        if cuts is None:
            return None
        if self.skips_some:  # those values make the peak, so the last segment must be dropped too
            cuts.append(self.peak_time)
        dropped = {
            value
            for start, stop in pairwise(cuts)
            for node in self.order[start:stop]
            for value in node.writes
            if node.repeatable and self.last_early_read.get(value, stop) < stop
        }
        return self._recomputing(dropped)

    def _cuts(self, limit: float) -> list[int] | None:
        """Each segment drops the most for what its cut stores. The last is not run again."""
        cuts = [0]
        while self.held[-1] - self.held[start := cuts[-1]] > limit:
            best, best_yield = start, 0.0
            for stop in range(start + 1, self.peak_time + 1):
                dropped = self.held[stop] - self.held[start]
                if dropped > limit:
                    break
                if dropped / (self.crossing[stop] + 1) >= best_yield:
                    best, best_yield = stop, dropped / (self.crossing[stop] + 1)
                    if self.held[-1] - self.held[stop] + self.crossing[stop] <= limit:
                        break
            if best == start:
                return None
            cuts.append(best)
            limit -= self.crossing[best]
        return cuts

    def _recomputing(self, dropped: set[Datum]) -> list[Vertex]:
        """The order, with each dropped value made again when first missed after the peak."""
        sequence = list(self.order[: self.peak_time + 1])
        for now, goal in enumerate(self.order[self.peak_time + 1 :], self.peak_time + 1):
            needed = [goal]
            for node in needed:
                for value in node.reads:
                    if value in dropped:
                        writer = value.writer
                        dropped.difference_update(writer.writes)
                        if all(self.time[closer] >= now for closer in writer.closers):
                            needed.append(writer)
            sequence += sorted(needed, key=self.time.__getitem__)
        return sequence
