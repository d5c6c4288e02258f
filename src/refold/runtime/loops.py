"""Runs a loop node: its compiled body, pointed at one slice after another."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from refold.ir.dtypes import INT64, Array
from refold.ir.types import TensorType
from refold.runtime.device import Launcher
from refold.runtime.program import LoopProgram
from refold.runtime.tensors import Memory, typed

MOST_POINTERS = 8192  # for the trips that a launcher is given at once, so that its tables are small


class _Batch(NamedTuple):
    """Trips of one body, in the order in which they run. They count from that body's first."""

    body: int
    trips: range


class LoopRunner:
    """The host step that runs a loop. Its scratch holds the slots, and then the bodies' arena.

    A body sees an operand where it lies, unless it has a slot. See `LoopOperand.slot_bytes`.
    """

    def __init__(self, loop: LoopProgram, bodies: Sequence[Launcher]) -> None:
        self._loop, self._bodies = loop, bodies
        operands = loop.operands
        *self._slots, arena = itertools.accumulate([x.slot_bytes for x in operands], initial=0)
        self._scattered = [number for number, x in enumerate(operands) if x.rows > 1]
        carried = [number for number, x in enumerate(operands) if x.is_carried]
        self._carried = [(number, number + loop.inputs) for number in carried[: len(carried) // 2]]

        # By home, with the arena last: where it begins, how far it moves for each trip of each
        # body, and how far it moves on every other trip.
        self._starts = self._by_home(self._slots, arena) * self._by_home(
            [x.slot_bytes > 0 for x in operands], 1
        )
        self._strides = [
            self._by_home([x.widths[body] if x.rows == 1 else 0 for x in operands])
            for body in range(len(bodies))
        ]
        swings = [0] * len(operands)
        for given, made in self._carried:
            swings[given] = self._slots[made] - self._slots[given]
            swings[made] = -swings[given]
        self._swings = self._by_home(swings)

    def _by_home(self, numbers: Sequence[int], for_the_arena: int = 0) -> Array:
        found = np.full(len(numbers) + 1, for_the_arena, INT64)
        found[list(self._loop.homes)] = numbers
        return found

    def __call__(self, blocks: Sequence[Memory]) -> None:
        loop, scratch = self._loop, blocks[-1]
        operands = [block[: x.size] for block, x in zip(blocks, loop.operands, strict=False)]
        memories = [scratch] * len(blocks)
        for home, operand, memory in zip(loop.homes, loop.operands, operands, strict=True):
            if not operand.slot_bytes:
                memories[home] = memory
        count = self._count(operands)
        self._clear(operands, count)
        for given, _ in self._carried:
            self._slot(scratch, given, loop.operands[given].size)[...] = operands[given]
        done = 0
        try:
            for batch in self._batches(count):
                self._run(batch, done, operands, memories)
                done += len(batch.trips)
        finally:  # keeps no arena alive that its owner has outgrown
            for body in self._bodies:
                body.unbind()
        for given, made in self._carried:
            last = made if done % 2 else given
            operands[made][...] = self._slot(scratch, last, loop.operands[made].size)

    def _count(self, operands: Sequence[Memory]) -> int:
        """How many trips run."""
        most = sum(times for _, times in self._loop.iterations)
        if self._loop.counter is None:
            return most
        given = np.asarray(typed(operands[self._loop.counter], TensorType((1,), INT64)))
        return min(max(int(given[0]), 0), most)

    def _clear(self, operands: Sequence[Memory], count: int) -> None:
        """Zeroes the sums, and the slices that no trip will write."""
        for number in range(self._loop.inputs + len(self._carried), len(operands)):
            operand = self._loop.operands[number]
            if not operand.rows:
                operands[number].fill(0)
            elif self._loop.counter is not None:
                rows = operands[number].reshape(operand.rows, -1)
                rows[:, self._width_of(number, count) :].fill(0)

    def _width_of(self, number: int, trips: int) -> int:
        """The bytes that the first trips take from each row of an operand."""
        width, widths = 0, self._loop.operands[number].widths
        for (_, times), each in zip(self._loop.iterations, widths, strict=True):
            width += min(trips, times) * each
            trips = max(trips - times, 0)
        return width

    def _batches(self, count: int) -> Iterator[_Batch]:
        batches = []
        for body, (program, times) in enumerate(self._loop.iterations):
            pointers = sum(len(instruction.arguments) for instruction in program.instructions)
            most = 1 if self._scattered else max(MOST_POINTERS // max(pointers, 1), 1)
            trips = range(min(count, times))
            batches += [_Batch(body, trips[at : at + most]) for at in trips[::most]]
            count -= len(trips)
        if self._loop.reverse:
            return (_Batch(body, trips[::-1]) for body, trips in reversed(batches))
        return iter(batches)

    def _run(
        self, batch: _Batch, done: int, operands: Sequence[Memory], memories: Sequence[Memory]
    ) -> None:
        """Runs trips after `done` others, copying scattered slices in and out of their slots."""
        loop, (body, trips) = self._loop, batch
        offsets = self._starts + np.outer(
            np.arange(trips.start, trips.stop, trips.step), self._strides[body]
        )
        earlier = 0  # the trips of the bodies before this one
        for strides, (_, times) in zip(self._strides[:body], loop.iterations, strict=False):
            offsets += strides * times
            earlier += times
        offsets[1 - done % 2 :: 2] += self._swings

        copies = {}
        for number in self._scattered:
            operand, start = loop.operands[number], self._width_of(number, earlier + trips.start)
            part = operands[number].reshape(operand.rows, -1)[
                :, start : start + operand.widths[body]
            ]
            copies[number] = part, self._slot(memories[-1], number, part.size).reshape(part.shape)
        for number, (part, slot) in copies.items():
            if number < loop.inputs:
                slot[...] = part
        instructions = tuple(range(len(loop.iterations[body][0].instructions)))
        self._bodies[body].run_trips(instructions, memories, offsets)
        for number, (part, slot) in copies.items():
            if number >= loop.inputs:
                part[...] = slot

    def _slot(self, scratch: Memory, number: int, size: int) -> Memory:
        return scratch[self._slots[number] : self._slots[number] + size]
