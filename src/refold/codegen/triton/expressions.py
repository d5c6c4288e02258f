"""Emits scalar expressions for a block: some points of a loop nest, by the lanes of a reduction."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from refold.codegen.scalar import (
    Immediate,
    Inside,
    Load,
    Lookup,
    MemRef,
    Position,
    Scalar,
    atoms,
    evaluate,
)
from refold.codegen.triton.arithmetic import cast, compute
from refold.codegen.triton.source import LANES, POINTS, Term, TritonSource
from refold.ir.dtypes import BOOL, UINT8, DType, index_type
from refold.ir.index import (
    Atom,
    FloorDivision,
    Guard,
    Index,
    Variable,
    combine,
    undecided,
    unflatten,
)


def stored_type(dtype: DType) -> DType:
    """The type that an element has in memory, where a bool takes a byte."""
    return UINT8 if dtype == BOOL else dtype


@dataclass(frozen=True, eq=False)
class Computed(Scalar):
    """A term that the function has already, as a leaf of an expression."""

    term: Term
    dtype: DType


@dataclass(frozen=True)
class PointBlock:
    """The points of a loop nest that a program computes at once.

    `meaning` gives a nest's loops in terms of the variables that are `bound` to names. A block is a
    power of two, so it may reach beyond the loops: that is where one of `limits` fails.
    """

    code: TritonSource
    base: Callable[[MemRef], tuple[str, Index]]  # a pointer, and how far on the buffer starts
    bound: Mapping[Variable, Term] = field(default_factory=dict)
    meaning: Mapping[Variable, Index] = field(default_factory=dict)
    limits: tuple[Guard, ...] = ()
    shape: tuple[int, ...] = ()
    _values: dict[Scalar, Term] = field(default_factory=dict, init=False)

    def bind(self, variable: Variable, term: Term) -> PointBlock:
        return replace(self, bound={**self.bound, variable: term})

    def counting(self, loops: Sequence[Variable], number: Index) -> PointBlock:
        """Has `number` count through the points of those loops."""
        extents = tuple(loop.extent for loop in loops)
        meaning = dict(zip(loops, unflatten(number, extents), strict=True))
        limits = undecided([*self.limits, Guard(number, math.prod(extents))])
        return replace(self, meaning={**self.meaning, **meaning}, limits=limits)

    # Indices

    def resolve(self, index: Index) -> Index:
        """Rewrites an index in bound variables. Divisions that only split a counter cancel here."""
        parts = [(self._resolve_atom(atom), factor) for atom, factor in index.terms.items()]
        return combine(parts) + index.constant

    def resolve_guards(self, guards: Iterable[Guard]) -> tuple[Guard, ...]:
        return undecided(Guard(self.resolve(at), bound) for at, bound in guards)

    def _resolve_atom(self, atom: Atom) -> Index:
        if isinstance(atom, FloorDivision):
            dividend = self.resolve(atom.dividend)
            return dividend % atom.divisor if atom.is_remainder else dividend // atom.divisor
        return self.meaning.get(atom, atom.index) if isinstance(atom, Variable) else atom.index

    def _atom(self, atom: Atom) -> Term:
        if isinstance(atom, Variable):
            return self.bound[atom]
        if isinstance(atom, Lookup):
            return self.value(atom.scalar)
        assert isinstance(atom, FloorDivision)
        lift = -min(atom.dividend.low // atom.divisor, 0)  # Triton rounds towards zero
        x = self.index(atom.dividend + lift * atom.divisor)
        if atom.is_remainder:
            return self.code.let(f"{x} % {atom.divisor}", x.dtype, x)
        quotient = f"{x} // {atom.divisor}"
        return self.code.let(f"{quotient} - {lift}" if lift else quotient, x.dtype, x)

    def index(self, index: Index) -> Term:
        """Emits a resolved index, in 32 bits if no part of the sum can outgrow them."""
        reach = sum(abs(n) * max(-atom.low, atom.high) for atom, n in index.terms.items())
        dtype = index_type(reach + abs(index.constant))
        terms = [(cast(self.code, self._atom(atom), dtype), n) for atom, n in index.terms.items()]
        if not terms:
            return self.code.constant(index.constant, dtype)
        terms.sort(key=lambda pair: pair[0].axes)  # scalars are added before they are repeated
        parts = [f"{term} * {n}" if n != 1 else str(term) for term, n in terms]
        if parts == [str(terms[0][0])] and not index.constant:
            return terms[0][0]
        if index.constant:
            parts.append(str(index.constant))
        return self.code.let(" + ".join(parts), dtype, *[term for term, _ in terms])

    def holds(self, guards: Iterable[Guard]) -> Term | None:
        """Emits a test of whether all the resolved guards hold. Returns None if none can fail."""
        verdict = None
        for at, bound in guards:
            x = self.index(at)
            tests = []
            if at.low < 0:
                tests.append(f"{x} >= 0")
            if at.high >= bound:
                tests.append(f"{x} < {bound}")
            for test in tests:
                part = self.code.let(test, BOOL, x)
                if verdict is None:
                    verdict = part
                else:
                    verdict = compute(self.code, "bit_and", [verdict, part], BOOL)
        return verdict

    def repeated(self, term: Term, axes: int) -> Term:
        """Broadcasts a term along these axes of the block too."""
        if not axes & ~term.axes:
            return term
        axes |= term.axes
        shape = [
            n if axes & axis else 1 for n, axis in zip(self.shape, (POINTS, LANES), strict=False)
        ]
        return self.code.let(f"tl.broadcast_to({term}, {shape})", term.dtype, axes=axes)

    def address(self, buffer: MemRef, offset: Index, axes: int) -> tuple[str, Term]:
        """The name of a buffer's pointer, and the offsets to add to it."""
        pointer, start = self.base(buffer)
        return pointer, self.repeated(self.index(offset + self.resolve(start)), axes)

    # Expressions

    def value(self, root: Scalar) -> Term:
        return evaluate(root, self._values, self._leaf, self.apply)

    def apply(self, function: str, operands: list[Term], dtype: DType) -> Term:
        return compute(self.code, function, operands, dtype)

    def _leaf(self, scalar: Scalar) -> Term:
        match scalar:
            case Computed():
                return scalar.term
            case Immediate():
                return self.code.constant(scalar.value, scalar.dtype)
            case Position():
                return cast(self.code, self.index(self.resolve(scalar.at)), scalar.dtype)
            case Inside():
                inside = self.holds(self.resolve_guards(scalar.guards))
                return self.code.constant(True, BOOL) if inside is None else inside
        assert isinstance(scalar, Load)
        return self.load(scalar.buffer, self.resolve(scalar.offset), scalar.guards)

    def load(self, buffer: MemRef, offset: Index, guards: Iterable[Guard] = ()) -> Term:
        own = self.resolve_guards(guards)
        mask = self.holds(undecided([*self._limits_on(buffer, offset, own), *own]))
        pointer, at = self.address(buffer, offset, mask.axes if mask else 0)
        masked = f", {mask}, 0" if mask else ""
        loaded = self.code.let(f"tl.load({pointer} + {at}{masked})", stored_type(buffer.dtype), at)
        return cast(self.code, loaded, buffer.dtype)

    def _limits_on(self, buffer: MemRef, offset: Index, guards: Iterable[Guard]) -> list[Guard]:
        """The limits that keep a load inside its buffer. Beyond the limits any value will do."""
        indices = [self.resolve(self.base(buffer)[1])]
        if not Guard(offset, buffer.size).always:
            indices += [offset, *[guard.at for guard in guards]]
        if any(isinstance(atom, Lookup) for index in indices for atom in atoms(index)):
            return list(self.limits)
        used = frozenset().union(*[index.variables for index in indices])
        return [limit for limit in self.limits if limit.at.variables & used]
