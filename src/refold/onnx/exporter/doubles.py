"""Functions that ONNX Runtime has only in float32, from those that it has in float64."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from refold.ir.dtypes import FLOAT32, FLOAT64
from refold.ir.elementwise import (
    absolute,
    add,
    cast,
    cos,
    exp,
    expm1,
    log,
    log1p,
    minimum,
    select,
    sin,
    sqrt,
)
from refold.ir.graph import Value
from refold.ir.special import atan

_Function = Callable[[Value], Value]

_HUGE = 1e100  # ones vanish beside it, and its square is finite
_ERF_IS_ONE = 5.925  # from here on, once it is rounded


def _odd(function: _Function) -> _Function:
    """Extends a function of numbers that are not negative to an odd function."""

    def extended(x: Value) -> Value:
        size = function(absolute(x))
        return select(x < 0, -size, size)

    return extended


def _atan(x: Value) -> Value:
    """Refines the float32 arctangent, whose error is so small that it equals its tangent."""
    x = minimum(x, _HUGE)
    rough = cast(atan(cast(x, FLOAT32)), FLOAT64)
    sine, cosine = sin(rough), cos(rough)
    return rough + (x * cosine - sine) / (cosine + x * sine)


def _erf(x: Value) -> Value:
    """Gauss-Legendre quadrature. The integrand is even, so half of the points do."""
    points, weights = (column[20:].tolist() for column in np.polynomial.legendre.leggauss(40))
    square = x * x
    terms = (exp(square * (-t * t)) * weight for t, weight in zip(points, weights, strict=True))
    area = reduce(add, terms) * x * (2 / math.sqrt(math.pi))
    return select(x >= _ERF_IS_ONE, 1, minimum(area, 1 - 2**-53))


def _cosh(x: Value) -> Value:
    root = exp(absolute(x) * 0.5)  # exp itself would overflow before the result does
    return root * 0.5 * root + 0.5 / root / root


def _asinh(x: Value) -> Value:
    return select(x > _HUGE, log(x) + math.log(2), log1p(x + x * x / (sqrt(x * x + 1) + 1)))


def _acosh(x: Value) -> Value:
    return select(x > _HUGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


IN_FLOAT64: dict[str, _Function] = {
    "acos": lambda x: _atan(sqrt((1 - x) / (1 + x))) * 2,
    "acosh": _acosh,
    "asin": _odd(lambda x: _atan(x / sqrt((1 - x) * (1 + x)))),
    "asinh": _odd(_asinh),
    "atan": _odd(_atan),
    "atanh": _odd(lambda x: log1p(x * 2 / (1 - x)) * 0.5),
    "cosh": _cosh,
    "erf": _odd(_erf),
    "sinh": _odd(lambda x: select(x > 20, _cosh(x), (expm1(x) - expm1(-x)) * 0.5)),
    "tan": lambda x: sin(x) / cos(x),
}
