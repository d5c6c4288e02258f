"""Runs a step's native kernels as tables that the threads walk, with host steps between."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from refold.codegen.cpu.kernels import LoadedKernel
from refold.ir.types import INT64, UINT8, Array
from refold.plan import Plan
from refold.runtime.cpu.pool import Entry, Table
from refold.runtime.device import HostStep, address
from refold.runtime.frame import Arena, Frame
from refold.runtime.program import Program


class CpuLauncher(Frame):
    def __init__(
        self,
        plan: Plan,
        listing: Program,
        code: Mapping[str, LoadedKernel | HostStep],
        arena: Arena,
    ) -> None:
        super().__init__(plan, listing, code, arena)
        places = [place for call in listing.calls for place in call.arguments]
        self._homes, self._offsets = np.array(places, INT64).reshape(-1, 2).T
        self._pointers = np.zeros(len(places), INT64)
        counts = [len(call.arguments) for call in listing.calls]
        self._first_pointer = list(itertools.accumulate(counts, initial=0))

    def _point_at(self, arrays: Sequence[Array]) -> None:
        starts = np.array([address(array) for array in arrays], INT64)
        np.add(starts[self._homes], self._offsets, out=self._pointers)

    def gather(self, numbers: Sequence[int]) -> list[Table | int]:
        """A table for each stretch of native calls, and the number of each host step between."""
        pieces: list[Table | int] = []
        entries: list[Entry] = []
        pointers = self._pointers.ctypes.data
        for number in numbers:
            call = self.listing.calls[number]
            if isinstance(kernel := self.code[call.key], LoadedKernel):
                arguments = pointers + INT64.itemsize * self._first_pointer[number]
                for function, chunks in zip(kernel.functions, kernel.chunks, strict=True):
                    entries.append(Entry(function, arguments, chunks, call.seconds))
            else:
                pieces += Table(entries, self.listing.threads), number
                entries = []
        return [*pieces, Table(entries, self.listing.threads)] if entries else pieces

    def run_gathered(self, pieces: Sequence[Table | int]) -> None:
        for piece in pieces:
            if isinstance(piece, Table):
                piece.run()
                continue
            call, arrays = self.listing.calls[piece], self._arrays()
            memory = [arrays[home].reshape(-1).view(UINT8)[at:] for home, at in call.arguments]
            self.code[call.key](memory)
