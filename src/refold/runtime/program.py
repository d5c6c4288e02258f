"""All that a program is, as plain data that can be cached."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from refold.planner import ALIGNMENT

ARENA = -1  # in place of an array's number


class Section(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2  # forward work that changes state
    COMMIT = 3  # backward work that changes a weight, or adds to a gradient
    PREPARE = 4  # packs weights


class Instruction(NamedTuple):
    """One run of a kernel, a loop or a host step."""

    key: str
    role: int
    seconds: float
    arguments: Sequence[Sequence[int]]  # (array, offset) of its inputs, outputs and scratch


class DerivedBuffer(NamedTuple):
    """An array that is made from one of the caller's: packed weights, or a state as it was."""

    size: int
    source: int
    recipe: str


class Program(NamedTuple):
    calls: Sequence[Instruction]
    derived: Sequence[DerivedBuffer]  # numbered after the caller's arrays
    arena_bytes: int
    threads: int
    loops: Mapping[str, LoopProgram]

    def code_keys(self) -> list[str]:
        """Those of its kernels and host steps, and of those in its loops."""
        keys = [call.key for call in self.calls if call.key not in self.loops]
        bodies = [body for loop in self.loops.values() for body, _ in loop.iterations]
        return list(dict.fromkeys([*keys, *[key for body in bodies for key in body.code_keys()]]))


class LoopOperand(NamedTuple):
    """An input or output of a loop, in bytes."""

    size: int
    rows: int  # 0 if it is not sliced
    widths: Sequence[int]  # of a slice of a row, for each body

    @property
    def slot_bytes(self) -> int:
        """A slice of several rows is scattered, so the body works on a copy."""
        return -(-self.rows * max(self.widths) // ALIGNMENT) * ALIGNMENT if self.rows > 1 else 0


class LoopProgram(NamedTuple):
    operands: Sequence[LoopOperand]
    inputs: int
    iterations: Sequence[tuple[Program, int]]
