"""Replays a schedule address by address. Shares no code with the planner, on purpose."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from math import fsum, isclose

from refold.errors import Error
from refold.memory.problem import ALIGNMENT, Address, Problem, Repeat, Run, Schedule


def check(problem: Problem, schedule: Schedule) -> None:
    """Raise an `Error` that names the first fault of the schedule, if it has one."""
    replay = _Replay(problem, schedule)
    for time, run in enumerate(schedule.runs):
        try:
            replay.step(time, run)
        except Error as fault:
            raise Error(f"invalid schedule: run {time} (task {run.task}) {fault}") from None
    try:
        replay.finish()
    except Error as fault:
        raise Error(f"invalid schedule: {fault}") from None


@dataclass(slots=True)
class _Content:
    """What one write left in memory."""

    buffer: int | None  # None for scratch
    size: int  # bytes that it takes in the arena, so 0 in a home
    first_counted: int  # the run from which it adds to the live bytes
    last_used: int  # the latest run that wrote or read it
    off_limits_after: int | None = None  # tasks of a later stage than this may not read it

    def __str__(self) -> str:
        return "its scratch" if self.buffer is None else f"buffer {self.buffer}"


class _Replay:
    """Simulates memory through a schedule, and raises an `Error` at the first fault.

    `time` is a run's position in the schedule. A *home* is one of the caller's arrays. It holds an
    input, which no task writes, or a result, or first one and then the other.
    """

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem = problem
        self.schedule = schedule
        written = {buffer for task in problem.tasks for buffer in task.writes}
        homes = {n: b.home for n, b in enumerate(problem.buffers) if b.home is not None}
        self.inputs = {home: buffer for buffer, home in homes.items() if buffer not in written}
        self.results = {home: buffer for buffer, home in homes.items() if buffer in written}
        self.memory = {Address(home, 0): _Content(b, 0, 0, -1) for home, b in self.inputs.items()}
        self.offsets: list[int] = []  # of what is intact in the arena, ascending
        self.history: list[_Content] = []  # all that has ever been in the arena
        self.made = set(self.inputs.values())  # the inputs, and the buffers written so far
        self.lost: dict[tuple[int | None, Address], str] = {}  # how each content was destroyed
        self.run_counts: Counter[int] = Counter()  # by task
        # For each task that may no longer run, the task that has run and lists it in `after`.
        self.closed: dict[int, int] = {}
        self.unstarted = Counter(task.stage for task in problem.tasks)  # tasks yet to run, by stage
        self.stage = 0

    def step(self, time: int, run: Run) -> None:
        """Checks one run and applies it to memory. `check` puts the subject before each message."""
        if not 0 <= run.task < len(self.problem.tasks):
            raise Error("is of a task that does not exist")
        task = self.problem.tasks[run.task]
        if (len(run.reads), len(run.writes)) != (len(task.reads), len(task.writes)):
            raise Error("does not have one address for each read and write")
        self._check_order(run)
        if self.problem.pauses:
            self._check_stage(run)
        for buffer, address in zip(task.reads, run.reads, strict=True):
            self._read(time, run, buffer, address)
        if task.scratch:
            scratch = _Content(None, _rounded(task.scratch), time, time)
            self._store(time, scratch, Address(None, run.scratch))
        for buffer, address in zip(task.writes, run.writes, strict=True):
            self._write(time, run, buffer, address)
        self.run_counts[run.task] += 1

    def finish(self) -> None:
        """Checks that every task has run, and that the schedule states its bytes and cost truly."""
        for task in range(len(self.problem.tasks)):
            if not self.run_counts[task]:
                raise Error(f"task {task} never runs, so its results are missing")
        changes = [0] * (len(self.schedule.runs) + 1)
        for content in self.history:
            changes[content.first_counted] += content.size
            changes[content.last_used + 1] -= content.size
        if (live := max(accumulate(changes))) != self.schedule.live_bytes:
            raise Error(f"live_bytes is {self.schedule.live_bytes}, but {live} are alive at once")
        if live > self.schedule.arena_bytes:
            raise Error(f"arena_bytes is {self.schedule.arena_bytes}, but {live} are alive at once")
        cost = fsum(self.problem.tasks[run.task].cost for run in self.schedule.runs)
        if not isclose(cost, self.schedule.cost):
            raise Error(f"cost is {self.schedule.cost}, but the runs take {cost}")

    def _check_order(self, run: Run) -> None:
        task = self.problem.tasks[run.task]
        if self.run_counts[run.task] and task.repeat is Repeat.NEVER:
            raise Error("repeats a task that must run only once")
        if self.run_counts[run.task] and self._updates_state(run):
            raise Error("repeats a state update")
        if run.task in self.closed:
            raise Error(f"is out of order: it may not run after task {self.closed[run.task]}")
        self.closed.update(dict.fromkeys(task.after, run.task))

    def _updates_state(self, run: Run) -> bool:
        """Whether the task writes a result into the home of an input, and so replaces that
        input."""
        writes = self.problem.tasks[run.task].writes
        return any(self.problem.buffers[buffer].home in self.inputs for buffer in writes)

    def _check_stage(self, run: Run) -> None:
        own = self.problem.tasks[run.task].stage
        if run.stage < self.stage:
            raise Error(f"goes back from stage {self.stage} to stage {run.stage}")
        if run.stage < own:
            raise Error(f"runs in stage {run.stage}, before its own stage {own}")
        if any(count and stage < run.stage for stage, count in self.unstarted.items()):
            raise Error(f"starts stage {run.stage} before an earlier stage is complete")
        self.stage = run.stage
        self.unstarted[own] -= not self.run_counts[run.task]

    def _read(self, time: int, run: Run, buffer: int, address: Address) -> None:
        if buffer not in self.made:
            raise Error(f"is out of order: it reads buffer {buffer} before that is written")
        if self._is_nothing(buffer):
            return
        content = self.memory.get(address)
        if content is None or content.buffer != buffer:
            why = self.lost.get((buffer, address), "it was never written there")
            raise Error(f"reads a dead value, buffer {buffer} at {address}: {why}")
        limit = content.off_limits_after
        if limit is not None and self.problem.tasks[run.task].stage > limit:
            raise Error(f"reads buffer {buffer} from the first run of a task that must repeat")
        content.last_used = time

    def _write(self, time: int, run: Run, buffer: int, address: Address) -> None:
        """Checks one write. It may take the address of a buffer that the same run reads only if it
        replaces that input in its home, or if `task.overwrites` allows it."""
        task, declared = self.problem.tasks[run.task], self.problem.buffers[buffer]
        self.made.add(buffer)
        if self._is_nothing(buffer):
            return
        if declared.home is not None and address != (declared.home, 0):
            raise Error(f"leaves a result missing: buffer {buffer} is not written to its home")
        if declared.home is None and address.home is not None:
            self._check_lodging(buffer, address)
        content = _Content(buffer, 0, time, time)
        if address.home is None:
            content.size = _rounded(declared.size)
        must_repeat = task.repeat is Repeat.ALWAYS and not self._updates_state(run)
        if must_repeat and declared.home is None and not self.run_counts[run.task]:
            content.off_limits_after = task.stage

        old = self.memory.get(address)
        if old and old.last_used == time:
            replaces = declared.home is not None and self.inputs.get(declared.home) == old.buffer
            if replaces or (buffer, old.buffer) in task.overwrites:
                content.first_counted += 1  # for now the bytes count as the old content's
                self._destroy(time, address, content)
        self._store(time, content, address)

    def _check_lodging(self, buffer: int, address: Address) -> None:
        """Checks a buffer that has no home of its own, but is put in one. It may borrow a home
        whose result is not yet written, if it starts at offset 0 and fits."""
        result = None if address.home is None else self.results.get(address.home)
        if result is None or result in self.made:
            raise Error(f"puts buffer {buffer} in home {address.home}, whose content must stay")
        if address.offset or self.problem.buffers[buffer].size > self.problem.buffers[result].size:
            raise Error(f"puts buffer {buffer} out of the bounds of home {address.home}")

    def _store(self, time: int, content: _Content, address: Address) -> None:
        """Puts the content at the address, and evicts all that it overlaps.

        Without `problem.packs`, offsets only tell values apart, and may lie past the arena's end.
        """
        if address.home is None:
            start, stop = address.offset, address.offset + content.size
            if start % ALIGNMENT:
                raise Error(f"puts {content} at the misaligned offset {start}")
            if start < 0 or (self.problem.packs and stop > self.schedule.arena_bytes):
                raise Error(f"puts {content} out of the arena, at bytes {start} to {stop}")
            index = bisect_left(self.offsets, stop)
            while index:
                below = Address(None, self.offsets[index - 1])
                if below.offset + self.memory[below].size <= start:
                    break
                self._clobber(time, below, content)
                index -= 1
            self.offsets.insert(index, start)
            self.history.append(content)
        elif address in self.memory:
            self._clobber(time, address, content)
        self.memory[address] = content

    def _clobber(self, time: int, address: Address, by: _Content) -> None:
        """Destroys what is at the address, but raises if the current run uses it."""
        if self.memory[address].last_used == time:
            raise Error(f"has an overlap of {by} with {self.memory[address]}")
        self._destroy(time, address, by)

    def _destroy(self, time: int, address: Address, by: _Content) -> None:
        """Removes what is at the address, and notes why, in case a later run tries to read it."""
        old = self.memory.pop(address)
        self.lost[old.buffer, address] = f"by an overlap, run {time} overwrote it with {by}"
        if address.home is None:
            del self.offsets[bisect_left(self.offsets, address.offset)]

    def _is_nothing(self, buffer: int) -> bool:
        """Whether the buffer has neither bytes nor a home, so that its address means nothing."""
        declared = self.problem.buffers[buffer]
        return not declared.size and declared.home is None


def _rounded(size: int) -> int:
    return size + -size % ALIGNMENT
