"""Offsets for blocks with known lifetimes.

Blocks are stacked on a skyline over time: its lowest ledge takes the block that suits it best.
Blocks at the times where it ends too high become more urgent, and the stack is built again.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import cycle
from math import inf, log
from random import Random

from refold.memory.lifetimes import Allocation, loads

# Arenas, as multiples of the most bytes alive at once, which no placement can beat.
TIGHT = 1.01
ACCEPTABLE = 1.03

EFFORT = 70_000  # blocks stacked, over all attempts; a tenth of it once the arena is acceptable
WINDOW = 256  # blocks compared for a ledge, so that a wide one costs no more than a narrow one
# The urgency that a block gains by touching a wall, and again by ending flush with it. Networks
# pack best with little, and jigsaws of like sizes with much, so two walks take turns.
SNUGNESS = (0.6, 3.0)


def place(blocks: Sequence[Allocation], effort: int = EFFORT) -> dict[Allocation, int]:
    """An offset for each block, such that no two that are alive together overlap."""
    if not blocks:
        return {}
    live = max(loads(blocks))
    attempts = min(effort // len(blocks), 10 * len(blocks))
    best, smallest = [], inf
    for attempt, walk in enumerate(cycle(_walk(blocks, live, snug) for snug in SNUGNESS)):
        arena, offsets = next(walk)
        if arena < smallest:
            best, smallest = offsets, arena
        patience = attempts if smallest > ACCEPTABLE * live else attempts // 10
        if smallest <= TIGHT * live or attempt >= patience:
            break
    return dict(zip(blocks, best, strict=True))


def _walk(blocks: Sequence[Allocation], live: int, snug: float) -> Iterator[tuple[int, list[int]]]:
    """Endless placements, each with its arena: a random walk over the urgencies of the blocks."""
    moments = sorted({time for block in blocks for time in (block.start, block.stop)})
    rank = {time: index for index, time in enumerate(moments)}
    shapes = [Allocation(rank[block.start], rank[block.stop], block.size) for block in blocks]
    trial = [log((x.stop - x.start) * x.size) for x in shapes]
    random = Random(0)
    reference = inf
    while True:
        offsets = _stack(shapes, trial, snug)
        tops = [offset + block.size for offset, block in zip(offsets, blocks, strict=True)]
        yield (arena := max(tops)), offsets
        if arena <= 1.02 * reference:  # a little worse is fine, or the walk would get stuck
            reference, urgency = arena, trial
            highest = blocks[tops.index(arena)]
            blame = [
                (0.7 if block.start < highest.stop and highest.start < block.stop else 0.0)
                + (0.5 if top > live else 0.0)
                for block, top in zip(blocks, tops, strict=True)
            ]
        trial = [old + share * random.random() for old, share in zip(urgency, blame, strict=True)]


def _stack(shapes: list[Allocation], urgency: list[float], snug: float) -> list[int]:
    waiting = sorted((x.start, x.stop, x.size, urgency[at], at) for at, x in enumerate(shapes))
    skyline = _Skyline(width=max(shape.stop for shape in shapes))
    offsets = [0] * len(shapes)
    while waiting:
        left, right, height = skyline.lowest()
        left_wall, right_wall = skyline.walls(left)
        chosen, best, compared = None, -inf, 0
        for position in range(bisect_left(waiting, (left,)), bisect_left(waiting, (right,))):
            start, stop, size, merit, _ = waiting[position]
            if stop <= right:
                if start == left:
                    merit += 2 * snug if height + size == left_wall else snug
                if stop == right:
                    merit += 2 * snug if height + size == right_wall else snug
                if merit > best:
                    chosen, best = position, merit
                if (compared := compared + 1) == WINDOW:
                    break
        if chosen is None:  # so the space above the ledge is wasted
            skyline.lift(left, left, right, int(min(left_wall, right_wall)))
        else:
            start, stop, size, _, index = waiting.pop(chosen)
            offsets[index] = height
            skyline.lift(left, start, stop, height + size)
    return offsets


class _Skyline:
    """The height of the stack over time, as ledges named by their left ends."""

    def __init__(self, width: int) -> None:
        self.height = {0: 0}
        self.right = {0: width}
        self.left = {width: 0}  # of the ledge that ends at a time
        self.queue = [(0, 0)]  # (height, left), some of them out of date

    def lowest(self) -> tuple[int, int, int]:
        """The left end, right end and height of the lowest ledge."""
        while True:
            height, left = self.queue[0]
            if self.height.get(left) == height:
                return left, self.right[left], height
            heappop(self.queue)

    def walls(self, ledge: int) -> tuple[float, float]:
        """The heights to the left and right of a ledge."""
        left = self.height[self.left[ledge]] if ledge else inf
        return left, self.height.get(self.right[ledge], inf)

    def lift(self, ledge: int, start: int, stop: int, height: int) -> None:
        """Raise part of a ledge, and join it to neighbours of its new height."""
        right, floor = self.right[ledge], self.height[ledge]
        if stop < right:
            self._set(stop, right, floor)
        elif self.height.get(stop) == height:
            del self.height[stop]
            stop = self.right[stop]
        if ledge < start:
            self.right[ledge], self.left[start] = start, ledge
        elif start and self.height[self.left[start]] == height:
            del self.height[start]
            start = self.left[start]
        self._set(start, stop, height)

    def _set(self, left: int, right: int, height: int) -> None:
        self.height[left], self.right[left], self.left[right] = height, right, left
        heappush(self.queue, (height, left))
