"""When each part of the arena is in use, for a given sequence of runs.

A sequence says everything but the offsets: each read is of the latest run of its writer, a value
dies at its last read, and a task works in place wherever it can.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from refold.memory.graph import Datum, Vertex


@dataclass(slots=True, eq=False)
class Allocation:
    """Bytes that stay at one offset from run `start` until just before run `stop`."""

    start: int
    stop: int
    size: int


def in_place(node: Vertex, dying: Collection[Datum]) -> dict[Datum, Datum]:
    """Maps each result that can work in place to the dying argument whose place it takes."""
    taken: dict[Datum, Datum] = {}
    for written, read in node.overwrites:
        if read in dying and written not in taken and read not in taken.values():
            taken[written] = read
    return taken


def deaths(sequence: Sequence[Vertex]) -> list[list[Datum]]:
    """Lists, for each run, the values that it is the last to touch."""
    wanted: set[Datum] = set()
    dying = []
    for node in reversed(sequence):
        dying.append([value for value in node.touches if value not in wanted])
        wanted.difference_update(node.writes)
        wanted.update(node.reads)
    return dying[::-1]


def footprint(node: Vertex, dying: Collection[Datum]) -> tuple[int, int]:
    """Returns the bytes that a run adds to what is held, and the further bytes while it runs.

    This is the search's innermost step, so it makes no record.
    """
    added = freed = shared = 0
    for value in node.writes:
        added += value.size
    for value in dying:
        freed += value.size
    if node.overwrites and dying:
        for value in in_place(node, dying):
            shared += value.size
    return added - freed, node.scratch + freed - shared


def profile(sequence: Sequence[Vertex]) -> list[int]:
    """The bytes alive during each run."""
    levels = []
    held = 0
    for kept, passing in map(footprint, sequence, deaths(sequence)):
        held += kept
        levels.append(held + passing)
    return levels


def peak(sequence: Sequence[Vertex]) -> int:
    return max(profile(sequence), default=0)


def at_peak(sequence: Sequence[Vertex]) -> tuple[Vertex, set[Datum]]:
    """The task that runs at the peak, and the values alive then."""
    levels = profile(sequence)
    tasks = (time for time, node in enumerate(sequence) if node.task is not None)
    top = max(tasks, key=levels.__getitem__)
    alive: set[Datum] = set()
    for node, dying in zip(sequence[:top], deaths(sequence), strict=False):
        alive.update(node.writes)
        alive.difference_update(dying)
    return sequence[top], alive.union(sequence[top].writes)


def blocks_by_run(sequence: Sequence[Vertex]) -> Iterator[dict[Datum | None, Allocation]]:
    """Yields, for each run, the block of each value that it touches. None keys its scratch."""
    latest: dict[Datum, Allocation] = {}
    for time, (node, dying) in enumerate(zip(sequence, deaths(sequence), strict=True)):
        taken = in_place(node, dying)
        for value in node.writes:
            latest[value] = (
                latest[taken[value]] if value in taken else Allocation(time, 0, value.size)
            )
        touched: dict[Datum | None, Allocation] = {v: latest[v] for v in node.touches}
        if node.scratch:
            touched[None] = Allocation(time, 0, node.scratch)
        for block in touched.values():
            block.stop = time + 1
        yield touched


def loads(blocks: Sequence[Allocation]) -> list[int]:
    """The bytes alive at each time."""
    changes = [0] * (max((block.stop for block in blocks), default=0) + 1)
    for block in blocks:
        changes[block.start] += block.size
        changes[block.stop] -= block.size
    return list(accumulate(changes))
