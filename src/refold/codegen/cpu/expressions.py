"""Emits scalar expressions, for one point of a loop nest or for a vector of neighbouring ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from refold.codegen.cpu.arithmetic import cast, compute
from refold.codegen.cpu.builder import LONGEST_ZEROS, Function, Register
from refold.codegen.cpu.vectorize import Jam
from refold.codegen.scalar import (
    Immediate,
    Inside,
    Load,
    Lookup,
    MemRef,
    Position,
    Scalar,
    evaluate,
    walk,
)
from refold.ir.dtypes import BOOL, INT32, INT64, DType
from refold.ir.index import ZERO, Atom, FloorDivision, Guard, Index, Variable
from refold.ir.types import power_of_two
from refold.target import CpuTarget

SHORT_STRIDE = 64  # elements. A longer one is likely an extent of the user's, and not of a tile


@dataclass(frozen=True)
class Point:
    """A place in a loop nest, at which expressions are emitted: a value for each variable.

    `count` consecutive values of `along` form the lanes of a vector. A result that does not vary
    along the lanes is a scalar.
    """

    code: Function
    target: CpuTarget
    base: Callable[[MemRef], Register]
    outer: Callable[[Variable], Register]  # the value of a variable that `bound` lacks
    bound: dict[Variable, Register] = field(default_factory=dict)
    shifts: dict[Variable, int] = field(default_factory=dict)  # constants added to `bound`
    along: Variable | None = None
    count: int = 1
    assured: frozenset[Guard] = frozenset()  # guards that are known to hold here
    _values: dict[Scalar, Register] = field(default_factory=dict, init=False)

    @property
    def lanes(self) -> int:
        return power_of_two(self.count)

    def bind(self, variable: Variable, value: Register, count: int = 1) -> Point:
        """The point with a value for one more variable. With `count`, vectors run along it."""
        point = replace(self, bound={**self.bound, variable: value})
        return replace(point, along=variable, count=count) if count > 1 else point

    def shift(self, variable: Variable, by: int) -> Point:
        return replace(self, shifts={**self.shifts, variable: self.shifts.get(variable, 0) + by})

    def fix(self, variable: Variable, value: int) -> Point:
        return self.bind(variable, self.code.constant(0)).shift(variable, value)

    def copies(self, jam: Jam | None) -> list[Point]:
        """The point of each iteration that an unrolled loop runs side by side."""
        return [self.shift(jam.loop, number) for number in range(jam.copies)] if jam else [self]

    def each_lane(self) -> list[Point]:
        """A scalar point for each lane."""
        if self.along is None:
            return [self]
        single = replace(self, along=None, count=1)
        return [single.shift(self.along, lane) for lane in range(self.count)]

    def vectors(self, variable: Variable, lanes: int, body: Sequence[Scalar]) -> Iterator[Point]:
        """Runs the caller's loop body over full vectors, then once over what is left. Where
        only the ends of the loop can fail the guards in `body`, the middle goes without them."""
        vector_stop = variable.extent // lanes * lanes
        guards = {g for x in walk(body) if isinstance(x, Load | Inside) for g in x.guards}
        edges = frozenset(guard for guard in guards if guard.at.stride(variable) == 1)
        rests = [(guard.at - variable.index, guard.bound) for guard in edges]
        first = max([0, *[-(rest.low // lanes) * lanes for rest, _ in rests]])
        last = min([vector_stop, *[(bound - rest.high) // lanes * lanes for rest, bound in rests]])
        if first >= last:
            first = last = 0
        for start, stop, count, assured in (
            (0, first, lanes, frozenset()),
            (first, last, lanes, edges),
            (last, vector_stop, lanes, frozenset()),
            (vector_stop, variable.extent, variable.extent - vector_stop, frozenset()),
        ):
            if start < stop:
                with self.code.loop(start, stop, count) as at:
                    yield replace(self.bind(variable, at, count), assured=self.assured | assured)

    # Indices, which are those of the first lane

    def stride(self, index: Index) -> int | None:
        """How far the index moves from one lane to the next, or None if that varies."""
        return index.stride(self.along) if self.along else 0

    def _atom(self, atom: Atom) -> Register:
        if isinstance(atom, Variable):
            return self.bound.get(atom) or self.outer(atom)
        if isinstance(atom, Lookup):
            return cast(self.value(atom.scalar), INT64)
        assert isinstance(atom, FloorDivision)
        lift = -min(atom.dividend.low // atom.divisor, 0)  # unsigned division is the faster
        raised = atom.dividend + lift * atom.divisor
        dividend, divisor = self.index(raised), self.code.number(atom.divisor)
        if raised.high * atom.divisor < 2**63:  # so the rounding of the reciprocal cannot show
            quotient = dividend.upper_product(self.code.number(-(-(2**64) // atom.divisor)))
        else:
            quotient = dividend.combine("udiv", divisor)
        return dividend - quotient * divisor if atom.is_remainder else self._plus(quotient, -lift)

    def _plus(self, x: Register, constant: int) -> Register:
        return x + self.code.number(constant) if constant else x

    def _times(self, x: Register, factor: int) -> Register:
        if factor == 1:
            return x
        if abs(factor) <= SHORT_STRIDE:
            return x * self.code.number(factor)
        return x * self.code.lifted(factor)

    def _terms(self, index: Index) -> tuple[list[Register], int]:
        """Emits the terms of an index, and returns them with its constant.

        The outermost come first, so that the sum of those that an inner loop leaves alone is
        lifted.
        """
        terms = [self._times(self._atom(atom), factor) for atom, factor in index.terms.items()]
        shifted = sum(index.terms.get(variable, 0) * by for variable, by in self.shifts.items())
        return sorted(terms, key=lambda term: term.depth), index.constant + shifted

    def index(self, index: Index) -> Register:
        terms, constant = self._terms(index)
        if not terms:
            return self.code.number(constant)
        return self._plus(sum(terms[1:], terms[0]), constant)

    def address(self, buffer: MemRef, offset: Index) -> Register:
        at = self.base(buffer)
        terms, constant = self._terms(offset)
        for term in terms:
            at = self.code.element(at, term, buffer.dtype)
        return self.code.element(at, self.code.number(constant), buffer.dtype) if constant else at

    def _positions(self, index: Index) -> Register:
        """The index in every lane, in 32 bits if it fits them."""
        stride = self.stride(index)
        dtype = INT32 if index.low > -(2**31) and index.high < 2**31 - 1 else INT64
        if stride is None:
            return self.code.join([cast(lane.index(index), dtype) for lane in self.each_lane()])
        if not stride:
            return self.index(index)
        steps = self.code.vector([stride * lane for lane in range(self.lanes)], dtype)
        return self.code.splat(cast(self.index(index), dtype), self.lanes) + steps

    def _test(self, guard: Guard) -> Register:
        at = self._positions(guard.at)
        bound = cast(self.code.lifted(min(guard.bound, guard.at.high + 1)), at.dtype)
        return at.combine("icmp ult", self.code.splat(bound, at.lanes))

    def holds(self, guards: Sequence[Guard]) -> Register:
        """Emits a test of whether all the guards hold."""
        tests = [self._test(g) for g in guards if g not in self.assured and not g.always]
        if not tests:
            return self.code.constant(True, BOOL)
        verdict, *rest = sorted(tests, key=lambda t: (t.lanes, t.depth))
        for test in rest:
            verdict = self.code.splat(verdict, test.lanes) & test
        return verdict

    # Expressions

    def value(self, root: Scalar) -> Register:
        return evaluate(root, self._values, self._leaf, self.apply)

    def apply(self, function: str, operands: list[Register], dtype: DType) -> Register:
        lanes = max(operand.lanes for operand in operands)
        return compute(function, [self.code.splat(x, lanes) for x in operands], dtype, self.target)

    def _leaf(self, scalar: Scalar) -> Register:
        match scalar:
            case Immediate(varies=True):
                return self.code.lifted_float(scalar.value)
            case Immediate():
                return self.code.constant(scalar.value, scalar.dtype)
            case Position():
                return cast(self._positions(scalar.at), scalar.dtype)
            case Inside():
                return self.holds(scalar.guards)
        assert isinstance(scalar, Load)
        return self._load(scalar)

    def _load(self, load: Load) -> Register:
        code, stride = self.code, self.stride(load.offset)
        guards = [guard for guard in load.guards if guard not in self.assured]
        varying = [guard for guard in guards if self.along in guard.at.variables]
        if stride != 1 and (stride != 0 or varying):
            return code.join([lane.value(load) for lane in self.each_lane()])
        at = self.address(load.buffer, load.offset)
        if uniform := [guard for guard in guards if guard not in varying]:
            # A row that is outside is read from a row of zeros, which is decided once a row.
            step = ZERO
            if self.along is not None and stride and self.along.extent <= LONGEST_ZEROS:
                step = self.along.index
            row = self.address(load.buffer, load.offset - step)
            row = code.select(self.holds(uniform), row, code.zeros())
            at = code.element(row, self.index(step), load.dtype)
        if varying:
            used = code.vector([lane < self.count for lane in range(self.lanes)], BOOL)
            return code.load_where(at, load.dtype, self.holds(varying) & used)
        return code.load(at, load.dtype, self.count if stride else 1)
