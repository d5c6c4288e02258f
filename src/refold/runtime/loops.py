"""Runs a loop node: its compiled body, pointed at one slice after another."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refold.ir.dtypes import INT64, Array
from refold.ir.types import TensorType
from refold.runtime.device import Launcher
from refold.runtime.program import LoopProgram
from refold.runtime.tensors import Memory, typed

MOST_POINTERS = 8192  # for the trips that a launcher is given at once, so that its tables are small


class _Batch(NamedTuple):
    """Trips of one body, by their numbers in the loop and in the order in which they run."""

    body: int
    trips: range


class LoopLayout:
    """Where each trip of a loop finds its operands. The loop's scratch holds the slots, and then
    the bodies' arena. An operand with no slot (see `LoopOperand.slot_bytes`) is used where it lies.
    """

    def __init__(self, loop: LoopProgram) -> None:
        self.loop, operands = loop, loop.operands
        *self._slots, arena = itertools.accumulate([x.slot_bytes for x in operands], initial=0)
        *self._firsts, self.trips = itertools.accumulate([n for _, n in loop.iterations], initial=0)
        self.scattered = [number for number, x in enumerate(operands) if x.rows > 1 or x.strips]
        carried = [number for number in range(loop.inputs) if operands[number].is_carried]
        self.carried = [(number, loop.inputs + number) for number in carried]  # input and output

        # By home: where it would begin on trip 0 and how far it moves on each, for every body.
        self._origins, self._strides = [], []
        for body, first in enumerate(self._firsts):
            strides = [x.widths[body] if x.rows == 1 and not x.strips else 0 for x in operands]
            origins = [
                self._slots[n] if x.slot_bytes else self.start(n, first) - first * strides[n]
                for n, x in enumerate(operands)
            ]
            self._origins.append(self._by_home(origins, arena))
            self._strides.append(self._by_home(strides))
        swaps = [0] * len(operands)  # how far it moves on every other trip
        for given, made in self.carried:
            swaps[given] = self._slots[made] - self._slots[given]
            swaps[made] = -swaps[given]
        self._swaps = self._by_home(swaps)
        pointers = max(
            sum(len(x.arguments) for x in body.instructions) for body, _ in loop.iterations
        )
        self._at_once = 1 if self.scattered else max(MOST_POINTERS // max(pointers, 1), 1)

    def _by_home(self, numbers: Sequence[int], for_the_arena: int = 0) -> Array:
        found = np.full(len(numbers) + 1, for_the_arena, INT64)
        found[list(self.loop.homes)] = numbers
        return found

    def start(self, number: int, trip: int) -> int:
        """The bytes that all earlier trips take from each row of an operand."""
        operand = self.loop.operands[number]
        bodies = zip(self._firsts, self.loop.iterations, operand.widths, strict=True)
        taken = sum(min(max(trip - first, 0), times) * width for first, (_, times), width in bodies)
        return taken if operand.rows else 0

    def cut(self, number: int, body: int, trip: int) -> tuple[slice, slice]:
        """The bytes of each row that a trip's slice has: where they lie in the operand, and in
        its slot."""
        operand = self.loop.operands[number]
        width = operand.widths[body]
        if operand.strips:
            return operand.strips.inside(trip, width)
        start = self.start(number, trip)
        return slice(start, start + width), slice(0, width)

    def slot(self, scratch: Memory, number: int, size: int) -> Memory:
        return scratch[self._slots[number] : self._slots[number] + size]

    def batches(self, count: int) -> list[_Batch]:
        """Divides the first `count` trips, in the order in which they run."""
        found = []
        for body, (first, stop) in enumerate(itertools.pairwise([*self._firsts, self.trips])):
            trips = range(first, min(stop, count))
            starts = range(0, len(trips), self._at_once)
            found += [_Batch(body, trips[at : at + self._at_once]) for at in starts]
        if self.loop.reverse:
            return [_Batch(body, trips[::-1]) for body, trips in reversed(found)]
        return found

    def offsets(self, batch: _Batch, done: int) -> Array:
        """Where each home begins on each trip of a batch, when `done` others have run."""
        body, trips = batch
        numbers = np.arange(trips.start, trips.stop, trips.step, dtype=INT64)
        offsets: Array = self._origins[body] + numbers[:, None] * self._strides[body]
        offsets[1 - done % 2 :: 2] += self._swaps
        return offsets


@dataclass(frozen=True)
class LoopRunner:
    """The host step that runs a loop."""

    layout: LoopLayout
    bodies: Sequence[Launcher]

    def __call__(self, blocks: Sequence[Memory]) -> None:
        layout, loop, scratch = self.layout, self.layout.loop, blocks[-1]
        operands = [
            layout.slot(scratch, number, x.size) if x.is_history else blocks[number][: x.size]
            for number, x in enumerate(loop.operands)
        ]
        memories = [scratch] * (len(operands) + 1)
        for home, operand, memory in zip(loop.homes, loop.operands, operands, strict=True):
            if not operand.slot_bytes:
                memories[home] = memory
        count, done = self._count(operands), 0
        self._clear(operands, count)
        for given, _ in layout.carried:
            layout.slot(scratch, given, operands[given].size)[...] = operands[given]
        try:
            for batch in layout.batches(count):
                self._run(batch, done, operands, memories)
                done += len(batch.trips)
        finally:  # keeps no arena alive that its owner has outgrown
            for body in self.bodies:
                body.unbind()
        for given, made in layout.carried:
            last = made if done % 2 else given
            operands[made][...] = layout.slot(scratch, last, operands[made].size)

    def _count(self, operands: Sequence[Memory]) -> int:
        """How many trips run."""
        if (counter := self.layout.loop.counter) is None:
            return self.layout.trips
        given = np.asarray(typed(operands[counter], TensorType((1,), INT64)))
        return min(max(int(given[0]), 0), self.layout.trips)

    def _clear(self, operands: Sequence[Memory], count: int) -> None:
        """Zeroes the sums, the histories, and the slices that no trip will write."""
        layout, loop = self.layout, self.layout.loop
        for number in range(loop.inputs + len(layout.carried), len(operands)):
            if not (rows := loop.operands[number].rows):
                operands[number].fill(0)
            elif count < layout.trips:
                operands[number].reshape(rows, -1)[:, layout.start(number, count) :].fill(0)

    def _run(
        self, batch: _Batch, done: int, operands: Sequence[Memory], memories: Sequence[Memory]
    ) -> None:
        """Runs some trips, copying scattered slices in and out of their slots."""
        layout, loop, scratch = self.layout, self.layout.loop, memories[-1]
        memories, offsets, leaving = list(memories), layout.offsets(batch, done), []
        for number in layout.scattered:
            operand, home = loop.operands[number], loop.homes[number]
            width = operand.widths[batch.body]
            in_array, in_slot = layout.cut(number, batch.body, batch.trips.start)
            is_inside = in_slot == slice(0, width)
            if is_inside and operand.rows == 1 and not operand.overwrites:
                memories[home], offsets[0, home] = operands[number], in_array.start
                continue
            part = operands[number].reshape(operand.rows, -1)[:, in_array]
            slot = layout.slot(scratch, number, operand.rows * width).reshape(operand.rows, -1)
            if number >= loop.inputs:
                leaving.append((part, slot[:, in_slot]))
                continue
            if not is_inside:
                slot.fill(0)
            slot[:, in_slot] = part
        instructions = tuple(range(len(loop.iterations[batch.body][0].instructions)))
        self.bodies[batch.body].run_trips(instructions, memories, offsets)
        for part, slot in leaving:
            part[...] = slot
