"""float32 functions, from arithmetic that any vector unit has.

Each is within 4 units in the last place, and right at zero, infinity and NaN. The polynomials of
exp and erf are minimax fits over the ranges named; the others are their series.
"""

import math
from collections.abc import Callable, Sequence

from refold.codegen.scalar import Immediate, Scalar, apply, convert, fma, reinterpret, select
from refold.ir.dtypes import FLOAT32, FLOAT64, INT32

LN2_HIGH = 0.693359375  # has so few bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
LOG10_2_HIGH = 0.30078125  # likewise
LOG10_2_LOW = math.log10(2) - LOG10_2_HIGH
# 1 / (2 pi) in 28 bits at a time, so that the product of each piece with a float32 is exact
TURNS_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107
TURNS = [(TURNS_BITS >> 28 * (6 - n) & 2**28 - 1) * 2.0 ** (-28 * (n + 1)) for n in range(7)]
ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which lands in the low bits
SIGN_BIT = -(2**31)
BITS_OF_ONE = 0x3F800000
BITS_OF_ROOT_HALF = 0x3F3504F3

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
EXP = (0.5, 0.16666543, 0.04166628, 0.008366602, 0.0013946479)
# (log((1 + s) / (1 - s)) - 2 * s) / s**3, in s**2
LOG = (2 / 3, 2 / 5, 2 / 7, 2 / 9)
# log2((1 + s) / (1 - s)) / s in s**2, and 2**r, to about 1e-12
WIDE_LOG2 = [2 / math.log(2) / (2 * n + 1) for n in range(8)]
WIDE_EXP2 = [math.log(2) ** n / math.factorial(n) for n in range(11)]
# (sin(r) - r) / r**3 for |r| <= pi / 2, and atan(t) / t for |t| <= tan(pi / 8), in the square
SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 7)]
ARCTANGENT = [(-1) ** n / (2 * n + 1) for n in range(9)]
# erf(x) / x for |x| <= 1, in x**2
ERF = (1.1283791, -0.37612626, 0.112835854, -0.026853811, 0.0051883277, -8.0101925e-4, 7.853858e-5)
# log(erfc(1 + t)) for 0 <= t <= 3
LOG_ERFC = (
    -1.8496056,
    -2.6389668,
    -0.8431183,
    -0.04150069,
    0.009890896,
    -0.0018261664,
    1.855749e-4,
)


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total: Scalar = Immediate(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _split_exp(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns (n, e) such that exp(x) is 2**n * (1 + e)."""
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    integer = reinterpret(rounded, INT32) - reinterpret(Immediate(ROUNDER, FLOAT32), INT32)
    return integer, fma(r * r, _polynomial(r, EXP), r)


def _two_to_the(n: Scalar) -> Scalar:
    return reinterpret(apply("shift_left", n, 23) + BITS_OF_ONE, FLOAT32)


def _with_sign_of(x: Scalar, magnitude: Scalar) -> Scalar:
    sign = apply("bit_and", reinterpret(x, INT32), SIGN_BIT)
    return reinterpret(apply("bit_or", reinterpret(magnitude, INT32), sign), FLOAT32)


def exp(x: Scalar) -> Scalar:
    n, e = _split_exp(apply("minimum", apply("maximum", x, -104.0), 89.0))
    half = apply("shift_right", n, 1)  # two steps reach both infinity and the subnormals
    scale = _two_to_the(half)
    return fma(e, scale, scale) * _two_to_the(n - half)


def exp_of_negative(x: Scalar) -> Scalar:
    """A quicker `exp` for x <= 0 or NaN. What would be subnormal, and slow to multiply, is 0."""
    if x.dtype != FLOAT32:
        return apply("exp", x)
    n, e = _split_exp(x)
    return select(x < -87, 0, fma(e, _two_to_the(n), _two_to_the(n)))


def tanh(x: Scalar) -> Scalar:
    magnitude = apply("minimum", apply("absolute", x), 9.5)
    n, e = _split_exp(magnitude + magnitude)
    scale = _two_to_the(n)
    grown = fma(e, scale, scale - 1)  # exp(2|x|) - 1, without cancelling near zero
    return _with_sign_of(x, grown / (grown + 2))


def _split_binary(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns (n, f) such that a positive, finite x is 2**n * (1 + f), with 1 + f near 1."""
    subnormal = x < 2.0**-126
    bits = reinterpret(select(subnormal, x * 2.0**23, x), INT32)
    power = apply("shift_right", bits - BITS_OF_ROOT_HALF, 23)
    f = reinterpret(bits - apply("shift_left", power, 23), FLOAT32) - 1
    return convert(power, FLOAT32) - select(subnormal, Immediate(23, FLOAT32), 0), f


def _split_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns (n, r) such that a positive, finite x is 2**n * exp(r). A power of two has r = 0."""
    n, f = _split_binary(x)
    s = f / (f + 2)
    return n, fma(-s, fma(-(s * s), _polynomial(s * s, LOG), f), f)


def _logarithm(x: Scalar, y: Scalar) -> Scalar:
    """Gives `y` where x is positive and finite, and elsewhere what any logarithm of x is."""
    y = select(x < math.inf, y, x)
    return select(apply("equal", x, 0), -math.inf, select(x < 0, math.nan, y))


def log(x: Scalar) -> Scalar:
    n, r = _split_log(x)
    return _logarithm(x, fma(n, LN2_HIGH, fma(n, LN2_LOW, r)))


def log2(x: Scalar) -> Scalar:
    n, r = _split_log(x)
    return _logarithm(x, fma(r, 1 / math.log(2), n))


def log10(x: Scalar) -> Scalar:
    n, r = _split_log(x)
    return _logarithm(x, fma(n, LOG10_2_HIGH, fma(r, 1 / math.log(10), n * LOG10_2_LOW)))


def erf(x: Scalar) -> Scalar:
    magnitude = apply("minimum", apply("absolute", x), 4.0)
    n, e = _split_exp(_polynomial(magnitude - 1, LOG_ERFC))
    tail = fma(e, _two_to_the(n), _two_to_the(n))
    far = _with_sign_of(x, Immediate(1, FLOAT32) - tail)
    return select(magnitude < 1, x * _polynomial(x * x, ERF), far)


def expm1(x: Scalar) -> Scalar:
    n, e = _split_exp(apply("minimum", apply("maximum", x, -30.0), 89.0))
    half = _two_to_the(n - 1)  # which is finite
    return select(apply("absolute", x) < 2.0**-30, x, fma(e, half, half - 0.5) * 2)


def log1p(x: Scalar) -> Scalar:
    rounded = x + 1
    lost = select(apply("absolute", x) < 1, x - (rounded - 1), 0)
    y = log(rounded) + lost / apply("maximum", rounded, 2.0**-30)
    return select(apply("equal", x, 0), x, y)


def sinh(x: Scalar) -> Scalar:
    e = expm1(apply("absolute", x) * 0.5)  # whose square may be finite when exp(x) is not
    root = e + 1
    y = e * (e + 2) * (apply("divide", 0.5, root * root) + 0.5)
    return _with_sign_of(x, select(e < 2.0**-30, apply("absolute", x), _if_moderate(root, y)))


def cosh(x: Scalar) -> Scalar:
    root = exp(apply("absolute", x) * 0.5)
    return _if_moderate(root, apply("divide", 0.5, root * root) + root * root * 0.5)


def _if_moderate(root: Scalar, y: Scalar) -> Scalar:
    """Gives `y`, or exp(|x|) / 2 where x is large. `root` is exp(|x| / 2)."""
    return select(root < 2.0**16, y, root * 0.5 * root)


def asinh(x: Scalar) -> Scalar:
    size = apply("absolute", x)
    near = size + size * size / (apply("sqrt", fma(size, size, 1)) + 1)
    return _with_sign_of(x, _log1p_or_twice(size, near))


def acosh(x: Scalar) -> Scalar:
    over = x - 1
    y = _log1p_or_twice(x, over + apply("sqrt", over * (x + 1)))
    return select(x < 1, math.nan, y)


def _log1p_or_twice(x: Scalar, near: Scalar) -> Scalar:
    """log(1 + near), which for a large x is log(2 * x)."""
    is_near = x < 2.0**26
    return log1p(select(is_near, near, x)) + select(is_near, 0, Immediate(math.log(2), FLOAT32))


def atanh(x: Scalar) -> Scalar:
    size = apply("absolute", x)
    return _with_sign_of(x, log1p((size + size) / (-size + 1)) * 0.5)


# Circular functions


def _sine(turns: Scalar) -> Scalar:
    """The sine of an angle that is given in turns, as float64."""
    halves = apply("rint", turns * 2)
    r = convert((turns - halves * 0.5) * math.tau, FLOAT32)
    y = fma(r * r * r, _polynomial(r * r, SINE), r)
    half = convert(halves, FLOAT32) * 0.5
    return select(apply("equal", apply("rint", half), half), y, -y)


def _turns(x: Scalar) -> Scalar:
    """Converts radians to turns, less an integer number of them. It is exact however large x is."""
    parts = [convert(x, FLOAT64) * piece for piece in TURNS]
    first, *rest = [part - apply("rint", part) for part in parts[:-2]] + parts[-2:]
    return sum(rest, first)


def sin(x: Scalar) -> Scalar:
    return select(apply("equal", x, 0), x, _sine(_turns(x)))


def cos(x: Scalar) -> Scalar:
    y = _sine(_turns(x) + 0.25)
    return select(apply("absolute", x) < 2.0**-12, 1, y)


def tan(x: Scalar) -> Scalar:
    turns = _turns(x)
    return select(apply("absolute", x) < 2.0**-12, x, _sine(turns) / _sine(turns + 0.25))


def _angle(y: Scalar, x: Scalar) -> Scalar:
    """The angle of a point in the first quadrant, in float64.

    It is measured from the nearest of the axes and the diagonal.
    """
    eighth = math.tan(math.pi / 8)
    is_low, is_high = y < x * eighth, x < y * eighth
    over = select(is_low, y, select(is_high, -x, y - x))
    t = over / select(is_low, x, select(is_high, y, y + x))
    start = select(is_low, 0, select(is_high, math.pi / 2, Immediate(math.pi / 4, FLOAT64)))
    return fma(t, _polynomial(t * t, ARCTANGENT), start)


def atan(x: Scalar) -> Scalar:
    angle = _angle(convert(apply("absolute", x), FLOAT64), Immediate(1, FLOAT64))
    return _with_sign_of(x, convert(angle, FLOAT32))


def _legs(x: Scalar) -> tuple[Scalar, Scalar]:
    """The legs |x| and sqrt(1 - x**2) of a right triangle with hypotenuse 1, in float64."""
    size = convert(apply("absolute", x), FLOAT64)
    return size, apply("sqrt", fma(size, -size, 1))


def asin(x: Scalar) -> Scalar:
    return _with_sign_of(x, convert(_angle(*_legs(x)), FLOAT32))


def acos(x: Scalar) -> Scalar:
    angle = _angle(*_legs(x)[::-1])
    return convert(select(x < 0, -angle + math.pi, angle), FLOAT32)


def hypot(a: Scalar, b: Scalar) -> Scalar:
    x, y = convert(a, FLOAT64), convert(b, FLOAT64)
    is_infinite = apply("bit_or", *[apply("equal", apply("absolute", z), math.inf) for z in (a, b)])
    return select(is_infinite, math.inf, convert(apply("sqrt", fma(x, x, y * y)), FLOAT32))


# Powers go through float64, so that a result that float32 can hold comes out exactly.


def _power_of_size(x: Scalar, exponent: Scalar) -> Scalar:
    """Raises |x| to a float64 exponent."""
    size = apply("absolute", x)
    n, f = (convert(part, FLOAT64) for part in _split_binary(size))
    s = f / (f + 2)
    logarithm = _logarithm(convert(size, FLOAT64), fma(s, _polynomial(s * s, WIDE_LOG2), n))
    z = apply("minimum", apply("maximum", logarithm * exponent, -200.0), 200.0)
    integer = apply("rint", z)
    count = convert(select(apply("equal", z, z), integer, 0), INT32)
    half = apply("shift_right", count, 1)
    first, second = (convert(_two_to_the(part), FLOAT64) for part in (half, count - half))
    return convert(_polynomial(z - integer, WIDE_EXP2) * first * second, FLOAT32)


def cbrt(x: Scalar) -> Scalar:
    return _with_sign_of(x, _power_of_size(x, Immediate(1 / 3, FLOAT64)))


def power(x: Scalar, exponent: Scalar) -> Scalar:
    def is_integer(number: Scalar) -> Scalar:
        return apply("equal", apply("rint", number), number)

    y = _power_of_size(x, convert(exponent, FLOAT64))
    is_one = apply("bit_or", apply("equal", exponent, 0), apply("equal", apply("absolute", x), 1))
    y = select(is_one, 1, y)
    signed = select(is_integer(exponent * 0.5), y, _with_sign_of(x, y))
    is_undefined = apply("bit_and", x < 0, -x < math.inf)
    return select(is_integer(exponent), signed, select(is_undefined, math.nan, y))


OWN_FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    function.__name__: function
    for family in (
        (exp, expm1, log, log2, log10, log1p, erf, hypot, cbrt, power),
        (sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh),
    )
    for function in family
}
