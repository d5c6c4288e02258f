"""Runs a program's native kernels as tables that the threads walk, with host steps between."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from refold.ir.dtypes import INT64, UINT8, Array
from refold.runtime.cpu.library import LoadedKernel
from refold.runtime.cpu.pool import PhaseRow, Table
from refold.runtime.device import HostStep, Launcher, Linked
from refold.runtime.program import Instruction, Program
from refold.runtime.tensors import Memory, address

Pieces = Sequence[Table | Instruction]


def link(program: Program, kernels: Mapping[str, LoadedKernel]) -> Linked:
    """Prepares a program for the CPU.

    Tables name arguments by their place in one array of pointers, which each launcher fills.
    """
    instructions = program.instructions
    places = np.array([x for each in instructions for x in each.arguments], INT64).reshape(-1, 2)
    firsts = list(itertools.accumulate([len(x.arguments) for x in instructions], initial=0))

    @lru_cache(maxsize=16)
    def pieces(numbers: tuple[int, ...], trips: int) -> Pieces:
        """Joins each run of native kernels into a table, and leaves the host's instructions."""
        found: list[Table | Instruction] = []
        for native, group in itertools.groupby(numbers, lambda n: instructions[n].key in kernels):
            if not native:
                found += [instructions[number] for number in group]
                continue
            rows = [
                PhaseRow(
                    closure, firsts[number] * INT64.itemsize, chunks, instructions[number].seconds
                )
                for number in group
                for closure, chunks in kernels[instructions[number].key].phases
            ]
            found.append(Table(rows, program.threads, trips, firsts[-1] * INT64.itemsize))
        return found

    return partial(CpuLauncher, places.T.copy(), pieces)


class CpuLauncher(Launcher):
    def __init__(
        self,
        places: Memory,
        pieces: Callable[[tuple[int, ...], int], Pieces],
        steps: Mapping[str, HostStep],
    ) -> None:
        self._homes, self._offsets = places[0], places[1]  # of every argument of every instruction
        self._pieces = pieces
        self._steps = steps
        self._pointers = np.zeros(len(self._homes), INT64)
        self._first_pointer = address(self._pointers)

    def point_at(self, memories: Sequence[Memory]) -> None:
        super().point_at(memories)
        starts = np.array([address(memory) for memory in memories], INT64)
        np.add(starts[self._homes], self._offsets, out=self._pointers)

    def sequence(self, numbers: tuple[int, ...]) -> Callable[[], None]:
        return partial(self._run, self._pieces(numbers, 1))

    def run_trips(
        self, numbers: tuple[int, ...], memories: Sequence[Memory], offsets: Array
    ) -> None:
        """Without host steps, all the trips are one table, and each has its own pointers."""
        if self._steps:
            super().run_trips(numbers, memories, offsets)
            return
        starts = offsets + [address(memory) for memory in memories]
        pointers = np.ascontiguousarray(starts.take(self._homes, axis=1) + self._offsets)
        for table in self._pieces(numbers, len(offsets)):
            assert isinstance(table, Table)
            table.run(address(pointers))

    def _run(self, pieces: Pieces) -> None:
        for piece in pieces:
            if isinstance(piece, Table):
                piece.run(self._first_pointer)
            else:
                blocks = [
                    self.memories[home].reshape(-1).view(UINT8)[at:] for home, at in piece.arguments
                ]
                self._steps[piece.key](blocks)
