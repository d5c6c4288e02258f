"""Functions of each element that are more than one primitive."""

import functools
import math
from collections.abc import Callable

from refold.ir import elementwise as ew
from refold.ir import special
from refold.ir.dtypes import FLOAT64, saturated
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.views import Broadcast, Fill, Reshape, full_like

Unary = Callable[[Value], Value]
Binary = Callable[[Value, Value], Value]
WithNumber = Callable[[Value, float], Value]


def round_away(x: Value) -> Value:
    """Halves go away from zero."""
    whole = ew.trunc(x)
    return select(ew.absolute(x - whole) >= 0.5, whole + ew.sign(x), whole)


def round_half_down(x: Value) -> Value:
    """Halves go down, not to the even neighbour."""
    below, above = ew.floor(x), ew.ceil(x)
    return select(x - below <= above - x, below, above)


def with_number(function: Binary) -> WithNumber:
    """The number takes the type of the array, and so can lose its fraction or wrap."""
    return lambda x, number: function(x, full_like(x, number))


def compared_with_number(holds: Binary) -> WithNumber:
    """Integers are compared with the number itself, even if their type cannot hold it."""

    def compare(x: Value, number: float) -> Value:
        if x.dtype.kind in "iu":
            if saturated(number, x.dtype) != number:
                x, number = cast(x, FLOAT64), number * math.inf
            elif number % 1:
                x = cast(x, FLOAT64)
        return holds(x, full_like(x, number))

    return compare


def power(base: Value, exponent: Value) -> Value:
    """Small whole exponents cost a few multiplications, where others cost hundreds."""
    known = exponent
    while isinstance(known.op, Broadcast | Reshape):
        known = known.node.inputs[0]
    if isinstance(known.op, Fill) and base.size >= exponent.size:
        number = float(known.op.value)
        if number in (1, 2, 3, 4):
            return functools.reduce(ew.multiply, [base] * int(number))
        if number in (-1, -2) and base.dtype.kind == "f":
            return 1 / power(base, full_like(base, -number))
    return (ew.power if base.dtype.kind == "f" else special.integer_power)(base, exponent)


def remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """What a division towards zero leaves, and whether one that rounds down would go further."""
    rest = ew.fmod(a, b) if a.dtype.kind == "f" else a - a / b * b
    return rest, ew.not_equal(rest, 0) & ((rest < 0) ^ (b < 0))


def modulo(a: Value, b: Value) -> Value:
    """Has the sign of `b`, and is 0 where `b` is."""
    by_zero = ew.equal(b, 0)
    rest, further = remainder(a, select(by_zero, 1, b))
    return select(by_zero, 0, select((a < 0) ^ (b < 0), rest + select(further, b, 0), rest))


def floor_divide(a: Value, b: Value) -> Value:
    """Goes with `modulo`, even where `a / b` rounds up to a whole number."""
    rest, further = remainder(a, b)
    if a.dtype.kind != "f":
        return a / b - cast(further & ew.not_equal(b, 0), a.dtype)
    whole = ew.rint((a - rest) / b) - cast(further, a.dtype)
    return select(ew.equal(b, 0) | ew.equal(whole, 0), ew.trunc(a / b), whole)


def angle(y: Value, x: Value) -> Value:
    """Of the point (x, y), from -pi to pi."""
    steep, is_origin = ew.absolute(y) > ew.absolute(x), ew.equal(x, 0) & ew.equal(y, 0)
    is_diagonal = ew.equal(ew.absolute(x), ew.absolute(y))  # which infinities cannot divide to show
    y_sized, x_sized = select(is_diagonal, ew.sign(y), y), select(is_diagonal, ew.sign(x), x)
    slope = special.atan(
        select(steep, x, y_sized) / select(is_origin, 1, select(steep, y, x_sized))
    )
    half_turn = select((y < 0) | (1 / y < 0), -math.pi, full_like(slope, math.pi))
    return select(steep, half_turn / 2 - slope, slope + select((x < 0) | (1 / x < 0), half_turn, 0))
