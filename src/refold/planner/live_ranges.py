"""Reads back from a schedule how long each value is in the arena, for those who show it."""

from collections.abc import Sequence
from dataclasses import dataclass

from refold.planner.problem import Problem, Run


@dataclass(slots=True)
class Stay:
    """What one run wrote. It is alive from run `start` until just before run `stop`."""

    buffer: int
    offset: int
    start: int
    stop: int
    repeated: bool  # whether its task has run before


def stays(problem: Problem, runs: Sequence[Run]) -> list[Stay]:
    """In the order of writing. A value whose place a result takes ends as that result begins."""
    found = []
    latest: dict[tuple[int, int], Stay] = {}  # by buffer and offset
    done: set[int] = set()
    for time, run in enumerate(runs):
        task = problem.tasks[run.task]
        written = [
            Stay(buffer, offset, time, time + 1, run.task in done)
            for buffer, (home, offset) in zip(task.writes, run.writes, strict=True)
            if home is None and problem.buffers[buffer].size
        ]
        taken = {stay.offset for stay in written}
        for buffer, (_, offset) in zip(task.reads, run.reads, strict=True):
            if stay := latest.get((buffer, offset)):
                stay.stop = time + (offset not in taken)
        latest.update({(stay.buffer, stay.offset): stay for stay in written})
        found += written
        done.add(run.task)
    return found
