"""Chooses which loop of a nest runs along the lanes of vectors, and how many lanes there are."""

from typing import NamedTuple

from refold.codegen.loop_nest import Loops
from refold.codegen.scalar import Apply, Load, Reduction, Scalar, evaluate, variables_of, walk
from refold.ir.index import Index, Variable
from refold.ir.types import divisors
from refold.target import CpuTarget

FOLD_VECTORS = 4  # independent sums, which hide the latency of an addition
MOST_JAMMED = 8  # vectors of sums, which leaves registers for the data that they share
LONG_BODY = 48  # operations, beyond which one vector at a time fills the processor


class Vectors(NamedTuple):
    """The loop of a nest that runs along vectors, and how many iterations go at once."""

    along: Variable
    lanes: int
    # If set, squares of `lanes` x `lanes` are computed along `along`, transposed in registers,
    # and stored along this loop.
    stored_along: Variable | None = None


def choose_vectors(nest: Loops, target: CpuTarget) -> Vectors | None:
    """Chooses the cheapest loop to vectorize, or None if no loop suits or a reduction has the
    lanes."""
    scalars = list(walk(store.value for store in nest.stores))
    reductions = [scalar for scalar in scalars if isinstance(scalar, Reduction)]
    if any(reduction.in_lanes for reduction in reductions):
        return None
    loads = [scalar.offset for scalar in scalars if isinstance(scalar, Load)]
    stores = [store.offset for store in nest.stores]
    operations = sum(isinstance(scalar, Apply) for scalar in scalars)
    width = min(target.lanes(store.buffer.dtype) for store in nest.stores)
    square = min(width, 8)

    def cost(loop: Variable, offsets: list[Index], lanes: int) -> float:
        """The cost of reaching one element at each offset, with vectors along `loop`."""
        steps = {0: 0.2 / lanes, 1: 1 / lanes, None: 3}
        return sum(steps.get(offset.stride(loop), 1.5) for offset in offsets)

    def divides_into_squares(loop: Variable) -> bool:
        guarded = any(loop in guard.at.variables for guard in nest.guards)
        return loop.extent % square == 0 and not guarded

    options: list[tuple[float, Vectors]] = []
    for loop in reversed(nest.loops):
        limits = [guard.at for guard in nest.guards if loop in guard.at.variables]
        if any(at.stride(loop) != 1 or at.low < 0 for at in limits):
            continue
        lanes = min(width, loop.extent)
        reading = cost(loop, loads, lanes) + operations / (2 * lanes)
        if loop is not nest.loops[-1]:
            reading += 0.25  # the given order suits the cache
        if all(offset.stride(loop) in (0, 1) for offset in loads + stores):
            if reductions:
                vectors = FOLD_VECTORS
            elif operations > LONG_BODY:
                vectors = 1
            else:
                vectors = 2
            lanes = min(vectors * width, loop.extent)
        options.append((reading + cost(loop, stores, min(width, lanes)), Vectors(loop, lanes)))
        for other in nest.loops:
            transposes = other is not loop and all(offset.stride(other) == 1 for offset in stores)
            simple = not reductions and not nest.stores[0].adds
            fits = transposes and divides_into_squares(loop) and divides_into_squares(other)
            if fits and simple and (operations <= LONG_BODY or _varying(nest, loop) <= LONG_BODY):
                options.append((reading + 3 * len(stores) / square, Vectors(loop, square, other)))
    return min(options, key=lambda option: option[0])[1] if options else None


def _varying(nest: Loops, loop: Variable) -> int:
    """Counts the operations that differ along a loop. A weight's scale, for one, does not."""
    varies: dict[Scalar, bool] = {}
    for store in nest.stores:
        evaluate(store.value, varies, lambda x: loop in variables_of(x), lambda _, xs, __: any(xs))
    return sum(isinstance(scalar, Apply) for scalar in varies if varies[scalar])


class Jam(NamedTuple):
    """Unroll-and-jam: `copies` iterations of a loop run side by side, to share their loads."""

    loop: Variable
    copies: int


def choose_jam(nest: Loops, vectors: Vectors | None) -> Jam | None:
    """Chooses a loop to unroll and jam, if the nest is one reduction whose loads that would
    share."""
    reduction, *others = [store.value for store in nest.stores]
    if others or not isinstance(reduction, Reduction) or not (vectors or reduction.in_lanes):
        return None
    along = vectors.along if vectors else reduction.loops[-1]
    loads = [x for x in walk([reduction]) if isinstance(x, Load) and along in x.offset.variables]
    guarded = {variable for guard in nest.guards for variable in guard.at.variables}
    most = MOST_JAMMED if vectors else FOLD_VECTORS - 1  # a sum in lanes has several already
    for loop in reversed(nest.loops):
        copies = max(n for n in divisors(loop.extent) if n <= most)
        free = loop is not along and loop not in guarded and copies > 1
        if free and any(loop not in x.offset.variables for x in loads):
            return Jam(loop, copies)
    return None
