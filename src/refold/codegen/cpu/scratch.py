"""Arrays in a kernel's scratch, and the loops and branches that work on them."""

import math
from collections.abc import Callable, Sequence

from refold.codegen.cpu.tiles import Matrix
from refold.codegen.loop_nest import Counters, LoopNest, SerialLoop, Statement, Store
from refold.codegen.scalar import Immediate, Load, MemRef, Reduction, Scalar, holds, load
from refold.ir.dtypes import DType
from refold.ir.index import ZERO, Guard, Index, Variable, flatten, undecided
from refold.ir.types import Shape

ALWAYS, NEVER = Guard(ZERO, 1), Guard(ZERO + 1, 1)
Allocate = Callable[[DType, int], MemRef]  # `Kernel.private` or `Kernel.shared`

_IDENTITIES = {"add": 0, "maximum": -math.inf, "larger": -math.inf}


class Scratch:
    """A row-major array in a kernel's scratch."""

    def __init__(self, memory: MemRef, shape: Shape) -> None:
        self.memory, self.shape = memory, shape

    @staticmethod
    def new(allocate: Allocate, dtype: DType, *shape: int) -> "Scratch":
        return Scratch(allocate(dtype, math.prod(shape)), shape)

    def __getitem__(self, place: tuple[Index, ...]) -> Load:
        return load(self.memory, flatten(place, self.shape))

    def set(self, place: tuple[Index, ...], value: Scalar | float) -> Store:
        value = value if isinstance(value, Scalar) else Immediate(value, self.memory.dtype)
        return Store(self.memory, flatten(place, self.shape), value)

    def matrix(self, *outer: Index, transposed: bool = False) -> Matrix:
        """Views the last two axes as a matrix."""
        strides = (1, self.shape[-1]) if transposed else (self.shape[-1], 1)
        return Matrix(self.memory, flatten((*outer, ZERO, ZERO), self.shape), *strides)


def for_each(
    shape: Shape, stores: Callable[..., Sequence[Store]], *limits: Callable[..., Guard]
) -> LoopNest:
    """Loops over a shape. `stores`, and each limit, take an index for each axis."""

    def nest(counters: Counters) -> Sequence[Store]:
        place = [counters.count(f"axis{axis}", size) for axis, size in enumerate(shape)]
        counters.guards += [limit(*place) for limit in limits]
        return stores(*place)

    return LoopNest(nest)


def filled(array: Scratch, value: float) -> LoopNest:
    return for_each(array.shape, lambda *place: [array.set(place, value)])


def reduction(
    function: str, shape: Shape, term: Callable[..., Scalar], in_lanes: bool = False
) -> Reduction:
    """Reduces the floats that `term` gives for each index of a shape."""
    loops = tuple(Variable(f"reduced{axis}", size) for axis, size in enumerate(shape))
    found = term(*[loop.index for loop in loops])
    start = Immediate(_IDENTITIES[function], found.dtype)
    return Reduction(function, start, loops, (found,), in_lanes, found.dtype)


def repeated(loop: Variable, body: Sequence[Statement], *guards: Guard) -> SerialLoop:
    """Runs `body` for each value of `loop` at which the guards hold."""
    return SerialLoop((loop,), tuple(body), undecided(guards))


def when(condition: Scalar, body: Sequence[Statement]) -> SerialLoop:
    """Runs `body` only if a condition on the data holds."""
    return SerialLoop((), tuple(body), (holds(condition),))
