"""float32 exp, logarithms, tanh and erf, from arithmetic that any vector unit has.

Each is within 4 units in the last place, and right at zero, infinity and NaN. The polynomials of
exp and erf are minimax fits over the ranges named; that of log is its series.
"""

import math
from collections.abc import Callable, Sequence

from refold.codegen.scalar import Immediate, Scalar, apply, convert, fma, reinterpret, select
from refold.ir.dtypes import FLOAT32, INT32

LN2_HIGH = 0.693359375  # has so few bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
LOG10_2_HIGH = 0.30078125  # likewise
LOG10_2_LOW = math.log10(2) - LOG10_2_HIGH
ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which lands in the low bits
SIGN_BIT = -(2**31)
BITS_OF_ONE = 0x3F800000
BITS_OF_ROOT_HALF = 0x3F3504F3

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
EXP = (0.5, 0.16666543, 0.04166628, 0.008366602, 0.0013946479)
# (log((1 + s) / (1 - s)) - 2 * s) / s**3, in s**2
LOG = (2 / 3, 2 / 5, 2 / 7, 2 / 9)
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
    """(n, e) such that exp(x) is 2**n * (1 + e)."""
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    whole = reinterpret(rounded, INT32) - reinterpret(Immediate(ROUNDER, FLOAT32), INT32)
    return whole, fma(r * r, _polynomial(r, EXP), r)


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
    """For x <= 0 or NaN, in fewer steps. What would be subnormal, and slow to multiply, is 0."""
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


def _split_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """(n, r) such that a positive, finite x is 2**n * exp(r). A power of two has r = 0."""
    subnormal = x < 2.0**-126
    bits = reinterpret(select(subnormal, x * 2.0**23, x), INT32)
    power = apply("shift_right", bits - BITS_OF_ROOT_HALF, 23)
    f = reinterpret(bits - apply("shift_left", power, 23), FLOAT32) - 1
    n = convert(power, FLOAT32) - select(subnormal, Immediate(23, FLOAT32), 0)
    s = f / (f + 2)
    return n, fma(-s, fma(-(s * s), _polynomial(s * s, LOG), f), f)


def _logarithm(x: Scalar, y: Scalar) -> Scalar:
    """`y` where x is positive and finite."""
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


OWN_FUNCTIONS: dict[str, Callable[[Scalar], Scalar]] = {
    function.__name__: function for function in (exp, log, log2, log10, tanh, erf)
}
