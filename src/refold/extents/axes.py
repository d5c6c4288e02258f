"""Axes whose sizes are unknowns, and the equations between them.

A reshape makes one axis the product of others. So every axis is a product of *factors*, outermost
first, and a factor is an axis that nothing has divided further. A padded axis keeps that order, and
pads each factor by itself. A reshape of padded values is then just another reshape.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

_ages = itertools.count()


class Axis:
    """`size` is what it has in the graph that was analysed."""

    __slots__ = ("_age", "_parts", "is_fixed", "size")

    def __init__(self, size: int, is_fixed: bool = False) -> None:
        self.size, self.is_fixed = size, is_fixed or not size
        self._parts: Sequence[Axis] | None = () if size == 1 else None  # None for a factor
        self._age = next(_ages)

    def __repr__(self) -> str:
        return "*".join(f"{x.size}{'' if x.is_fixed else '?'}" for x in self.factors()) or "1"

    def factors(self) -> Sequence[Axis]:
        if self._parts is None:
            return (self,)
        self._parts = factors_of(self._parts)  # so that the next search is short
        return self._parts

    def _become(self, *parts: Axis) -> None:
        self._parts = parts
        if self.is_fixed:
            fix(parts)


Axes: TypeAlias = Sequence[Axis]


def factors_of(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple([factor for axis in axes for factor in axis.factors()])


def fix(axes: Iterable[Axis]) -> None:
    """Keeps these axes at their sizes, in every call that shares a plan."""
    for factor in factors_of(axes):
        factor.is_fixed = True


def equate(first: Iterable[Axis], second: Iterable[Axis]) -> None:
    """Makes each of the first axes the same as its counterpart among the second."""
    for a, b in zip(first, second, strict=True):
        equate_products([a], [b])


def equate_products(first: Axes, second: Axes) -> None:
    """Makes two runs of axes the same, as a reshape from one to the other requires."""
    if not all(axis.size for axis in (*first, *second)):
        fix([*first, *second])
        return
    left, right = list(reversed(first)), list(reversed(second))
    while (a := _next_factor(left)) and (b := _next_factor(right)):
        if a is b:
            continue
        if a.size == b.size:
            older, newer = (a, b) if a._age < b._age else (b, a)
            newer._become(older)
        elif a.size % b.size == 0:
            left.append(rest := Axis(a.size // b.size))
            a._become(b, rest)
        elif b.size % a.size == 0:
            right.append(rest := Axis(b.size // a.size))
            b._become(a, rest)
        else:
            _fix_until_aligned([a], [b], left, right)


def _next_factor(stack: list[Axis]) -> Axis | None:
    """Pops the outermost factor. An axis is looked into only now, since it may just have split."""
    while stack:
        axis = stack.pop()
        if axis._parts is None:
            return axis
        stack += reversed(axis._parts)
    return None


def _fix_until_aligned(a: list[Axis], b: list[Axis], left: list[Axis], right: list[Axis]) -> None:
    """A reshape such as [4, 6] to [6, 4] would mix padding with data, so its sizes cannot vary."""
    while gap := math.prod(x.size for x in a) - math.prod(x.size for x in b):
        shorter, stack = (a, left) if gap < 0 else (b, right)
        factor = _next_factor(stack)
        assert factor is not None
        shorter.append(factor)
    fix([*a, *b])
