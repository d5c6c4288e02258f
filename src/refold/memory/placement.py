"""Offsets for blocks with known lifetimes.

Blocks are stacked on a skyline over time: its lowest ledge takes the most urgent block that fits
on it. Where the stack ends too high, that time becomes more urgent, and it is built again.
"""

from bisect import bisect_left
from collections.abc import Sequence
from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

from refold.memory.lifetimes import Block, loads

CLOSE_ENOUGH = 1.01  # times the most bytes alive at once, which no placement can beat
EFFORT = 40_000  # blocks stacked, over all attempts
WINDOW = 512  # blocks compared at a time, so that a wide ledge costs no more than a narrow one


def place(blocks: Sequence[Block], effort: int = EFFORT) -> dict[Block, int]:
    """An offset for each block, such that no two that are alive together overlap."""
    if not blocks:
        return {}
    blocks = sorted(blocks, key=lambda block: block.start)
    starts, stops, sizes = np.array([(b.start, b.stop, b.size) for b in blocks]).T
    live = max(loads(blocks))
    urgency = (stops - starts).astype(np.float64)
    best = offsets = _stack(blocks, stops, urgency)
    random = None
    for _ in range(effort // len(blocks)):
        if (best + sizes).max() <= CLOSE_ENOUGH * live:
            break
        random = random or np.random.default_rng(0)
        urgency = urgency * np.where(offsets + sizes > live, 1 + random.random(len(blocks)), 1)
        urgency /= urgency.max()
        offsets = _stack(blocks, stops, urgency)
        if (offsets + sizes).max() < (best + sizes).max():
            best = offsets
    return dict(zip(blocks, best.tolist(), strict=True))


def _stack(
    blocks: Sequence[Block], stops: NDArray[np.int64], urgency: NDArray[np.float64]
) -> NDArray[np.int64]:
    """One placement of `blocks`, which are sorted by their start."""
    starts = [block.start for block in blocks]
    stops = stops.copy()
    never = int(stops.max()) + 1
    skyline = _Skyline(never - 1)
    offsets = np.zeros(len(blocks), np.int64)

    def most_urgent(left: int, right: int) -> int | None:
        end = bisect_left(starts, right)
        for first in range(bisect_left(starts, left), end, WINDOW):
            last = min(first + WINDOW, end)
            fitting = (stops[first:last] <= right).nonzero()[0]
            if len(fitting):
                return first + int(fitting[urgency[first:last][fitting].argmax()])
        return None

    for _ in blocks:
        left, right, height = skyline.lowest()
        while (chosen := most_urgent(left, right)) is None:
            skyline.abandon(left)
            left, right, height = skyline.lowest()
        block = blocks[chosen]
        offsets[chosen], stops[chosen] = height, never
        skyline.lift(left, block.start, block.stop, height + block.size)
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

    def abandon(self, ledge: int) -> None:
        """Waste the space above a ledge, up to its lower neighbour."""
        right = self.right[ledge]
        beside = (self.left.get(ledge, -1), right)
        self.lift(ledge, ledge, right, min(self.height[b] for b in beside if b in self.height))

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
