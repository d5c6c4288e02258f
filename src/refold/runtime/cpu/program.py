"""A planned step, ready to run on the caller's arrays."""

import itertools
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np

from refold.errors import Error
from refold.ir.types import INT64, UINT8, Array
from refold.memory import ALIGNMENT
from refold.plan import Plan, format_bytes
from refold.runtime.cpu.kernels import LoadedKernel
from refold.runtime.cpu.listing import Derived, Listing, Role
from refold.runtime.cpu.pool import Entry, Table

# Given the bytes from each of its arguments' addresses on, a host step does its work.
HostStep = Callable[[Sequence[Array]], None]
Code = LoadedKernel | HostStep


class Tensor(Protocol):
    """A caller's array."""

    @property
    def _array(self) -> Array:
        """Its memory: C-contiguous, aligned to its element type, and never reallocated."""

    @property
    def _version(self) -> int | None:
        """Changes whenever it is written; None if writes cannot be seen."""


@dataclass(frozen=True)
class PlainTensor:
    _array: Array
    _version: int | None = None


def allocate(size: int) -> Array:
    try:
        block = np.empty(size + ALIGNMENT, UINT8)
    except (MemoryError, ValueError):
        raise Error(
            f"cannot allocate {format_bytes(size)}; set a budget with refold.options(memory=...)"
        ) from None
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


class Arena:
    """The block that programs share. It grows to the largest that has run, losing its contents."""

    def __init__(self) -> None:
        self.adopt(allocate(0))
        self._derived: WeakValueDictionary[tuple[int, str], Array] = WeakValueDictionary()

    def derived(self, source: Array, how: Derived) -> Array:
        """Programs that derive the same from the same share it."""
        return self._derived.setdefault((source.ctypes.data, how.recipe), allocate(how.size))

    def adopt(self, block: Array) -> None:
        self.block, self.address = block, block.ctypes.data

    def reserve(self, size: int) -> None:
        if size > self.block.size:
            self.adopt(allocate(0))  # the old block goes first
            self.adopt(allocate(size))


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrived: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: arrived.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, arrived[0])


class Program:
    def __init__(
        self, plan: Plan, listing: Listing, code: Mapping[str, Code], arena: Arena
    ) -> None:
        self.plan, self._listing, self._code, self._arena = plan, listing, code, arena
        self._derived: list[Array] = []
        places = [place for call in listing.calls for place in call.arguments]
        self._homes, self._offsets = np.array(places, INT64).reshape(-1, 2).T
        self._pointers = np.zeros(len(places), INT64)
        counts = [len(call.arguments) for call in listing.calls]
        self._first_pointer = list(itertools.accumulate(counts, initial=0))
        sources = {derived.source for derived in listing.derived}
        self._preparations = [  # (one of the caller's arrays, a call that packs it)
            (home, number)
            for number, call in enumerate(listing.calls)
            for home, _ in call.arguments
            if call.role == Role.PREPARE and home in sources
        ]
        self._pieces: dict[tuple[Role, ...], tuple[list[Table | int], list[Table | int]]] = {}
        self.bind(())

    def bind(self, tensors: Sequence[Tensor]) -> None:
        """Points it at the caller's arrays, in the order of `Step.arrays`. Cheap."""
        self._tensors = list(tensors)
        self._arena_address: int | None = None  # as the pointers have it
        self._prepared: list[int | None] = [None] * len(self._preparations)  # versions seen

    def forward(self, update_states: bool = True) -> None:
        """Writes the outputs, and leaves in the arena what one `backward` needs."""
        self._run((Role.FORWARD, Role.UPDATE) if update_states else (Role.FORWARD,))

    def backward(self) -> None:
        """Writes the gradients, using up what `forward` left in the arena."""
        self._run((Role.BACKWARD, Role.COMMIT))

    def run(self) -> None:
        """The whole step. A joint step can run in no other way."""
        self._run((Role.FORWARD, Role.UPDATE, Role.BACKWARD, Role.COMMIT))

    def _run(self, roles: tuple[Role, ...]) -> None:
        arena = self._arena
        if self._arena_address != arena.address or arena.block.size < self._listing.arena_bytes:
            self._point_at_arrays()
        if self._preparations:
            self._prepare()
        if roles not in self._pieces:
            chosen = [i for i, call in enumerate(self._listing.calls) if call.role in roles]
            commits = (
                n for n, i in enumerate(chosen) if self._listing.calls[i].role == Role.COMMIT
            )
            first = next(commits, len(chosen))
            self._pieces[roles] = self._tabulate(chosen[:first]), self._tabulate(chosen[first:])
        free, binding = self._pieces[roles]
        self._run_pieces(free)
        if binding:
            with _interrupts_deferred():  # half an update would leave the weights unusable
                self._run_pieces(binding)

    def _arrays(self) -> list[Array]:
        return [*[tensor._array for tensor in self._tensors], *self._derived, self._arena.block]

    def _point_at_arrays(self) -> None:
        arena, tensors = self._arena, self._tensors
        arena.reserve(self._listing.arena_bytes)
        self._derived = [arena.derived(tensors[x.source]._array, x) for x in self._listing.derived]
        starts = np.array([array.ctypes.data for array in self._arrays()], INT64)
        np.add(starts[self._homes], self._offsets, out=self._pointers)
        self._arena_address = self._arena.address

    def _prepare(self) -> None:
        versions = [self._tensors[home]._version for home, _ in self._preparations]
        if versions != self._prepared or None in versions:
            changes = zip(self._preparations, versions, self._prepared, strict=True)
            stale = {call for (_, call), new, old in changes if new is None or new != old}
            self._run_pieces(self._tabulate(sorted(stale)))
            self._prepared = versions

    def _tabulate(self, numbers: Sequence[int]) -> list[Table | int]:
        """A table for each stretch of native calls, and the number of each host step between."""
        pieces: list[Table | int] = []
        entries: list[Entry] = []
        pointers = self._pointers.ctypes.data
        for number in numbers:
            call = self._listing.calls[number]
            if isinstance(kernel := self._code[call.key], LoadedKernel):
                arguments = pointers + INT64.itemsize * self._first_pointer[number]
                for function, chunks in zip(kernel.functions, kernel.chunks, strict=True):
                    entries.append(Entry(function, arguments, chunks, call.seconds))
            else:
                pieces += Table(entries, self._listing.threads), number
                entries = []
        return [*pieces, Table(entries, self._listing.threads)] if entries else pieces

    def _run_pieces(self, pieces: list[Table | int]) -> None:
        for piece in pieces:
            if isinstance(piece, Table):
                piece.run()
                continue
            call, arrays = self._listing.calls[piece], self._arrays()
            step = self._code[call.key]
            assert not isinstance(step, LoadedKernel)
            step([arrays[home].reshape(-1).view(UINT8)[offset:] for home, offset in call.arguments])
