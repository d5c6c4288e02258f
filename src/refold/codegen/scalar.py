"""Expressions for one element. They form a graph, in which `==` is identity."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

from refold.ir.dtypes import BOOL, FLOAT32, INT32, DType, widened
from refold.ir.index import Atom, FloorDivision, Guard, Index, Variable

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal"})

_T = TypeVar("_T")


class Space(Enum):
    ARGUMENT = "argument"  # an input or output of the kernel
    SHARED = "shared"  # scratch that all threads see
    PRIVATE = "private"  # scratch of one thread


@dataclass(frozen=True)
class MemRef:
    """A flat buffer that a kernel reads or writes."""

    space: Space
    at: int  # the argument's position, or the offset in bytes into the scratch
    dtype: DType
    size: int


class Scalar:
    """An expression for one element. Arithmetic on scalars builds further expressions."""

    dtype: DType

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    def __add__(self, other: Scalar | float) -> Scalar:
        return apply("add", self, other)

    def __sub__(self, other: Scalar | float) -> Scalar:
        return apply("subtract", self, other)

    def __mul__(self, other: Scalar | float) -> Scalar:
        return apply("multiply", self, other)

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return apply("divide", self, other)

    def __lt__(self, other: Scalar | float) -> Scalar:
        return apply("less", self, other)

    def __neg__(self) -> Scalar:
        return apply("negative", self)


@dataclass(frozen=True, eq=False)
class Immediate(Scalar):
    """A constant."""

    value: Any
    dtype: DType
    varies: bool = False  # among kernels that are otherwise alike, as the count of a mean does


@dataclass(frozen=True, eq=False)
class Position(Scalar):
    """An index, as a number."""

    at: Index
    dtype: DType

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.at,)


@dataclass(frozen=True, eq=False)
class Inside(Scalar):
    """Whether all the guards hold."""

    guards: tuple[Guard, ...]
    dtype: DType = BOOL

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(guard.at for guard in self.guards)


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """An element of a buffer. Where a guard fails it is zero, and touches no memory."""

    buffer: MemRef
    offset: Index
    guards: tuple[Guard, ...]
    dtype: DType

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *[guard.at for guard in self.guards])


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """An elementwise primitive, or "cast", "reinterpret", "fma", "shift_left" or "larger", which
    is a maximum that may pass over a NaN.

    A float that is cast to an integer type must fit it.
    """

    function: str
    arguments: tuple[Scalar, ...]
    dtype: DType

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Reduction(Scalar):
    """`start`, combined in turn with the term at each point of `loops`.

    The term is one factor, or two whose product is added. With `in_lanes`, the last loop is
    dealt round the lanes of a vector, which are combined at the end.
    """

    function: str
    start: Immediate
    loops: tuple[Variable, ...]
    factors: tuple[Scalar, ...]
    in_lanes: bool
    dtype: DType

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.factors


class Lookup(Atom):
    """A computed integer, known to lie in `range(extent)`, as part of an index.

    Those that meet in one expression must have different names, unless they are equal.
    """

    __slots__ = ("scalar",)
    MARK = "@"  # in the text of any index that has one

    def __init__(self, scalar: Scalar, extent: int, name: int | str) -> None:
        self.scalar = scalar
        self.text = f"{self.MARK}{name}"
        self.low, self.high = 0, extent - 1
        self.variables = variables_of(scalar)


def variables_of(scalar: Scalar) -> frozenset[Variable]:
    return frozenset().union(*[index.variables for x in walk([scalar]) for index in x.indices])


def holds(condition: Scalar, name: int | str = "holds") -> Guard:
    """Turns a bool that was computed from data into a guard."""
    return Guard(Lookup(convert(condition, INT32), 2, name).index - 1, 1)


def load(buffer: MemRef, offset: Index, guards: tuple[Guard, ...] = ()) -> Load:
    return Load(buffer, offset, guards, buffer.dtype)


def apply(function: str, *operands: Scalar | float) -> Scalar:
    """Builds a call of an elementwise function.

    A number takes the type of the last scalar. 16-bit floats are computed in 32 bits, and rounded
    after each function.
    """
    dtype = [x for x in operands if isinstance(x, Scalar)][-1].dtype
    arguments = tuple(x if isinstance(x, Scalar) else Immediate(x, dtype) for x in operands)
    result = BOOL if function in COMPARISONS else dtype
    if dtype != widened(dtype) and function != "select":
        return convert(apply(function, *[convert(x, FLOAT32) for x in arguments]), result)
    return Apply(function, arguments, result)


def convert(x: Scalar, dtype: DType) -> Scalar:
    return x if x.dtype == dtype else Apply("cast", (x,), dtype)


def reinterpret(x: Scalar, dtype: DType) -> Scalar:
    return Apply("reinterpret", (x,), dtype)


def select(condition: Scalar, a: Scalar | float, b: Scalar | float) -> Scalar:
    return apply("select", condition, a, b)


def fma(a: Scalar | float, b: Scalar | float, c: Scalar | float) -> Scalar:
    """a * b + c, rounded once."""
    return apply("fma", a, b, c)


def walk(roots: Iterable[Scalar]) -> Iterator[Scalar]:
    """Each part of the expressions once, in no particular order."""
    pending = list(roots)
    seen = set(pending)
    while pending:
        scalar = pending.pop()
        yield scalar
        parts = scalar.operands
        for index in scalar.indices:
            if Lookup.MARK in index.text:
                parts += tuple(atom.scalar for atom in atoms(index) if isinstance(atom, Lookup))
        for part in parts:
            if part not in seen:
                seen.add(part)
                pending.append(part)


def evaluate(
    root: Scalar,
    values: dict[Scalar, _T],
    leaf: Callable[[Scalar], _T],
    apply: Callable[[str, list[_T], DType], _T],
) -> _T:
    """Folds an expression from its leaves up, without recursion, noting each result in `values`."""
    pending = [root]
    while pending:
        scalar = pending[-1]
        if scalar in values:
            pending.pop()
        elif not isinstance(scalar, Apply):
            values[scalar] = leaf(scalar)
        elif missing := [x for x in scalar.arguments if x not in values]:
            pending += reversed(missing)
        else:
            operands = [values[x] for x in scalar.arguments]
            values[scalar] = apply(scalar.function, operands, scalar.dtype)
    return values[root]


def atoms(index: Index) -> Iterator[Atom]:
    """Yields the atoms of an index, and the atoms inside its divisions."""
    for atom in index.terms:
        yield atom
        if isinstance(atom, FloorDivision):
            yield from atoms(atom.dividend)
