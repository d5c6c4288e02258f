"""The rarer elementwise functions, under the C library's names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refold.ir.composites import Composite
from refold.ir.dtypes import FLOAT32, FLOAT64
from refold.ir.elementwise import (
    Elementwise,
    absolute,
    cast,
    equal,
    erf,
    exp,
    hypot,
    log,
    rint,
    select,
    sign,
    sqrt,
)
from refold.ir.graph import Gradients, Value
from refold.ir.views import Fill, full_like


def _unary(
    name: str, numpy: Callable[..., Any], slope: Callable[[Value, Value], Value], cost: int = 70
) -> Elementwise:
    """Declares a function of one float.

    `slope` is its derivative, given the output and the input.
    """
    return Elementwise(name, numpy, lambda dy, y, x: [dy * slope(y, x)], cost=cost)


def _total(function: Callable[[float], float], at_pole: Callable[[float], float]) -> Any:
    """Vectorizes a function of `math`, with `at_pole` where Python raises and C gives an infinity
    or NaN."""

    def each(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return at_pole(x)

    return np.vectorize(each, otypes=[float])


tan = _unary("tan", np.tan, lambda y, x: y * y + 1)
asin = _unary("asin", np.arcsin, lambda y, x: 1 / sqrt(1 - x * x))
acos = _unary("acos", np.arccos, lambda y, x: -1 / sqrt(1 - x * x))
atan = _unary("atan", np.arctan, lambda y, x: 1 / (x * x + 1))
sinh: Elementwise = _unary("sinh", np.sinh, lambda y, x: cosh(x))
cosh: Elementwise = _unary("cosh", np.cosh, lambda y, x: sinh(x))
asinh = _unary("asinh", np.arcsinh, lambda y, x: 1 / hypot(x, 1))
acosh = _unary("acosh", np.arccosh, lambda y, x: 1 / (sqrt(x - 1) * sqrt(x + 1)))
atanh = _unary("atanh", np.arctanh, lambda y, x: 1 / (1 - x * x))
cbrt = _unary("cbrt", np.cbrt, lambda y, x: 1 / (y * y * 3))
lgamma = _unary(
    "lgamma", _total(math.lgamma, lambda x: math.inf), lambda y, x: digamma(x), cost=300
)
tgamma = _unary(
    "tgamma",
    _total(math.gamma, lambda x: math.nan if x <= -1 else math.copysign(math.inf, x)),
    lambda y, x: y * digamma(x),
    cost=300,
)


def digamma(x: Value) -> Value:
    """The derivative of `lgamma`.

    Reflects to above 1/2, and steps up to where Stirling's series is accurate.
    """
    wide = cast(x, FLOAT64)
    reflected = wide < 0.5
    start = select(reflected, 1 - wide, wide)
    steps = 8
    far = start + steps
    q = 1 / (far * far)
    total = log(far) - 0.5 / far - q * (1 / 12 - q * (1 / 120 - q * (1 / 252 - q / 240)))
    for step in range(steps):
        total = total - 1 / (start + step)
    fraction = select(wide < -0.5, wide - rint(wide), wide)
    total = select(reflected, total - math.pi / tan(fraction * math.pi), total)
    return cast(select(equal(fraction, 0) & (wide < 0), math.nan, total), x.dtype)


@dataclass(frozen=True)
class CubeRoot(Composite):
    """A cube root that is exact for a perfect cube, which `cbrt` can miss.

    Such a root has few enough bits that rounding to float32 finds it.
    """

    def expand(self, x: Value) -> Value:
        root = cbrt(cast(x, FLOAT64))
        if x.dtype != FLOAT64:
            return cast(root, x.dtype)
        short = cast(cast(root, FLOAT32), FLOAT64)
        return select(equal(short * short * short, x), short, root)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [dy / (y * y * 3)]


def integer_power(base: Value, exponent: Value) -> Value:
    """Raises integers to a power by repeated squaring. It wraps, and a negative power divides."""
    bits = 8 * exponent.dtype.itemsize
    if isinstance(exponent.op, Fill):
        bits = int(exponent.op.value).bit_length()
    total, square, rest = full_like(base, 1), base, exponent
    for _ in range(bits):
        half = rest / 2
        total = select(equal(half + half, rest), total, total * square)
        square, rest = square * square, half
    return select(equal(absolute(base), 1), total, select(exponent < 0, 0, total))


def _inverse_erf_slope(y: Value) -> Value:
    return exp(y * y) * (math.sqrt(math.pi) / 2)


@dataclass(frozen=True)
class InverseErf(Composite):
    """The inverse of `erf`: Winitzki's estimate, good to three digits, then Newton's method."""

    def expand(self, x: Value) -> Value:
        size, a = absolute(cast(x, FLOAT64)), 0.147
        tail = log(1 - size * size)
        middle = tail / 2 + 2 / (math.pi * a)
        y = estimate = sqrt(absolute(sqrt(middle * middle - tail / a) - middle))
        for _ in range(3):
            y = y - (erf(y) - size) * _inverse_erf_slope(y)
        return select(equal(x, 0), x, cast(select(size < 1, y, estimate), x.dtype) * sign(x))

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [dy * _inverse_erf_slope(y)]
