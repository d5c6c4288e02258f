"""Functions of each element that are more than one primitive."""

import functools
import math
from collections.abc import Callable

from refold.ir import elementwise as ew
from refold.ir import special
from refold.ir.composites import widen
from refold.ir.dtypes import FLOAT64, saturated
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.views import Broadcast, Fill, Reshape, full_like, reshape, slice_axis

Unary = Callable[[Value], Value]
Binary = Callable[[Value, Value], Value]
WithNumber = Callable[[Value, float], Value]


def round_away(x: Value) -> Value:
    """Rounds to the nearest integer, and halves away from zero."""
    integer = ew.trunc(x)
    return select(ew.absolute(x - integer) >= 0.5, integer + ew.sign(x), integer)


def round_half_down(x: Value) -> Value:
    """Rounds to the nearest integer, and halves downwards."""
    below, above = ew.floor(x), ew.ceil(x)
    return select(x - below <= above - x, below, above)


def with_number(function: Binary) -> WithNumber:
    """Makes a binary function take a number as its second operand.

    The number takes the type of the array, and so can lose its fraction or wrap.
    """
    return lambda x, number: function(x, full_like(x, number))


def compared_with_number(holds: Binary) -> WithNumber:
    """Makes a comparison take a number as its second operand.

    Integers are compared with the number itself, even if their type cannot hold it.
    """

    def compare(x: Value, number: float) -> Value:
        if x.dtype.kind in "iu":
            if saturated(number, x.dtype) != number:
                x, number = cast(x, FLOAT64), number * math.inf
            elif number % 1:
                x = cast(x, FLOAT64)
        return holds(x, full_like(x, number))

    return compare


def power(base: Value, exponent: Value) -> Value:
    """Raises to a power. A small constant integer takes a few multiplications, and not hundreds."""
    known = exponent
    while isinstance(known.op, Broadcast | Reshape):
        known = known.node.inputs[0]
    if isinstance(known.op, Fill) and base.size >= exponent.size:
        number = float(known.op.value)
        if number in (1, 2, 3, 4):
            return functools.reduce(ew.multiply, [base] * int(number))
        if number in (-1, -2) and base.dtype.kind == "f":
            return 1 / power(base, full_like(base, -number))
    if base.dtype.kind == "f":
        return ew.power(base, exponent)
    return special.integer_power(base, exponent)


def remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """What a division towards zero leaves, and whether one that rounds down would go further."""
    rest = ew.fmod(a, b) if a.dtype.kind == "f" else a - a / b * b
    return rest, ew.not_equal(rest, 0) & ((rest < 0) ^ (b < 0))


def modulo(a: Value, b: Value) -> Value:
    """The remainder with the sign of `b`, or 0 where `b` is 0."""
    by_zero = ew.equal(b, 0)
    rest, further = remainder(a, select(by_zero, 1, b))
    return select(by_zero, 0, select((a < 0) ^ (b < 0), rest + select(further, b, 0), rest))


def floor_divide(a: Value, b: Value) -> Value:
    """The quotient that agrees with `modulo`, even where `a / b` rounds up to an integer."""
    rest, further = remainder(a, b)
    if a.dtype.kind != "f":
        return a / b - cast(further & ew.not_equal(b, 0), a.dtype)
    integer = ew.rint((a - rest) / b) - cast(further, a.dtype)
    return select(ew.equal(b, 0) | ew.equal(integer, 0), ew.trunc(a / b), integer)


def angle(y: Value, x: Value) -> Value:
    """The angle of the point (x, y), from -pi to pi: `atan2`."""
    steep = ew.absolute(y) > ew.absolute(x)
    is_origin = ew.equal(x, 0) & ew.equal(y, 0)
    is_diagonal = ew.equal(ew.absolute(x), ew.absolute(y))  # which infinities cannot divide to show
    y_sized, x_sized = select(is_diagonal, ew.sign(y), y), select(is_diagonal, ew.sign(x), x)
    slope = special.atan(
        select(steep, x, y_sized) / select(is_origin, 1, select(steep, y, x_sized))
    )
    half_turn = select((y < 0) | (1 / y < 0), -math.pi, full_like(slope, math.pi))
    return select(steep, half_turn / 2 - slope, slope + select((x < 0) | (1 / x < 0), half_turn, 0))


def round_to(x: Value, decimals: int) -> Value:
    """Rounds to a number of decimal places, and halves to the even neighbour."""
    if x.dtype.kind != "f":
        return x if decimals >= 0 else cast(round_to(cast(x, FLOAT64), decimals), x.dtype)
    wide, scale = widen(x), 10.0 ** abs(decimals)
    rounded = ew.rint(wide * scale) / scale if decimals >= 0 else ew.rint(wide / scale) * scale
    return cast(rounded, x.dtype)


def copy_sign(size: Value, sign: Value) -> Value:
    return select((sign < 0) | (1 / sign < 0), -ew.absolute(size), ew.absolute(size))


def log_add_exp(a: Value, b: Value) -> Value:
    # Equal operands take a form of their own, which holds for infinities and shares the gradient.
    is_tie = ew.equal(a, b)
    gap = select(is_tie, 0, a) - select(is_tie, 0, b)
    apart = ew.maximum(a, b) + ew.log1p(ew.exp(-ew.absolute(gap)))
    return select(is_tie, a / 2 + b / 2 + math.log(2), apart)


def ignoring_nan(extreme: Binary) -> Binary:
    """Makes `maximum` or `minimum` give the other operand where one is NaN."""
    return lambda a, b: select(ew.equal(a, a), select(ew.equal(b, b), extreme(a, b), a), b)


def shift(x: Value, count: Value, left: bool) -> Value:
    """Shifts bits. A count beyond the width of the type shifts them all out."""
    bits = 8 * x.dtype.itemsize
    is_inside = (count >= 0) & (count < bits)
    if left:
        return select(is_inside, x * special.integer_power(full_like(x, 2), count), 0)
    return select(is_inside, x >> count, -cast(x < 0, x.dtype))


def finite_in_place_of(x: Value, nan: float, above: float, below: float) -> Value:
    """Replaces NaN and the two infinities."""
    finite = select(ew.equal(x, math.inf), above, select(ew.equal(x, -math.inf), below, x))
    return select(ew.equal(x, x), finite, nan)


def polynomial(coefficients: Value, x: Value) -> Value:
    """Horner's rule. The coefficient of the highest power comes first."""
    y = full_like(x, 0)
    for at in range(coefficients.size):
        y = y * x + reshape(slice_axis(coefficients, 0, at, at + 1), ())
    return y


def differences(x: Value, axis: int, times: int) -> Value:
    """Subtracts from each element the one before it, several times over."""
    subtract = ew.not_equal if x.dtype.kind == "b" else ew.subtract
    for _ in range(min(times, x.shape[axis])):
        x = subtract(slice_axis(x, axis, 1, None), slice_axis(x, axis, 0, -1))
    return x
