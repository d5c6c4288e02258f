"""Reads back from a schedule how long each value is in the arena, for those who show it."""

from collections.abc import Sequence
from dataclasses import dataclass

from refold.memory.problem import Problem, Run


@dataclass(slots=True)
class Stay:
    """The live range of a value that one run wrote: from run `start` until just before `stop`."""

    buffer: int
    offset: int
    start: int
    stop: int
    repeated: bool  # whether its task has run before


def stays(problem: Problem, runs: Sequence[Run]) -> list[Stay]:
    """Lists the live ranges, in the order of writing.

    A value that is overwritten in place ends as the result that takes its place begins.
    """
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
        taken = {live.offset for live in written}
        for buffer, (_, offset) in zip(task.reads, run.reads, strict=True):
            if live := latest.get((buffer, offset)):
                live.stop = time if offset in taken else time + 1
        latest.update({(live.buffer, live.offset): live for live in written})
        found += written
        done.add(run.task)
    return found
