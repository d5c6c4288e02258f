"""One account of memory for all the calls that share a budget on a device.

A ledger knows two kinds of memory. A *claim* is on arrays that must stay: weights, gradients, and
the inputs and outputs of a call that awaits its backward pass. A *lease* is on an arena. To make
space, the ledger may take an arena's block back; its call then repeats its forward pass.

A recurrent cell has thousands of calls open at once, so the ledger keeps running totals, and what
it does for one call takes no longer for the others.
"""

from __future__ import annotations

import gc
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, TypeAlias
from weakref import WeakValueDictionary, ref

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


class _Share(NamedTuple):
    """The bytes that one lease, or all of them, add to a ledger's totals."""

    fixed: int = 0
    evictable: int = 0
    planned: int = 0

    def exchanged(self, old: _Share, new: _Share) -> _Share:
        return _Share(*[total - was + now for total, was, now in zip(self, old, new, strict=True)])


class Lease:
    """One call's hold on an arena. It ends with `Ledger.end`, or when nothing refers to it."""

    def __init__(self, ledger: Ledger, arena: Arena) -> None:
        self._ledger, self.arena = ledger, arena
        self.is_open = True
        self.is_pinned = False  # its block may not be taken, since the call could not fill it again
        self.executable: Executable | None = None  # what last had space made for it
        self.share = _Share()  # as the ledger last counted it
        self.key = ref(self)

    @property
    def planned_bytes(self) -> int:
        """What the call would keep in its arena if it could."""
        return self.executable.plan.arena_bytes if self.executable else 0

    def measure(self) -> _Share:
        """A replay needs the call's own derived buffers, but not those that others left there."""
        block, derived = self.arena.block.size, self.arena.derived_bytes()
        if self.is_pinned:
            return _Share(max(block, self.planned_bytes) + derived, 0, self.planned_bytes)
        left = self.arena.derived_bytes(apart_from=self.executable)
        return _Share(derived - left, block + left, self.planned_bytes)

    def __del__(self) -> None:
        if self.is_open:
            self._ledger.note_dropped(self)


class _IdleArenas:
    """The arenas that no call holds, grouped by the sizes of their blocks."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._bytes: OrderedDict[Arena, int] = OrderedDict()  # oldest first
        self._by_size: dict[int, dict[Arena, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._bytes)

    def add(self, arena: Arena) -> None:
        self._bytes[arena] = arena.block.size + arena.derived_bytes()
        self._by_size.setdefault(arena.block.size, {})[arena] = None
        self.nbytes += self._bytes[arena]

    def take(self, wanted_bytes: int) -> Arena:
        """Returns the newest of the smallest that are large enough, or else of the largest."""
        best = min(self._by_size, key=lambda size: (size < wanted_bytes, abs(size - wanted_bytes)))
        self._remove(arena := next(reversed(self._by_size[best])))
        return arena

    def drop_oldest(self) -> None:
        self._remove(next(iter(self._bytes)))

    def _remove(self, arena: Arena) -> None:
        self.nbytes -= self._bytes.pop(arena)
        del self._by_size[arena.block.size][arena]
        if not self._by_size[arena.block.size]:
            del self._by_size[arena.block.size]


class Ledger:
    """Without a size it only lends arenas. Given an `only_arena`, it lends that to every call."""

    _shared: ClassVar[WeakValueDictionary[tuple[int, Device], Ledger]] = WeakValueDictionary()

    def __init__(
        self, device: Device, size: float = math.inf, only_arena: Arena | None = None
    ) -> None:
        self.device, self.size, self.has_size = device, size, size < math.inf
        self.dropped_claims: deque[Footprint] = deque()
        self._dropped_leases: deque[tuple[ref[Lease], _Share]] = deque()
        self._orphan: Arena | None = None
        self.most_wanted = 0  # by claims and leases at once, since there last was no lease
        self.has_warned = False  # that a step has taken a budget of its own accord
        self._only_arena = only_arena
        self._lock = threading.RLock()
        self._sizes: dict[int, list[int]] = {}  # by address, with an item for each claim
        self._claimed = 0
        self._idle = _IdleArenas()
        self._lease_count, self._leased = 0, _Share()
        self._evictable: OrderedDict[ref[Lease], None] = OrderedDict()  # by when they last ran

    @classmethod
    def shared(cls, device: Device, size: int) -> Ledger:
        """Returns the ledger of everything in this process that runs under that size."""
        return cls._shared.get((size, device)) or cls._shared.setdefault(
            (size, device), cls(device, size)
        )

    def turn(self) -> AbstractContextManager[Any]:
        """A block in which no other thread runs a step under this size."""
        return self._lock if self.has_size else nullcontext()

    @property
    def open_calls(self) -> int:
        """How many calls hold a lease."""
        with self._lock:
            self._forget_dropped()
            return self._lease_count

    @property
    def reusable_bytes(self) -> int:
        """The size of the arenas that the next call may take over."""
        return self._only_arena.block.size if self._only_arena else self._idle.nbytes

    def note_dropped(self, lease: Lease) -> None:
        """Takes no lock, since the collector may run it anywhere. The sums are done later."""
        self._dropped_leases.append((lease.key, lease.share))
        if not self._idle:  # of calls that never go back, one arena is enough to keep for the next
            self._orphan = lease.arena

    def _forget_dropped(self) -> None:
        self._forget_dropped_claims()
        while self._dropped_leases:
            self._forget_lease(*self._dropped_leases.popleft())
        orphan, self._orphan = self._orphan, None
        if orphan and not (self._idle or self._only_arena):
            self._idle.add(orphan)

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
            self._forget_dropped()
            shared = sum(
                min(size, max(self._sizes[start]))
                for start, size in apart_from.items()
                if start in self._sizes
            )
            return self._claimed - shared + self._leased.fixed - (lease.share.fixed if lease else 0)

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
            self.set_aside(working_bytes)
            return claim

    def set_aside(self, new_bytes: int, arrays: Footprint | None = None) -> None:
        """Frees what it can for arrays that are about to be allocated, beside existing `arrays`."""
        if not self.has_size:
            return
        with self._lock:
            arrays = arrays or {}
            working = new_bytes + sum(arrays.values())
            fixed = self.fixed_bytes(arrays)
            self._note_demand(fixed + working - self.fixed_bytes({}))
            self._shrink(self.size - fixed - working)

    # Arenas

    def lease(self, arena_bytes: int) -> Lease:
        """Lends the idle arena that suits that size best, or else a new one with no block yet."""
        with self._lock:
            if not self.open_calls:
                self.most_wanted = 0
            arena = self._idle.take(arena_bytes) if self._idle else self._only_arena
            lease = Lease(self, arena or Arena(self.device))
            self._lease_count += 1
            self._count(lease)
            return lease

    def end(self, lease: Lease) -> None:
        with self._lock:
            self._forget_dropped()
            self._forget_lease(lease.key, lease.share)
            lease.is_open = False
            if not self._only_arena:
                self._idle.add(lease.arena)

    def drop_idle_arenas(self) -> None:
        with self._lock:
            self._forget_dropped()
            while self._idle:
                self._idle.drop_oldest()

    def pin(self, lease: Lease, is_pinned: bool) -> None:
        """Says whether a lease's block must stay, and counts what its arena holds now."""
        with self._lock:
            lease.is_pinned = is_pinned
            self._count(lease)

    def make_space(self, lease: Lease, executable: Executable, spare_bytes: float) -> None:
        """Frees memory until at most `spare_bytes` that could be freed lie beside a plan's own.

        Idle arenas go first, then the excess of the lease's own, then other leases' blocks.
        """
        arena, needed = lease.arena, executable.plan.arena_bytes
        with self._lock:
            self._forget_dropped()
            lease.executable = executable
            excess = max(arena.block.size - needed, 0) + arena.derived_bytes(apart_from=executable)
            if excess > spare_bytes - self._evictable_bytes(lease):
                arena.trim_to(executable)
                excess = 0
            self._shrink(spare_bytes - excess, lease)
            self._count(lease)
            self._note_demand(0)

    def _count(self, lease: Lease) -> None:
        """Brings the totals up to date with one lease. Without a size they are not needed."""
        if not self.has_size:
            return
        share = lease.measure()
        self._leased, lease.share = self._leased.exchanged(lease.share, share), share
        if share.evictable:
            self._evictable[lease.key] = None
        else:
            self._evictable.pop(lease.key, None)

    def _forget_lease(self, key: ref[Lease], share: _Share) -> None:
        self._lease_count -= 1
        if self.has_size:
            self._leased = self._leased.exchanged(share, _Share())
        if share.evictable:
            self._evictable.pop(key, None)

    def _evictable_bytes(self, apart_from: Lease | None) -> int:
        return self._leased.evictable - (apart_from.share.evictable if apart_from else 0)

    def _shrink(self, most_bytes: float, taker: Lease | None = None) -> None:
        """Leaves at most so many bytes in idle arenas and in blocks that can be filled again."""
        while self._idle and self._idle.nbytes + self._evictable_bytes(taker) > most_bytes:
            self._idle.drop_oldest()
        while self._evictable_bytes(taker) > most_bytes:
            # The oldest call goes back last.
            leases = (key() for key in self._evictable)
            if not (lease := next((x for x in leases if x and x is not taker), None)):
                break
            block = lease.arena.give_up_block()
            if lease.executable:
                lease.arena.trim_to(lease.executable)
            self._count(lease)
            self._evictable.pop(lease.key, None)  # even if something could not be dropped
            if taker and taker.arena.block.size < taker.planned_bytes == block.size:
                taker.arena.adopt(block)  # whose pages the system need not supply again

    def _note_demand(self, working_bytes: int) -> None:
        wanted = self._claimed + self._leased.planned + working_bytes
        self.most_wanted = max(self.most_wanted, wanted)
