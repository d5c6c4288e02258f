"""The instructions of a step, as plain data that can be cached."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from refold.ir.constants import Constant
from refold.ir.host import HostPrimitive
from refold.ir.loop import Strips
from refold.ir.step import DerivedBuffer
from refold.ir.types import TensorType
from refold.memory import ALIGNMENT

ARENA = -1  # in place of a home


class Section(IntEnum):
    """When an instruction runs."""

    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2  # forward work that changes state, which a replay skips
    COMMIT = 3  # backward work that changes a weight, or adds to a gradient
    PACK = 4  # packs weights, when they have changed


class Instruction(NamedTuple):
    """One run of a kernel, a host primitive or a loop."""

    key: str
    section: Section
    seconds: float
    arguments: Sequence[tuple[int, int]]  # (home, offset) of its inputs, outputs and scratch


class HostCall(NamedTuple):
    """A host primitive, with the types as which it sees its arguments' bytes."""

    op: HostPrimitive
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]


class Program(NamedTuple):
    """What a device runs: instructions, with the address of each argument."""

    instructions: Sequence[Instruction]
    host_calls: Mapping[str, HostCall]
    loops: Mapping[str, LoopProgram]
    constants: Sequence[Constant]  # their homes follow those of the caller's tensors
    derived: Sequence[DerivedBuffer]  # and these follow them
    arena_bytes: int
    working_bytes: int  # the most that one instruction allocates for itself
    threads: int


class LoopOperand(NamedTuple):
    """An input or output of a loop, in bytes."""

    size: int
    rows: int  # 0 if it is not sliced
    widths: Sequence[int]  # of a slice of a row, for each body
    is_carried: bool = False
    strips: Strips | None = None  # in bytes of a row
    overwrites: bool = False  # a result that may lie where an input does
    is_history: bool = False  # it lies in its slot alone, and comes after all other operands

    @property
    def slot_bytes(self) -> int:
        """The scratch for a contiguous copy of one slice, which is scattered if it has several
        rows. A carried value has one as an input and one as an output, and trips swap them.
        A strip needs one where it passes an end."""
        if self.rows <= 1 and not (self.is_carried or self.strips or self.is_history):
            return 0
        return -(-max(self.rows, 1) * max(self.widths) // ALIGNMENT) * ALIGNMENT


class LoopProgram(NamedTuple):
    """A compiled loop node: the program of each body, and how its operands are sliced."""

    operands: Sequence[LoopOperand]
    homes: Sequence[int]  # of each operand, in the bodies
    inputs: int  # how many of the operands are inputs
    iterations: Sequence[tuple[Program, int]]
    reverse: bool
    counter: int | None  # the operand that limits the number of trips
