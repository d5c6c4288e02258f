"""Follows a value back through views and elementwise primitives to the buffers it comes from."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from refold.codegen.functions import OWN_FUNCTIONS
from refold.codegen.scalar import (
    Immediate,
    Inside,
    Load,
    Lookup,
    MemRef,
    Position,
    Scalar,
    apply,
    convert,
    fma,
    load,
    reinterpret,
    select,
)
from refold.ir.contractions import LowRankMatMul
from refold.ir.dtypes import FLOAT32, UINT64, DType, saturated, truncation_type, widened
from refold.ir.elementwise import Cast, Copy, Elementwise, Reinterpret
from refold.ir.graph import Value
from refold.ir.index import ZERO, Access, Guard, Index, flatten, undecided
from refold.ir.indexing import Gather
from refold.ir.masked import Merge
from refold.ir.types import Shape
from refold.ir.views import Decode, Fill, Iota, View, Widen
from refold.ir.windows import Col2Im

SHORTEST_RUN = 16  # of weights that share a scale

Place = tuple[Index, ...]  # an element's position: one index for each axis
Guards = tuple[Guard, ...]


class BufferMap(NamedTuple):
    """Where a stored value lies in a buffer.

    An element's offset is its row-major number less `start`. If the buffer holds one tile of the
    value, `start` is the number of the tile's first element. If the value is a piece of a
    concatenation, elements are numbered in `within`, the shape of the whole, and the piece begins
    at offset `-start`.
    """

    buffer: MemRef
    start: Index = ZERO
    within: Shape | None = None

    def offset(self, position: Place, shape: Shape) -> Index:
        return flatten(position, self.within or shape) - self.start


class Reader:
    """Builds the expressions for single elements of values, and shares those that repeat."""

    def __init__(self, storage: Mapping[Value, BufferMap]) -> None:
        self.storage = storage
        # Set by the caller: what `read` gives for these values, whatever position is asked for.
        self.at_hand: dict[Value, Scalar] = {}
        self._read: dict[tuple[Value, Place, Guards], Scalar] = {}
        self._expanded: dict[Value, Value] = {}

    def read(self, value: Value, position: Place, guards: Guards = ()) -> Scalar:
        """Loads one element if the value is stored, and otherwise computes it.

        Where a guard fails, no memory is read and the result is unspecified.
        """
        if value in self.at_hand:
            return self.at_hand[value]
        key = (value, position, guards)
        if key not in self._read:
            if value in self.storage:
                stored = self.storage[value]
                self._read[key] = load(stored.buffer, stored.offset(position, value.shape), guards)
            else:
                self._read[key] = self.compute(value, position, guards)
        return self._read[key]

    def read_or(self, outside: float, value: Value, source: Access, guards: Guards = ()) -> Scalar:
        """The element at `source`, or the number `outside` where one of the source's guards fails.
        Where one of `guards` fails the result is unspecified, as in `read`."""
        source_guards = undecided(source.guards)
        if any(guard.never for guard in source_guards):
            return Immediate(outside, value.dtype)
        element = self.read(value, source.position, undecided(guards + source_guards))
        if not source_guards or (outside == 0 and isinstance(element, Load)):
            return element  # no guard can fail, or the load itself gives 0 where one does
        return select(Inside(source_guards), element, outside)

    def compute(self, value: Value, position: Place, guards: Guards = ()) -> Scalar:
        """Computes one element from the inputs of the value's node."""
        op, inputs = value.op, value.node.inputs
        match op:
            case Fill():
                return Immediate(op.value, value.dtype)
            case Iota():
                return convert(
                    Position(flatten(position, value.shape), widened(value.dtype)), value.dtype
                )
            case Widen():
                return convert(self.read(inputs[0], position, guards), value.dtype)
            case Decode():
                if value not in self._expanded:
                    self._expanded[value] = op.expand(*inputs)
                return self.read(self._expanded[value], position, tuple(map(_by_runs, guards)))
            case Reinterpret():
                return reinterpret(self.read(inputs[0], position, guards), value.dtype)
            case View():
                return self.read_or(
                    op.outside, inputs[0], op.source(position, inputs[0].shape), guards
                )
            case Gather():
                found = self.read(inputs[1], position, guards)
                at = self.look_up(found, inputs[0].shape[op.axis])
                return self.read(
                    inputs[0], (*position[: op.axis], at, *position[op.axis + 1 :]), guards
                )
            case LowRankMatMul():
                *stack, row, column = position
                total: Scalar = Immediate(0, value.dtype)
                for k in [ZERO + k for k in range(inputs[0].shape[-1])]:
                    a = self.read(inputs[0], (*stack, row, k), guards)
                    total = fma(a, self.read(inputs[1], (*stack, k, column), guards), total)
                return total
            case Merge():
                first, a, b = (self.read(x, position, guards) for x in inputs[:3])
                return select(first, a, b)
            case Col2Im():
                terms = [self.read_or(0, inputs[0], s, guards) for s in op.sources(position)]
                return convert(_sum([convert(t, widened(t.dtype)) for t in terms]), value.dtype)
        operands = [self.read(x, position, guards) for x in inputs]
        if isinstance(op, Cast | Copy):
            if inputs[0].dtype.kind == "f" and value.dtype.kind in "iu":
                return _truncate(operands[0], value.dtype)
            return convert(operands[0], value.dtype)
        assert isinstance(op, Elementwise), f"{op.name} cannot be computed in passing"
        # Refold writes these functions (exp, log and others) out as float32 arithmetic.
        if op.function in OWN_FUNCTIONS and widened(value.dtype) == FLOAT32:
            wide = [convert(x, FLOAT32) for x in operands]
            return convert(OWN_FUNCTIONS[op.function](*wide), value.dtype)
        if op.function in ("add", "subtract", "multiply", "divide") and value.dtype == FLOAT32:
            return _apply_with_varying_constants(op.function, *operands)
        return apply(op.function, *operands)

    def look_up(self, found: Scalar, extent: int) -> Index:
        """Makes an index of a computed integer, clamped to `range(extent)`."""
        inside = apply("minimum", apply("maximum", found, 0), saturated(extent - 1, found.dtype))
        # The count of reads only serves to give the index a name.
        return Lookup(inside, extent, len(self._read)).index


def _by_runs(guard: Guard) -> Guard:
    """The same condition, on runs of elements where it can be. It then holds for all of a vector
    or for none, so a scale that the lanes share is loaded once."""
    run = math.gcd(guard.bound, SHORTEST_RUN)
    return Guard(guard.at // run, guard.bound // run)


def _apply_with_varying_constants(function: str, a: Scalar, b: Scalar) -> Scalar:
    """Applies arithmetic with its constants marked as varying, so that kernels which differ only in
    those constants share machine code.

    Code gains nothing from a fixed constant, except that a division by a power of two can be a
    multiplication. That change is made here first.
    """
    if function == "divide" and isinstance(b, Immediate):
        fraction, exponent = math.frexp(b.value)
        if abs(fraction) == 0.5 and abs(exponent) < 100:
            function, b = "multiply", Immediate(1 / b.value, b.dtype)
    return apply(
        function, *[replace(x, varies=True) if isinstance(x, Immediate) else x for x in (a, b)]
    )


def _sum(terms: list[Scalar]) -> Scalar:
    return sum(terms[1:], terms[0])


def _truncate(x: Scalar, to: DType) -> Scalar:
    """A float as an integer, by the rule of `Cast`: the fraction is dropped on the way to an int32
    or int64, which wraps to `to`. NaN, or what does not fit, gives the lowest of those."""
    x = convert(x, widened(x.dtype))
    integer = truncation_type(to)
    limit = -float(integer.lowest)
    if to == UINT64:
        x = select(x < limit, x, x - 2 * limit)
    return convert(convert(select(apply("absolute", x) < limit, x, -limit), integer), to)
