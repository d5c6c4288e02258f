"""Reads back from a schedule how long each value is in the arena, for those who show it."""

from collections.abc import Sequence
from dataclasses import dataclass

from refold.planner.problem import Problem, Run


@dataclass(slots=True)
class LiveRange:
    """What one run wrote. It is alive from run `start` until just before run `stop`."""

    buffer: int
    offset: int
    start: int
    stop: int
    repeated: bool  # whether its task has run before


def find_live_ranges(problem: Problem, runs: Sequence[Run]) -> list[LiveRange]:
    """In the order of writing. A value whose place a result takes ends as that result begins."""
    found = []
    latest: dict[tuple[int, int], LiveRange] = {}  # by buffer and offset
    done: set[int] = set()
    for time, run in enumerate(runs):
        task = problem.tasks[run.task]
        written = [
            LiveRange(buffer, offset, time, time + 1, run.task in done)
            for buffer, (home, offset) in zip(task.writes, run.writes, strict=True)
            if home is None and problem.buffers[buffer].size
        ]
        taken = {live.offset for live in written}
        for buffer, (_, offset) in zip(task.reads, run.reads, strict=True):
            if live := latest.get((buffer, offset)):
                live.stop = time + (offset not in taken)
        latest.update({(live.buffer, live.offset): live for live in written})
        found += written
        done.add(run.task)
    return found
