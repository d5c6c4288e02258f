"""A fused step as plain data: what the planner is told, and what each task stands for.

It holds no graph, so it is small, and the cache can keep it for another budget.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from refold import memory
from refold.ir.graph import Origin
from refold.ir.step import DerivedBuffer
from refold.ir.types import TensorType
from refold.memory import Problem, Task
from refold.report.contents import Use
from refold.runtime.program import HostCall, LoopOperand


class KernelCall(NamedTuple):
    key: str
    pickled: bytes  # its `Fused`, which is read only if its code is not in the cache


class LoopCall(NamedTuple):
    operands: list[LoopOperand]
    inputs: int
    iterations: list[tuple[Candidate, int]]  # each body, and how often it runs
    slicing_seconds: float

    @property
    def slices(self) -> int:
        return sum(times for _, times in self.iterations)

    @property
    def slot_bytes(self) -> int:
        """Its scratch begins with these, and the body's arena follows."""
        return sum(operand.slot_bytes for operand in self.operands)

    def priced(self, task: Task) -> Task:
        arena = max(body.schedule.arena_bytes for body, _ in self.iterations)
        seconds = self.slicing_seconds + sum(times * body.cost for body, times in self.iterations)
        return replace(task, cost=seconds, scratch=arena + self.slot_bytes)


class Work(NamedTuple):
    """What a task runs, and for whom."""

    call: KernelCall | HostCall | LoopCall
    origin: Origin
    workers: tuple[Origin, ...]  # of the primitives that do the work


class Ends(NamedTuple):
    """What lies outside the arena. See `Step`."""

    arrays: list[tuple[Origin, TensorType, Use]]
    tensor_bytes: int
    paged_bytes: int
    result_homes: tuple[int, ...]
    replaced_homes: frozenset[int]
    derived: tuple[DerivedBuffer, ...]
    packs: bool


@dataclass(frozen=True)
class TaskGraph:
    problem: Problem
    work: tuple[Work, ...]  # of each task
    values: tuple[tuple[Origin, TensorType], ...]  # of each buffer
    updates: frozenset[int]  # the tasks whose effect outlasts the step
    ends: Ends
    working_bytes: int  # the most that one task allocates for itself
    library_bytes: int  # see Target

    @property
    def outside_bytes(self) -> int:
        """What the step needs beside its arena: its tensors, and what others allocate for it."""
        return self.ends.tensor_bytes + self.working_bytes + self.library_bytes

    @cached_property
    def cost(self) -> float:
        return sum(task.cost for task in self.problem.tasks) - self.packing_cost

    @property
    def packing_cost(self) -> float:
        """Of the tasks that do not run at every step."""
        return sum(self.problem.tasks[task].cost for task in self.updates) if self.ends.packs else 0

    @cached_property
    def loops(self) -> Mapping[int, LoopCall]:
        """By task."""
        return {at: x.call for at, x in enumerate(self.work) if isinstance(x.call, LoopCall)}

    @property
    def bodies(self) -> list[Candidate]:
        return [body for loop in self.loops.values() for body, _ in loop.iterations]

    def keeping_all(self) -> Candidate:
        return Candidate(self, memory.keep(self.problem))

    def with_bodies(self, schedule: Callable[[Problem, int], memory.Schedule]) -> TaskGraph:
        """The same, with each body of a loop scheduled anew, given how often it runs."""
        tasks, work = list(self.problem.tasks), list(self.work)
        for at, loop in self.loops.items():
            iterations = [
                (Candidate(body.tasks, schedule(body.tasks.problem, times)), times)
                for body, times in loop.iterations
            ]
            loop = loop._replace(iterations=iterations)
            tasks[at], work[at] = loop.priced(tasks[at]), work[at]._replace(call=loop)
        return replace(self, problem=replace(self.problem, tasks=tuple(tasks)), work=tuple(work))


@dataclass(frozen=True)
class Candidate:
    tasks: TaskGraph
    schedule: memory.Schedule

    @property
    def peak_bytes(self) -> int:
        return self.tasks.outside_bytes + self.schedule.arena_bytes

    @property
    def cost(self) -> float:
        return self.schedule.cost - self.tasks.packing_cost

    def check(self) -> None:
        memory.check(self.tasks.problem, self.schedule)
        for body in self.tasks.bodies:
            body.check()
