"""The statements of a kernel, and how a loop nest is built."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from refold.codegen.scalar import MemRef, Reduction, Scalar, Space, atoms, holds, variables_of, walk
from refold.ir.dtypes import DType
from refold.ir.index import FloorDivision, Guard, Index, Variable, flatten, undecided

CACHE_LINE = 64


class Statement:
    """A part of a phase's body. A code generator may add kinds of its own."""


@dataclass(frozen=True)
class Store:
    """Writes a value to an element of a buffer, or adds it to that element."""

    buffer: MemRef
    offset: Index
    value: Scalar
    adds: bool = False
    in_order: tuple[Variable, ...] = ()  # the loops along which its additions keep their order


@dataclass(frozen=True)
class LoopNest(Statement):
    """Loops that are yet to be built, since planning needs only a kernel's scratch and cost."""

    stores: Callable[[Counters], Sequence[Store]]
    ahead: int = 0  # a hint: fetch what the outermost loop will read so many iterations later

    def build(self) -> Loops:
        """Calls `stores` until the loops that it counts with need no more splitting."""
        counters = Counters()
        while True:
            counters.guards, counters.skips = [], []
            loops = counters.loops(self.stores(counters))
            if not counters.refine(loops):
                return counters.skipping(loops)


@dataclass(frozen=True)
class Loops:
    """At each point of `loops` where the guards hold, computes every value, then stores them.
    The points may be visited in any order, except as an adding store demands. If one value
    is a reduction, all are, over the same loops."""

    loops: tuple[Variable, ...]
    stores: tuple[Store, ...]
    guards: tuple[Guard, ...]


@dataclass(frozen=True)
class SerialLoop(Statement):
    """Runs `body` in turn at each point of `loops` where the guards hold."""

    loops: tuple[Variable, ...]
    body: tuple[Statement, ...]
    guards: tuple[Guard, ...] = ()


@dataclass(frozen=True)
class Phase:
    """Each point of `grid` is a chunk that any thread may run. Phases run one after another."""

    grid: tuple[Variable, ...]
    body: tuple[Statement, ...]
    private_bytes: int
    work: int  # elements that its longest statement visits in all, if that is known

    @property
    def chunks(self) -> int:
        return math.prod(variable.extent for variable in self.grid)


@dataclass
class Kernel:
    """The phases of one kernel, and the layout of its scratch.

    The arguments are the inputs, the outputs and then the scratch, which holds the shared bytes
    followed by each thread's private ones.
    """

    arguments: int
    phases: list[Phase] = field(default_factory=list)
    shared_bytes: int = 0
    multiply_adds: int = 0  # that its contractions take, by the method chosen
    _private_in_phase: int = 0

    def shared(self, dtype: DType, size: int) -> MemRef:
        """Allocates a buffer that all threads and all phases see."""
        buffer = MemRef(Space.SHARED, self.shared_bytes, dtype, size)
        self.shared_bytes += _padded_bytes(buffer)
        return buffer

    def private(self, dtype: DType, size: int) -> MemRef:
        """Allocates a buffer for each thread, in the phase that is being built."""
        buffer = MemRef(Space.PRIVATE, self._private_in_phase, dtype, size)
        self._private_in_phase += _padded_bytes(buffer)
        return buffer

    def add_phase(self, grid: Iterable[Variable], body: Iterable[Statement], work: int = 0) -> None:
        self.phases.append(Phase(tuple(grid), tuple(body), self._private_in_phase, work))
        self._private_in_phase = 0

    @property
    def private_bytes(self) -> int:
        return max([phase.private_bytes for phase in self.phases], default=0)

    def scratch_bytes(self, threads: int) -> int:
        return self.shared_bytes + threads * self.private_bytes


def _padded_bytes(buffer: MemRef) -> int:
    """A buffer's size in bytes, rounded up to a cache line."""
    return -(-buffer.size * buffer.dtype.itemsize // CACHE_LINE) * CACHE_LINE


class Counters:
    """The loops of a nest in the making. A counter begins as one loop, and is split into
    several where that cancels a division: counting to 12 as 3 x 4 turns i // 4 into a variable."""

    def __init__(self) -> None:
        self._digits: dict[str, list[Variable]] = {}
        self._outer: list[str] = []
        self.guards: list[Guard] = []
        self.skips: list[Scalar] = []  # where one of these is false, the stores may be left out

    def count(self, name: str, extent: int) -> Index:
        """Adds a loop to the nest, inside those named before it, and returns its counter."""
        if name not in self._outer:
            self._outer.append(name)
        return self.reduction_over(name, extent)[0]

    def reduction_over(self, name: str, extent: int) -> tuple[Index, list[Variable]]:
        """Returns a counter and its loops, which the caller runs: they are not added to the
        nest."""
        digits = self._digits.setdefault(name, [Variable(name, extent)] if extent > 1 else [])
        return flatten([d.index for d in digits], tuple(d.extent for d in digits)), digits

    def loops(self, stores: Sequence[Store]) -> Loops:
        loops = tuple(digit for name in self._outer for digit in self._digits[name])
        return Loops(loops, tuple(stores), undecided(self.guards))

    def skipping(self, nest: Loops) -> Loops:
        """Adds a guard for each of the `skips` that leaves the innermost loop free for vectors."""
        in_lanes = any(isinstance(x.value, Reduction) and x.value.in_lanes for x in nest.stores)
        innermost = set() if in_lanes else set(nest.loops[-1:])
        usable = [skip for skip in self.skips if innermost.isdisjoint(variables_of(skip))]
        guards = [holds(skip, f"skip{number}") for number, skip in enumerate(usable)]
        return replace(nest, guards=(*nest.guards, *guards))

    def refine(self, nest: Loops) -> bool:
        """Splits the counters that the nest divides; False if there are none."""
        indices = [store.offset for store in nest.stores] + [guard.at for guard in nest.guards]
        scalars = walk([*self.skips, *[store.value for store in nest.stores]])
        indices += [index for scalar in scalars for index in scalar.indices]
        divisions = {
            a for index in set(indices) for a in atoms(index) if isinstance(a, FloorDivision)
        }
        refined = False
        for division in sorted(divisions, key=lambda d: (d.divisor, d.text)):
            for digits in self._digits.values():
                for place, digit in enumerate(digits):
                    if inner := _inner_extent(digit, division):
                        outer = Variable(digit.name + "h", digit.extent // inner)
                        digits[place : place + 1] = outer, Variable(digit.name + "l", inner)
                        refined = True
                        break
        return refined


def _inner_extent(digit: Variable, division: FloorDivision) -> int | None:
    """The extent of an inner loop to split from `digit` that simplifies the division, if any
    does."""
    step = division.dividend.terms.get(digit, 0)
    if step <= 0 or division.divisor % step:
        return None
    period = division.divisor // step
    inner = math.gcd(period, digit.extent)
    return inner if 1 < inner < digit.extent and (inner == period or inner >= 8) else None
