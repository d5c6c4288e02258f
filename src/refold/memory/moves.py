"""Random edits that keep a timeline valid, aimed at its peak."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from itertools import accumulate
from math import inf
from random import Random

from refold.memory.graph import Datum, Vertex
from refold.memory.objective import Assessment
from refold.memory.timeline import NoTimeBetween, Time, Timeline


class SizeSampler:
    """Draws values at random, in proportion to their size."""

    def __init__(self, order: Sequence[Vertex]) -> None:
        self.values = [value for node in order for value in node.writes]
        self._size_until = list(accumulate(value.size for value in self.values))

    def draw(self, chance: float) -> Datum:
        return self.values[bisect_right(self._size_until, chance * self._size_until[-1])]


class Mover:
    def __init__(self, timeline: Timeline, sampler: SizeSampler, random: Random) -> None:
        self.timeline = timeline
        self.sampler = sampler
        self.random = random

    def propose(self, now: Assessment) -> bool:
        """Edit the timeline, and say whether the edits are worth assessing rather than undoing."""
        crowded = now.crowded_time(self.random.random())
        kind = self.random.random()
        try:
            if kind < 0.25:
                return self._keep_instead(now, crowded)
            value = self._held_across(crowded)
            if kind < 0.85:
                return value is not None and self._evict(now, value, crowded)
            return self._shift(value, crowded)
        except NoTimeBetween:
            return False

    def _held_across(self, time: Time) -> Datum | None:
        """A value that waits in memory while a run does not use it."""
        for _ in range(8 if self.sampler.values else 0):
            value = self.sampler.draw(self.random.random())
            if self._waits(value, time):
                return value
        return None

    def _waits(self, value: Datum, time: Time) -> bool:
        read = self.timeline.next_read(value, time)
        return read is not None and self.timeline.previous_use(value, read) < time

    def _evict(self, now: Assessment, value: Datum, crowded: Time) -> bool:
        """Let a waiting value die, and make it again for its next reader."""
        timeline = self.timeline
        last, due = timeline.previous_use(value, crowded), timeline.next_read(value, crowded)
        if not due or not timeline.may_repeat(value.writer, due):
            return False
        saving = now.rent(value.size, last, due)
        if saving < value.writer.cost * self.random.random() ** 2:
            return False
        chain = self._chain(now, value.writer, due)
        time = due
        for node in sorted(chain, key=lambda node: -node.index):
            time = timeline.insert(node, time)
        # What is now in memory at `due` may as well stay, if it was to be made again soon after.
        for held in dict.fromkeys(value for node in chain for value in node.touches):
            again = timeline.next_use(held, due - 1)
            if (
                again
                and timeline.node_at[again] is held.writer
                and now.rent(held.size, due, again) < held.writer.cost * self._noise()
            ):
                drop(timeline, again)
        if last in timeline.node_at and timeline.node_at[last] is value.writer:
            _tidy(timeline, [last], sink=False)
        return True

    def _chain(self, now: Assessment, goal: Vertex, due: Time) -> list[Vertex]:
        """The ancestors to run again with `goal`. Other dead inputs will be held until `due`.

        The chain grows by the input that is dearest to hold, and is cut back to where the cost of
        running it plus the rent for what it holds was least.
        """
        timeline = self.timeline
        rent_scale = self._noise()
        chain = {goal: 0.0}  # each with that total, if the chain ended there
        seen: set[Datum] = set()
        dead: list[tuple[float, int, Vertex]] = []
        node, cost, rent, least = goal, 0.0, 0.0, inf
        while True:
            for value in node.reads:
                if value not in seen and not timeline.next_read(value, due - 1):
                    seen.add(value)
                    owed = rent_scale * now.rent(value.size, timeline.previous_use(value, due), due)
                    rent += owed
                    if timeline.may_repeat(value.writer, due):
                        heappush(dead, (-owed, len(seen), value.writer))
            chain[node] = cost + rent
            least = min(least, cost + rent)
            if not dead or cost >= least:
                break
            refund, _, node = heappop(dead)
            rent += refund
            if node not in chain:
                cost += node.cost
        totals = list(chain.values())
        return list(chain)[: totals.index(min(totals)) + 1]

    def _keep_instead(self, now: Assessment, crowded: Time) -> bool:
        """Drop a repeat, and perhaps evict something else to make up for it."""
        timeline = self.timeline
        draws = (self.random.choice(timeline.times) for _ in range(8))
        time = next(filter(timeline.is_repeat, draws), None)
        if time is None:
            return False
        node = timeline.node_at[time]
        drop(timeline, time, sink=self.random.random() < 0.7)
        if self.random.random() < 0.5:
            nearby = [value for value in node.reads if self._waits(value, crowded)]
            if nearby and self.random.random() < 0.7:
                self._evict(now, self.random.choice(nearby), crowded)
            elif other := self._held_across(crowded):
                self._evict(now, other, crowded)
        return True

    def _shift(self, value: Datum | None, crowded: Time) -> bool:
        """Move a run at the peak, or one that makes a value wait across the peak."""
        timeline = self.timeline
        time = crowded
        if value and self.random.random() < 0.7:
            ends = timeline.previous_use(value, crowded), timeline.next_use(value, crowded)
            time = self.random.choice(ends) or crowded
        if timeline.node_at[time].task is None:
            return False
        after, before = timeline.window(time)
        first, last = bisect_right(timeline.times, after), bisect_left(timeline.times, before)
        position = self.random.choice((first, last, self.random.randint(first, last)))
        if time in timeline.times[max(position - 1, 0) : position + 1]:
            return False
        timeline.move(time, before if position == last else timeline.times[position])
        return True

    def _noise(self) -> float:
        return float(4 ** (2 * self.random.random() - 1))


def drop(timeline: Timeline, time: Time, sink: bool = False) -> None:
    """Remove a repeat, and the runs that only served it.

    With `sink`, repeats that it shared with later readers are put off until those need them.
    """
    sources = [timeline.source(value, time) for value in timeline.node_at[time].reads]
    timeline.remove(time)
    _tidy(timeline, sources, sink)


def _tidy(timeline: Timeline, suspects: list[Time], sink: bool) -> None:
    latest_first = [-time for time in suspects]
    heapify(latest_first)
    while latest_first:
        time = -heappop(latest_first)
        node = timeline.node_at.get(time)
        if not node or len(timeline.runs[node]) == 1:
            continue
        reader = timeline.first_reader(time)
        sources = [timeline.source(value, time) for value in node.reads]
        if not reader and timeline.may_remove(time):
            timeline.remove(time)
        elif reader and sink and timeline.is_repeat(time) and timeline.may_repeat(node, reader):
            timeline.move(time, reader)
        else:
            continue
        for source in sources:
            heappush(latest_first, -source)
