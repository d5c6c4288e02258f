"""Emits scalar expressions, for one point of a loop nest or for a vector of neighbouring ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from refold.ir.index import Atom, Division, Guard, Index, Variable
from refold.ir.types import BOOL, INT32, INT64, DType
from refold.kernels.scalar import (
    Apply,
    Buffer,
    Constant,
    Fold,
    Inside,
    Load,
    Lookup,
    Position,
    Scalar,
)
from refold.machine import Machine
from refold.runtime.cpu.arithmetic import cast, compute
from refold.runtime.cpu.builder import Cell, Function, Register, power_of_two

FOLD_VECTORS = 4  # independent sums, which hide the latency of an addition


@dataclass(frozen=True)
class Point:
    """Values for the variables in scope. `count` consecutive values of `along` go together.

    A result that does not vary along the lanes is a scalar.
    """

    code: Function
    machine: Machine
    base: Callable[[Buffer], Register]
    bound: dict[Variable, Register] = field(default_factory=dict)
    shifts: dict[Variable, int] = field(default_factory=dict)  # constants added to `bound`
    along: Variable | None = None
    count: int = 1
    _values: dict[Scalar, Register] = field(default_factory=dict, init=False)

    @property
    def lanes(self) -> int:
        return power_of_two(self.count)

    def bind(self, variable: Variable, value: Register, count: int = 1) -> Point:
        point = replace(self, bound={**self.bound, variable: value})
        return replace(point, along=variable, count=count) if count > 1 else point

    def shift(self, variable: Variable, by: int) -> Point:
        return replace(self, shifts={**self.shifts, variable: by})

    def each_lane(self) -> list[Point]:
        if self.along is None:
            return [self]
        single = replace(self, along=None, count=1)
        return [single.shift(self.along, lane) for lane in range(self.count)]

    @contextmanager
    def loops(self, variables: Sequence[Variable]) -> Iterator[Point]:
        point = self
        with ExitStack() as stack:
            for variable in variables:
                point = point.bind(
                    variable, stack.enter_context(self.code.loop(0, variable.extent))
                )
            yield point

    def vectors(self, variable: Variable, lanes: int) -> Iterator[Point]:
        """Runs the caller's loop body over whole vectors, then once over what is left."""
        whole = variable.extent // lanes * lanes
        for start, stop, width in (
            (0, whole, lanes),
            (whole, variable.extent, variable.extent - whole),
        ):
            if start < stop:
                with self.code.loop(start, stop, width) as at:
                    yield self.bind(variable, at, width)

    # Indices, which are those of the first lane

    def stride(self, index: Index) -> int | None:
        return index.stride(self.along) if self.along else 0

    def _atom(self, atom: Atom) -> Register:
        if isinstance(atom, Variable):
            return self.bound[atom]
        if isinstance(atom, Lookup):
            return cast(self.value(atom.scalar), INT64)
        assert isinstance(atom, Division)
        lift = -min(atom.dividend.low // atom.divisor, 0)  # unsigned division is the faster
        dividend = self.index(atom.dividend + lift * atom.divisor)
        if atom.is_remainder:
            return dividend.combine("urem", atom.divisor)
        return dividend.combine("udiv", atom.divisor) - lift

    def _terms(self, index: Index) -> tuple[list[Register], int]:
        """Outermost first, so that the sum of those that an inner loop leaves alone is lifted."""
        terms = [self._atom(atom) * factor for atom, factor in index.terms.items()]
        shifted = sum(index.terms.get(variable, 0) * by for variable, by in self.shifts.items())
        return sorted(terms, key=lambda term: term.depth), index.constant + shifted

    def index(self, index: Index) -> Register:
        terms, constant = self._terms(index)
        return sum(terms[1:], terms[0]) + constant if terms else self.code.constant(constant)

    def address(self, buffer: Buffer, offset: Index) -> Register:
        at = self.base(buffer)
        terms, constant = self._terms(offset)
        for term in terms:
            at = self.code.element(at, term, buffer.dtype)
        return self.code.element(at, constant, buffer.dtype)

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

    def holds(self, guards: Sequence[Guard]) -> Register:
        tests = [
            self._positions(guard.at).combine("icmp ult", min(guard.bound, guard.at.high + 1))
            for guard in guards
        ]
        tests.sort(key=lambda test: (test.lanes, test.depth))
        verdict = tests[0]
        for test in tests[1:]:
            verdict = self.code.splat(verdict, test.lanes) & test
        return verdict

    # Expressions

    def value(self, root: Scalar) -> Register:
        values, pending = self._values, [root]
        while pending:
            scalar = pending[-1]
            if scalar in values:
                pending.pop()
            elif not isinstance(scalar, Apply):
                values[scalar] = self._leaf(scalar)
            elif missing := [x for x in scalar.arguments if x not in values]:
                pending += reversed(missing)
            else:
                operands = [values[x] for x in scalar.arguments]
                values[scalar] = self._apply(scalar.function, operands, scalar.dtype)
        return values[root]

    def values(self, roots: Sequence[Scalar]) -> list[Register]:
        """Folds over the same loops run them once."""
        folds = [root for root in roots if isinstance(root, Fold)]
        if folds and len({fold.loops for fold in folds}) == 1:
            self._values.update(zip(folds, self._fold(folds), strict=True))
        return [self.value(root) for root in roots]

    def _apply(self, function: str, operands: list[Register], dtype: DType) -> Register:
        lanes = max(operand.lanes for operand in operands)
        return compute(function, [self.code.splat(x, lanes) for x in operands], dtype, self.machine)

    def _leaf(self, scalar: Scalar) -> Register:
        match scalar:
            case Constant():
                return self.code.constant(scalar.value, scalar.dtype)
            case Position():
                return cast(self._positions(scalar.at), scalar.dtype)
            case Inside():
                return self.holds(scalar.guards)
            case Load():
                return self._load(scalar)
        assert isinstance(scalar, Fold)
        return self._fold([scalar])[0]

    def _load(self, load: Load) -> Register:
        code, stride = self.code, self.stride(load.offset)
        varying = [guard for guard in load.guards if self.along in guard.at.variables]
        if stride != 1 and (stride != 0 or varying):
            return code.join([lane.value(load) for lane in self.each_lane()])
        at = self.address(load.buffer, load.offset)
        if varying:
            used = code.vector([lane < self.count for lane in range(self.lanes)], BOOL)
            return code.load_where(at, load.dtype, self.holds(load.guards) & used)
        if load.guards:
            at = code.select(self.holds(load.guards), at, code.zeros())
        return code.load(at, load.dtype, self.count if stride else 1)

    def _fold(self, folds: Sequence[Fold]) -> list[Register]:
        def begin(fold: Fold, lanes: int) -> Cell:
            return self.code.cell(self.code.constant(fold.start.value, fold.dtype, lanes))

        def advance(point: Point, totals: Sequence[Cell]) -> None:
            for fold, total in zip(folds, totals, strict=True):
                term = [point.value(factor) for factor in fold.factors]
                step = (
                    ("fma", [*term, total.get()])
                    if term[1:]
                    else (fold.function, [total.get(), *term])
                )
                total.set(self._apply(*step, fold.dtype))

        loops = folds[0].loops
        if not folds[0].in_lanes:
            totals = [begin(fold, self.lanes) for fold in folds]
            with self.loops(loops) as point:
                advance(point, totals)
            return [total.get() for total in totals]

        lanes = FOLD_VECTORS * self.machine.vector_bytes // 4
        counts = [lanes] * (loops[-1].extent >= lanes) + [loops[-1].extent % lanes]
        totals_of = {n: [begin(fold, power_of_two(n)) for fold in folds] for n in counts if n}
        with self.loops(loops[:-1]) as outer:
            for point in outer.vectors(loops[-1], lanes):
                advance(point, totals_of[point.count])
        return [
            self._across_lanes(fold, {n: totals[number].get() for n, totals in totals_of.items()})
            for number, fold in enumerate(folds)
        ]

    def _across_lanes(self, fold: Fold, vectors: dict[int, Register]) -> Register:
        """Combines the first so many lanes of each vector."""
        code, lanes = self.code, power_of_two(max(vectors))
        used = [code.shuffle(vector, vector, range(count)) for count, vector in vectors.items()]
        total, *rest = [code.widen(vector, lanes, fold.start.value) for vector in used]
        for vector in rest:
            total = self._apply(fold.function, [total, vector], fold.dtype)
        while (half := total.lanes // 2) > 0:
            halves = [code.shuffle(total, total, range(at, at + half)) for at in (0, half)]
            total = self._apply(fold.function, halves, fold.dtype)
        return total
