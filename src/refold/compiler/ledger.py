"""One account of memory for all the calls that share a budget on a device.

A ledger knows two kinds of memory. A *claim* is on arrays that must stay: weights, gradients, and
the inputs and outputs of a call that awaits its backward pass. A *lease* is on an arena. To make
space, the ledger may take an arena's block back; its call then repeats its forward pass.
"""

from __future__ import annotations

import gc
import itertools
import math
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

from refold.errors import BudgetError
from refold.runtime.arena import Arena
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.runtime.tensors import Memory, address
from refold.support.text import format_bytes

# The size of each array by its address, so that one which several calls share counts once.
Footprint: TypeAlias = Mapping[int, int]


def footprint(arrays: Iterable[Memory]) -> Footprint:
    return {address(array): array.nbytes for array in arrays}


class Claim:
    """Counts some arrays against a budget for as long as it is referred to."""

    def __init__(self, ledger: Ledger, arrays: Footprint) -> None:
        self._ledger, self._arrays = ledger, arrays

    def __del__(self) -> None:
        # The collector may run this anywhere, so the ledger does the sums later, under its lock.
        self._ledger.dropped_claims.append(self._arrays)


class Lease:
    """One call's hold on an arena. It ends with `Ledger.end`, or when nothing refers to it."""

    def __init__(self, ledger: Ledger, arena: Arena) -> None:
        self._ledger, self.arena = ledger, arena
        self.is_open = True
        self.is_pinned = False  # its block may not be taken, since the call could not fill it again
        self.planned_bytes = 0  # what the call would keep in its arena if it could

    def __del__(self) -> None:
        # Of calls that never go back, one arena is enough to keep for the next.
        if self.is_open and not self._ledger.idle_arenas:
            self._ledger.idle_arenas.append(self.arena)


class Ledger:
    """Without a size it only lends arenas. Given an `only_arena`, it lends that to every call."""

    _shared: ClassVar[WeakValueDictionary[tuple[int, Device], Ledger]] = WeakValueDictionary()

    def __init__(
        self, device: Device, size: float = math.inf, only_arena: Arena | None = None
    ) -> None:
        self.device, self.size, self.has_size = device, size, size < math.inf
        self.idle_arenas: list[Arena] = []
        self.dropped_claims: deque[Footprint] = deque()
        self.most_wanted = 0  # by claims and leases at once, since there last was no lease
        self._only_arena = only_arena
        self._lock = threading.RLock()
        self._sizes: dict[int, list[int]] = {}  # by address, with an item for each claim
        self._claimed = 0
        self._leases: WeakValueDictionary[int, Lease] = WeakValueDictionary()  # oldest first
        self._numbers = itertools.count()

    @classmethod
    def shared(cls, device: Device, size: int) -> Ledger:
        """Returns the ledger of everything in this process that runs under that size."""
        return cls._shared.get((size, device)) or cls._shared.setdefault(
            (size, device), cls(device, size)
        )

    def turn(self) -> AbstractContextManager[Any]:
        """A block in which no other thread runs a step under this size."""
        return self._lock if self.has_size else nullcontext()

    # Arrays

    def claim(self, arrays: Footprint) -> Claim:
        with self._lock:
            self._forget_dropped_claims()
            for start, size in arrays.items():
                sizes = self._sizes.setdefault(start, [])
                self._claimed += max(size - max(sizes, default=0), 0)
                sizes.append(size)
            return Claim(self, arrays)

    def _forget_dropped_claims(self) -> None:
        while self.dropped_claims:
            for start, size in self.dropped_claims.popleft().items():
                sizes = self._sizes[start]
                sizes.remove(size)
                self._claimed -= max(size - max(sizes, default=0), 0)
                if not sizes:
                    del self._sizes[start]

    def fixed_bytes(self, apart_from: Footprint, lease: Lease | None = None) -> int:
        """Returns the memory that cannot be freed, apart from some arrays and one lease's arena."""
        with self._lock:
            self._forget_dropped_claims()
            shared = sum(
                min(size, max(self._sizes[start]))
                for start, size in apart_from.items()
                if start in self._sizes
            )
            others = [other for other in self._leases.values() if other is not lease]
            pinned = sum(other.arena.block.size for other in others if other.is_pinned)
            copies = sum(other.arena.derived_bytes() for other in others)
            return self._claimed - shared + pinned + copies

    def admit(self, arrays: Footprint, working_bytes: int, what: str) -> Claim:
        """Claims arrays for work that has no plan, and frees `working_bytes` beside them.

        Raises BudgetError, whose message says that `what` takes too much.
        """
        with self._lock:
            claim = self.claim(arrays)
            if self.fixed_bytes({}) + working_bytes > self.size:
                gc.collect()  # a dead cycle may hold claims
            if (needed := self.fixed_bytes({}) + working_bytes) > self.size:
                del claim  # which the error's traceback would keep
                raise BudgetError(
                    f"the budget is {format_bytes(int(self.size))}, but {format_bytes(needed)} are "
                    f"needed so far for {what}",
                    needed,
                )
            self._note_demand(working_bytes)
            self._shrink(self.size - needed)
            return claim

    # Arenas

    def lease(self, arena_bytes: int) -> Lease:
        """Lends the idle arena that suits that size best, or else a new one with no block yet."""
        with self._lock:
            if not self._leases:
                self.most_wanted = 0
            if self._only_arena or not self.idle_arenas:
                arena = self._only_arena or Arena(self.device)
            else:
                arena = min(reversed(self.idle_arenas), key=lambda x: _misfit(x, arena_bytes))
                self.idle_arenas.remove(arena)
            lease = self._leases[next(self._numbers)] = Lease(self, arena)
            return lease

    def end(self, lease: Lease) -> None:
        with self._lock:
            number = next(number for number, x in self._leases.items() if x is lease)
            del self._leases[number]
            lease.is_open = False
            self.idle_arenas.append(lease.arena)

    def make_space(self, lease: Lease, executable: Executable, spare_bytes: float) -> None:
        """Frees memory until at most `spare_bytes` that could be freed lie beside a plan's own.

        Idle arenas go first, then the excess of the lease's own, then other leases' blocks.
        """
        arena, needed = lease.arena, executable.plan.arena_bytes
        with self._lock:
            lease.planned_bytes = needed
            self._note_demand(0)
            excess = max(arena.block.size - needed, 0) + arena.derived_bytes(apart_from=executable)
            if excess > spare_bytes - self._evictable_bytes(lease):
                arena.trim_to(executable)
                excess = 0
            self._shrink(spare_bytes - excess, lease)

    def _evictable_bytes(self, apart_from: Lease | None) -> int:
        return sum(lease.arena.block.size for lease in self._evictable(apart_from))

    def _evictable(self, apart_from: Lease | None) -> list[Lease]:
        return [x for x in self._leases.values() if x is not apart_from and not x.is_pinned]

    def _shrink(self, most_bytes: float, taker: Lease | None = None) -> None:
        """Leaves at most so many bytes in idle arenas and in blocks that can be filled again."""
        idle = [arena.block.size + arena.derived_bytes() for arena in self.idle_arenas]
        held = sum(idle) + self._evictable_bytes(taker)
        while held > most_bytes and idle:
            held -= idle.pop(0)
            del self.idle_arenas[0]
        for lease in self._evictable(taker):  # the oldest call goes back last
            if held <= most_bytes:
                break
            block = lease.arena.give_up_block()
            held -= block.size
            if taker and taker.arena.block.size < taker.planned_bytes == block.size:
                taker.arena.adopt(block)  # whose pages the system need not supply again

    def _note_demand(self, working_bytes: int) -> None:
        arenas = sum(lease.planned_bytes for lease in self._leases.values())
        self.most_wanted = max(self.most_wanted, self._claimed + arenas + working_bytes)


def _misfit(arena: Arena, size: int) -> tuple[bool, int]:
    """Orders arenas: the smallest that is large enough, or else the largest."""
    return arena.block.size < size, abs(arena.block.size - size)
