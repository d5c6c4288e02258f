"""Integer expressions that say which element is meant.

An index is a constant plus multiples of atoms. Every atom has known bounds, so divisions and
remainders mostly cancel as they are built, and most conditions are decided before any code is.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from refold.ir.types import Shape

_NO_VARIABLES: frozenset[Variable] = frozenset()


class Atom:
    """A term that is not a sum. Atoms with equal `text` are equal."""

    __slots__ = ("high", "low", "text", "variables")
    text: str
    low: int
    high: int
    variables: frozenset[Variable]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    @property
    def index(self) -> Index:
        return Index({self: 1}) if self.low < self.high else Index({}, self.low)

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        raise NotImplementedError


class Variable(Atom):
    """Counts from 0 to `extent - 1`."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: int) -> None:
        self.name, self.extent = name, extent
        self.text, self.low, self.high = f"{name}<{extent}", 0, extent - 1
        self.variables = frozenset([self])

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        return values.get(self, self.index)


class FloorDivision(Atom):
    """The quotient, rounded down, or the remainder of a division by a constant."""

    __slots__ = ("dividend", "divisor", "is_remainder")

    def __init__(self, dividend: Index, divisor: int, is_remainder: bool) -> None:
        self.dividend, self.divisor, self.is_remainder = dividend, divisor, is_remainder
        self.text = f"({dividend}){'%' if is_remainder else '/'}{divisor}"
        self.low = 0 if is_remainder else dividend.low // divisor
        self.high = divisor - 1 if is_remainder else dividend.high // divisor
        self.variables = dividend.variables

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        dividend = self.dividend.substitute(values)
        return dividend % self.divisor if self.is_remainder else dividend // self.divisor


def _atom_text(term: tuple[Atom, int]) -> str:
    return term[0].text


class Index:
    """A constant plus multiples of atoms, between `low` and `high` inclusive.

    Indices with equal `text` are equal.
    """

    __slots__ = ("_terms_text", "constant", "high", "low", "terms", "text", "variables")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms: dict[Atom, int] = {}
        low = high = constant
        text, variables = "", _NO_VARIABLES
        in_order = sorted(terms.items(), key=_atom_text) if len(terms) > 1 else terms.items()
        for atom, factor in in_order:
            if factor:
                self.terms[atom] = factor
                low += factor * (atom.low if factor > 0 else atom.high)
                high += factor * (atom.high if factor > 0 else atom.low)
                text += f"{factor}*{atom.text} + "
                variables = variables | atom.variables if variables else atom.variables
        self.constant, self.low, self.high, self.variables = constant, low, high, variables
        self._terms_text, self.text = text, f"{text}{constant}"

    def _shifted(self, by: int) -> Index:
        """Adds a constant, sharing the terms: building indices is much of the time that emitting
        takes."""
        new = object.__new__(Index)
        new.terms, new.variables, new._terms_text = self.terms, self.variables, self._terms_text
        new.constant, new.low, new.high = self.constant + by, self.low + by, self.high + by
        new.text = f"{new._terms_text}{new.constant}"
        return new

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return self._shifted(other) if other else self
        return self + other.constant if not other.terms else combine([(self, 1), (other, 1)])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index({atom: n * factor for atom, n in self.terms.items()}, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        quotient, rest = self._separate(divisor)
        if rest.low // divisor == rest.high // divisor:
            return quotient + rest.low // divisor
        if found := rest._common_factor(divisor):
            factor, coarse, _ = found
            return quotient + coarse // (divisor // factor)
        for atom, n in rest.terms.items():  # (x // d + y) // e is (x + y * d) // (d * e)
            if n == 1 and isinstance(atom, FloorDivision) and not atom.is_remainder:
                dividend = atom.dividend + (rest - atom.index) * atom.divisor
                return quotient + dividend // (atom.divisor * divisor)
        match rest._lone_atom():
            case FloorDivision() as inner if inner.divisor % divisor == 0:
                return quotient + inner.dividend // divisor % (inner.divisor // divisor)
        return quotient + FloorDivision(rest, divisor, is_remainder=False).index

    def __mod__(self, divisor: int) -> Index:
        rest = self._rest(divisor)
        if rest.low // divisor == rest.high // divisor:
            return rest - rest.low // divisor * divisor
        if found := rest._common_factor(divisor):
            factor, coarse, fine = found
            return coarse % (divisor // factor) * factor + fine
        match rest._lone_atom():
            case FloorDivision(is_remainder=True) as inner if inner.divisor % divisor == 0:
                return inner.dividend % divisor
        return FloorDivision(rest, divisor, is_remainder=True).index

    def _lone_atom(self) -> Atom | None:
        """The atom that this index consists of, if it is nothing more."""
        if self.constant or list(self.terms.values()) != [1]:
            return None
        return next(iter(self.terms))

    def _separate(self, divisor: int) -> tuple[Index, Index]:
        """Returns (quotient, rest) such that self == quotient * divisor + rest."""
        quotient = {atom: n // divisor for atom, n in self.terms.items() if n % divisor == 0}
        return Index(quotient, self.constant // divisor), self._rest(divisor)

    def _rest(self, divisor: int) -> Index:
        """Drops the multiples of `divisor`, which leave the remainder as it is."""
        rest = {atom: n for atom, n in self.terms.items() if n % divisor}
        return Index(rest, self.constant % divisor)

    def _common_factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """Finds a factor f > 1 of `divisor` such that self == coarse * f + fine and 0 <= fine < f.

        Returns (f, coarse, fine).
        """
        for factor in sorted({math.gcd(n, divisor) for n in self.terms.values()} - {1})[::-1]:
            coarse, fine = self._separate(factor)
            if fine.low >= 0 and fine.high < factor:
                return factor, coarse, fine
        return None

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        if self.variables.isdisjoint(values):
            return self
        parts = [(atom.substitute(values), factor) for atom, factor in self.terms.items()]
        return combine(parts) + self.constant

    def stride(self, variable: Variable) -> int | None:
        """How far one step of `variable` moves it, or None if that varies."""
        if variable not in self.variables:
            return 0
        for atom in self.terms:
            if not isinstance(atom, Variable) and variable in atom.variables:
                return None
        return self.terms.get(variable, 0)


ZERO = Index({})


def combine(parts: Iterable[tuple[Index, int]]) -> Index:
    """The sum of each index times its factor, with `x // d * d + x % d` made `x` again."""
    terms: dict[Atom, int] = {}
    constant = 0
    for index, factor in parts:
        constant += index.constant * factor
        for atom, n in index.terms.items():
            terms[atom] = terms.get(atom, 0) + n * factor
    total = Index(terms, constant)
    if len(total.terms) < 2:
        return total
    for atom, n in total.terms.items():
        if isinstance(atom, FloorDivision) and atom.is_remainder:
            quotient, scale = atom.dividend // atom.divisor, n * atom.divisor
            if quotient.terms and all(terms.get(a) == m * scale for a, m in quotient.terms.items()):
                return combine(
                    [(total, 1), (atom.index, -n), (quotient, -scale), (atom.dividend, n)]
                )
            if (joined := _join_digits(total, atom, quotient)) is not None:
                return joined
    return total


def _join_digits(total: Index, low: FloorDivision, quotient: Index) -> Index | None:
    """Makes `x // d % e * d + x % d` into `x % (d * e)`."""
    n = total.terms[low]
    for high, m in total.terms.items():
        if not (isinstance(high, FloorDivision) and high.is_remainder and m == n * low.divisor):
            continue
        if quotient % high.divisor == high.index:
            both = low.dividend % (low.divisor * high.divisor)
            if len(both.terms) == 1:
                return combine([(total, 1), (low.index, -n), (high.index, -m), (both, n)])
    return None


def flatten(position: Sequence[Index], shape: Shape) -> Index:
    """The row-major offset of `position`."""
    return combine([(index, math.prod(shape[axis + 1 :])) for axis, index in enumerate(position)])


def unflatten(offset: Index, shape: Shape) -> tuple[Index, ...]:
    """The position at a row-major offset. Its first axis is not wrapped."""
    position = []
    first = next((axis for axis, size in enumerate(shape) if size > 1), len(shape))
    for axis, size in enumerate(shape):
        if size == 1:
            position.append(ZERO)
        else:
            index = offset // math.prod(shape[axis + 1 :])
            position.append(index if axis == first else index % size)
    return tuple(position)


class Guard(NamedTuple):
    """The condition `0 <= at < bound`."""

    at: Index
    bound: int

    @property
    def always(self) -> bool:
        return self.at.low >= 0 and self.at.high < self.bound

    @property
    def never(self) -> bool:
        return self.at.high < 0 or self.at.low >= self.bound

    def substitute(self, values: Mapping[Variable, Index]) -> Guard:
        return Guard(self.at.substitute(values), self.bound)


def undecided(guards: Iterable[Guard]) -> tuple[Guard, ...]:
    """The guards that can fail, each once."""
    return tuple(dict.fromkeys(guard for guard in guards if not guard.always))


@dataclass(frozen=True)
class Access:
    """Where a view finds an element: at `position` of its input if the guards hold."""

    position: tuple[Index, ...]
    guards: tuple[Guard, ...] = ()
