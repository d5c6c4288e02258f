"""A lowering: what the planner is told about a fused step, and what each task stands for.

It holds no graph, so it is small, and the cache can keep it for another budget.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple, Protocol

from refold import memory
from refold.ir.graph import Origin
from refold.ir.step import DerivedBuffer
from refold.memory import Problem, Task
from refold.report.contents import Use
from refold.runtime.program import HostCall, LoopOperand


class KernelCall(NamedTuple):
    key: str
    pickled: bytes  # its `Fused`, which is read only if its code is not in the cache


class Body(NamedTuple):
    """The body of a loop, with its schedule."""

    candidate: Candidate
    times: int  # how often it runs


class LoopCall(NamedTuple):
    operands: list[LoopOperand]
    inputs: int
    bodies: list[Body]  # a second one serves a last slice that is shorter
    slicing_seconds: float
    reverse: bool
    counter: int | None

    @property
    def slices(self) -> int:
        return sum(body.times for body in self.bodies)

    @property
    def is_sweep(self) -> bool:
        return any(operand.strips for operand in self.operands)

    @property
    def slot_bytes(self) -> int:
        """The size of the copies of slices, which precede the body's arena in its scratch."""
        return sum(operand.slot_bytes for operand in self.operands)

    def priced(self, task: Task) -> Task:
        """Returns the loop's task, with the cost and the scratch that these bodies give it."""
        arena = max(body.candidate.schedule.arena_bytes for body in self.bodies)
        seconds = self.slicing_seconds + sum(x.times * x.candidate.cost for x in self.bodies)
        return replace(task, cost=seconds, scratch=arena + self.slot_bytes)


class Work(NamedTuple):
    """What a task runs, and for which of the user's nodes."""

    call: KernelCall | HostCall | LoopCall | None  # None if the front end runs it itself
    origin: Origin
    primitives: tuple[Origin, ...]  # the origins of the primitives that do the work


class ShownType(Protocol):
    """A `TensorType`, or a front end's own. Plans show its size and its `str`."""

    @property
    def nbytes(self) -> int: ...


class Label(NamedTuple):
    """How plans and errors describe a tensor."""

    origin: Origin
    type: ShownType


class OutsideArray(NamedTuple):
    label: Label
    use: Use


class Outside(NamedTuple):
    """The tensors that lie outside the arena. `Step` explains the last five fields."""

    description: str  # of them all, to begin a sentence
    arrays: list[OutsideArray]
    tensor_bytes: int
    paged_bytes: int = 0
    result_homes: tuple[int, ...] = ()
    replaced_homes: frozenset[int] = frozenset()
    derived: tuple[DerivedBuffer, ...] = ()
    packs: bool = False


@dataclass(frozen=True)
class TaskGraph:
    problem: Problem
    work: tuple[Work, ...]  # of each task
    values: tuple[Label, ...]  # of each buffer
    outside: Outside
    updates: frozenset[int] = frozenset()  # the tasks whose effect outlasts the step
    working_bytes: int = 0  # the most that one task allocates for itself
    library_bytes: int = 0  # the target's, and its `paging_bytes`

    @property
    def outside_bytes(self) -> int:
        """What the step needs beside its arena: its tensors, and what others allocate for it."""
        return self.outside.tensor_bytes + self.working_bytes + self.library_bytes

    @cached_property
    def cost(self) -> float:
        return sum(task.cost for task in self.problem.tasks) - self.packing_cost

    @property
    def packing_cost(self) -> float:
        """The time to pack weights, which is left out of `cost` since few steps spend it."""
        if not self.outside.packs:
            return 0
        return sum(self.problem.tasks[task].cost for task in self.updates)

    @cached_property
    def loops(self) -> Mapping[int, LoopCall]:
        """The loops, by the number of their task."""
        return {at: x.call for at, x in enumerate(self.work) if isinstance(x.call, LoopCall)}

    @property
    def bodies(self) -> list[Candidate]:
        return [body.candidate for loop in self.loops.values() for body in loop.bodies]

    @property
    def largest_body_bytes(self) -> int:
        return max(body.schedule.arena_bytes for body in self.bodies)

    def keeping_all(self) -> Candidate:
        """Schedules the tasks with no repeats but forced ones."""
        return Candidate(self, memory.keep(self.problem))

    def with_bodies(self, schedule: Callable[[Problem, int], memory.Schedule]) -> TaskGraph:
        """Schedules each body of a loop anew, given its problem and how often it runs."""
        tasks, work = list(self.problem.tasks), list(self.work)
        schedule = cache(schedule)  # repeated blocks have equal problems
        for at, loop in self.loops.items():
            bodies = [
                Body(Candidate(old.tasks, schedule(old.tasks.problem, times)), times)
                for old, times in loop.bodies
            ]
            loop = loop._replace(bodies=bodies)
            tasks[at], work[at] = loop.priced(tasks[at]), work[at]._replace(call=loop)
        return replace(self, problem=replace(self.problem, tasks=tuple(tasks)), work=tuple(work))


@dataclass(frozen=True)
class Candidate:
    """A lowering with a schedule, which is all that it takes to run a step."""

    tasks: TaskGraph
    schedule: memory.Schedule

    @property
    def peak_bytes(self) -> int:
        return self.tasks.outside_bytes + self.schedule.arena_bytes

    @property
    def cost(self) -> float:
        return self.schedule.cost - self.tasks.packing_cost

    def check(self) -> None:
        """Has the checker, which shares no code with the planner, replay every address."""
        memory.check(self.tasks.problem, self.schedule)
        for body in self.tasks.bodies:
            body.check()
