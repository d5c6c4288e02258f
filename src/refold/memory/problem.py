"""What the planner is told, and what it answers. Buffers and tasks are named by position."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

ALIGNMENT = 64  # of every offset in the arena: a cache line, and the widest vector


class Repeat(Enum):
    """Whether a task may run again, so that its results need not be kept."""

    NEVER = "never"
    IF_IT_PAYS = "if it pays"
    ALWAYS = "always"  # later stages never read the results of its first run


@dataclass(frozen=True, slots=True)
class Buffer:
    """A value. One task writes it, or none if it is an input of the step.

    `home` numbers the caller's array that holds it; without one it lives in the arena. An input
    and a result may share a home. The result then replaces the input: its task runs once, after
    every run of the input's other readers.
    """

    size: int
    home: int | None = None


@dataclass(frozen=True, slots=True)
class Task:
    """A kernel. Every run of it gives the same bits, and writes all of `writes`."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    cost: float  # seconds
    scratch: int = 0  # arena bytes that it needs only while it runs
    overwrites: tuple[tuple[int, int], ...] = ()  # (written, read) pairs that may share an address
    repeat: Repeat = Repeat.IF_IT_PAYS
    stage: int = 0  # 0 is the forward pass, 1 the backward pass
    after: tuple[int, ...] = ()  # tasks that are never run again once this one has run


@dataclass(frozen=True, slots=True)
class Problem:
    """Tasks in an order that works. Each runs at least once.

    With `pauses`, the caller regains control between stages: a stage's results that have a home
    are then complete, and no task of a later stage has run.

    Without `packs`, an allocator places each value, and the arena is only a name for what
    is alive. Offsets then do no more than tell values apart, so none is used twice.
    """

    buffers: tuple[Buffer, ...]
    tasks: tuple[Task, ...]
    pauses: bool = False
    packs: bool = True


class Address(NamedTuple):
    """Bytes from the start of a caller's array, or of the arena if `home` is None."""

    home: int | None
    offset: int


class Run(NamedTuple):
    """One run of a task, with an address for each of its `reads` and `writes`."""

    task: int
    stage: int  # the stage during which it runs
    reads: tuple[Address, ...]
    writes: tuple[Address, ...]
    scratch: int  # offset in the arena


@dataclass(frozen=True, slots=True)
class Schedule:
    """The runs of one step, in order."""

    runs: tuple[Run, ...]
    arena_bytes: int
    live_bytes: int  # the most alive in the arena at once, each size rounded up to ALIGNMENT
    cost: float
