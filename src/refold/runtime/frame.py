"""A planned step, ready to run on the caller's arrays."""

import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary

from refold.plan import Plan
from refold.runtime.device import Device, Memory, address
from refold.runtime.program import DerivedBuffer, Program, Section


class Tensor(Protocol):
    """A caller's array."""

    @property
    def _array(self) -> Memory:
        """Its memory: C-contiguous, aligned to its element type, and never reallocated."""

    @property
    def _version(self) -> int | None:
        """Changes whenever it is written; None if writes cannot be seen."""


@dataclass(frozen=True)
class PlainTensor:
    _array: Memory
    _version: int | None = None


class Arena:
    """The block that programs share. It grows to the largest that has run, losing its contents."""

    def __init__(self, runtime: Device) -> None:
        self.runtime = runtime
        self.programs: WeakSet[Frame] = WeakSet()
        self._derived: WeakValueDictionary[tuple[int, str], Memory] = WeakValueDictionary()
        self.empty()

    def derived(self, source: Memory, how: DerivedBuffer) -> Memory:
        """Programs that derive the same from the same share it."""
        key = address(source), how.recipe
        if (array := self._derived.get(key)) is None:
            array = self._derived[key] = self.runtime.allocate(how.size)
        return array

    def adopt(self, block: Memory) -> None:
        self.block = block
        for program in self.programs:
            program.let_go()

    def empty(self) -> None:
        self.adopt(self.runtime.allocate(0))

    def reserve(self, size: int) -> None:
        if size > self.block.size:
            self.empty()  # the old block goes first
            self.adopt(self.runtime.allocate(size))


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


class Frame(ABC):
    """Decides which calls run. A runtime's subclass makes them."""

    def __init__(self, plan: Plan, listing: Program, code: Mapping[str, Any], arena: Arena) -> None:
        self.plan, self.listing, self.code, self.arena = plan, listing, code, arena
        self._derived: list[Memory] = []
        sources = {derived.source for derived in listing.derived}
        self._preparations = [  # (one of the caller's arrays, a call that packs it)
            (home, number)
            for number, call in enumerate(listing.calls)
            for home, _ in call.arguments
            if call.role == Section.PREPARE and home in sources
        ]
        self._gathered: dict[tuple[Section, ...], tuple[Sequence[Any], Sequence[Any]]] = {}
        self._tensors: list[Tensor] = []
        self._prepared: list[int | None] = []  # the versions that were packed
        self._points = False
        arena.programs.add(self)

    @abstractmethod
    def gather(self, numbers: Sequence[int]) -> Sequence[Any]:
        """Those calls, in the form that is quickest to run again and again."""

    @abstractmethod
    def run_gathered(self, pieces: Sequence[Any]) -> None: ...

    @abstractmethod
    def _point_at(self, arrays: Sequence[Any]) -> None:
        """Takes the arrays that the listing's numbers stand for."""

    def bind(self, tensors: Sequence[Tensor]) -> None:
        """Points it at the caller's arrays, in the order of `Step.arrays`. Cheap."""
        self._tensors, self._points = list(tensors), False
        self._prepared = [None] * len(self._preparations)
        if not tensors:
            self.let_go()

    def let_go(self) -> None:
        """Of the memory that it points at, which may then be freed."""
        self._points = False

    def forward(self, update_states: bool = True) -> None:
        """Writes the outputs, and leaves in the arena what one `backward` needs."""
        self._run((Section.FORWARD, Section.UPDATE) if update_states else (Section.FORWARD,))

    def backward(self) -> None:
        """Writes the gradients, using up what `forward` left in the arena."""
        self._run((Section.BACKWARD, Section.COMMIT))

    def run(self) -> None:
        """The whole step. A joint step can run in no other way."""
        self._run((Section.FORWARD, Section.UPDATE, Section.BACKWARD, Section.COMMIT))

    def _run(self, roles: tuple[Section, ...]) -> None:
        if not self._points:
            self._find_arrays()
        if self._preparations:
            self._prepare()
        if roles not in self._gathered:
            calls = self.listing.calls
            chosen = [i for i, call in enumerate(calls) if call.role in roles]
            commits = (n for n, i in enumerate(chosen) if calls[i].role == Section.COMMIT)
            first = next(commits, len(chosen))
            self._gathered[roles] = self.gather(chosen[:first]), self.gather(chosen[first:])
        free, lasting = self._gathered[roles]
        self.run_gathered(free)
        if lasting:
            with _interrupts_deferred():  # half an update would leave the weights unusable
                self.run_gathered(lasting)

    def _arrays(self) -> list[Any]:
        return [*[tensor._array for tensor in self._tensors], *self._derived, self.arena.block]

    def _find_arrays(self) -> None:
        arena, tensors = self.arena, self._tensors
        arena.reserve(self.listing.arena_bytes)
        self._derived = [arena.derived(tensors[x.source]._array, x) for x in self.listing.derived]
        self._point_at(self._arrays())
        self._points = True

    def _prepare(self) -> None:
        versions = [self._tensors[home]._version for home, _ in self._preparations]
        if versions != self._prepared or None in versions:
            changes = zip(self._preparations, versions, self._prepared, strict=True)
            stale = {call for (_, call), new, old in changes if new is None or new != old}
            self.run_gathered(self.gather(sorted(stale)))
            self._prepared = versions
