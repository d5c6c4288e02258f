"""A sequence of runs that is cheap to edit, to measure, and to put back as it was."""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from refold.memory.graph import Datum, Vertex
from refold.memory.lifetimes import deaths, footprint

# A run is named by its time, which edits elsewhere do not change. There is a gap between any two.
Time = int
SPACING = 1 << 400


class NoTimeBetween(Exception):
    """So many runs were put in one place that no time is left between two of them."""


class Timeline:
    def __init__(self, sequence: Sequence[Vertex]) -> None:
        self.times = list(range(SPACING, end := SPACING * (len(sequence) + 1), SPACING))
        self.end = end
        self.node_at = dict(zip(self.times, sequence, strict=True))
        self.runs: dict[Vertex, list[Time]] = defaultdict(list)
        self.uses: dict[Datum, list[Time]] = defaultdict(list)  # writes and reads alike
        for time, node in self.node_at.items():
            self.runs[node].append(time)
            for value in node.touches:
                self.uses[value].append(time)
        self.cost = sum(node.cost for node in sequence)
        self.edits = 0  # ever made, as a measure of effort
        self.indices = array("i", [node.index for node in sequence])
        # A run's footprint depends only on which of its values die there, so an edit changes few.
        footprints = list(map(footprint, sequence, deaths(sequence)))
        self._kept = array("q", [kept for kept, _ in footprints])
        self._passing = array("q", [passing for _, passing in footprints])
        self._stale: set[Time] = set()
        self._journal: list[tuple[Time, Vertex | None]] = []

    def levels(self) -> NDArray[np.int64]:
        """The bytes alive during each run."""
        for time in self._stale:
            if node := self.node_at.get(time):
                dying = [value for value in node.touches if not self.next_read(value, time)]
                position = bisect_left(self.times, time)
                self._kept[position], self._passing[position] = footprint(node, dying)
        self._stale.clear()
        levels = np.frombuffer(self._kept, np.int64).cumsum()
        levels += np.frombuffer(self._passing, np.int64)
        return levels

    def previous_use(self, value: Datum, time: Time) -> Time:
        uses = self.uses[value]
        return uses[bisect_left(uses, time) - 1]

    def next_use(self, value: Datum, time: Time) -> Time | None:
        uses = self.uses[value]
        return uses[bisect_right(uses, time)] if time < uses[-1] else None

    def next_read(self, value: Datum, time: Time) -> Time | None:
        """The read that keeps a value alive beyond `time`, if there is one."""
        uses = self.uses[value]
        if time >= uses[-1]:
            return None
        use = uses[bisect_right(uses, time)]
        return None if self.node_at[use] is value.writer else use

    def first_reader(self, time: Time) -> Time | None:
        """The first read of anything that a run writes."""
        reads = (self.next_read(value, time) for value in self.node_at[time].writes)
        return min(filter(None, reads), default=None)

    def source(self, value: Datum, time: Time) -> Time:
        """The run whose result a read at `time` would get."""
        runs = self.runs[value.writer]
        return runs[bisect_left(runs, time) - 1]

    def is_repeat(self, time: Time) -> bool:
        return self.runs[self.node_at[time]][0] != time

    def may_repeat(self, node: Vertex, before: Time) -> bool:
        return node.repeatable and all(self.runs[closer][0] >= before for closer in node.closers)

    def may_remove(self, time: Time) -> bool:
        node = self.node_at[time]
        runs = self.runs[node]
        if runs[0] != time:
            return True
        return len(runs) > 1 and all(runs[1] < self.runs[later][0] for later in node.followers)

    def window(self, time: Time) -> tuple[Time, Time]:
        """The runs between which a run may move, and still serve the same readers."""
        node = self.node_at[time]
        after = [self.source(value, time) for value in node.reads]
        after += [self.runs[earlier][0] for earlier in node.follows]
        after += [self.runs[closed][-1] for closed in node.closes]
        after += [own for own in self.runs[node] if own < time]
        before = [self.first_reader(time) or self.end]
        before += [own for own in self.runs[node] if own > time]
        limits = node.closers if self.is_repeat(time) else node.followers
        before += [self.runs[later][0] for later in limits]
        return max(after, default=0), min(before)

    def insert(self, node: Vertex, before: Time) -> Time:
        position = bisect_left(self.times, before)
        # Chains are inserted from their end, so most of the gap is left on the early side.
        time = before - (before - (self.times[position - 1] if position else 0)) // 8
        if time == before:
            raise NoTimeBetween
        self._add(time, node)
        self._journal.append((time, None))
        return time

    def remove(self, time: Time) -> None:
        self._journal.append((time, self.node_at[time]))
        self._discard(time)

    def move(self, time: Time, before: Time) -> None:
        self.insert(self.node_at[time], before)
        self.remove(time)

    def commit(self) -> None:
        self._journal.clear()

    def undo(self) -> None:
        """Take back every edit since the last commit."""
        while self._journal:
            time, removed = self._journal.pop()
            if removed:
                self._add(time, removed)
            else:
                self._discard(time)

    def _add(self, time: Time, node: Vertex) -> None:
        position = bisect_left(self.times, time)
        self.times.insert(position, time)
        self.indices.insert(position, node.index)
        self._kept.insert(position, 0)
        self._passing.insert(position, 0)
        self.node_at[time] = node
        insort(self.runs[node], time)
        for value in node.touches:
            uses = self.uses[value]
            index = bisect_left(uses, time)
            if index:
                self._stale.add(uses[index - 1])
            uses.insert(index, time)
        self._stale.add(time)
        self.cost += node.cost
        self.edits += 1

    def _discard(self, time: Time) -> None:
        position = bisect_left(self.times, time)
        del self.times[position], self.indices[position]
        del self._kept[position], self._passing[position]
        node = self.node_at.pop(time)
        self.runs[node].remove(time)
        for value in node.touches:
            uses = self.uses[value]
            index = bisect_left(uses, time)
            if index:
                self._stale.add(uses[index - 1])
            del uses[index]
        self.cost -= node.cost
        self.edits += 1
