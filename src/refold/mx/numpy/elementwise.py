"""Functions of each element. On numbers alone they give a number."""

from collections.abc import Callable
from typing import Any

import numpy as onp

from refold.mx.compat.exceptions import InvalidValue
from refold.mx.numpy.fallback import in_numpy
from refold.mx.numpy.multiarray import BINARY, NUMBER, apply, binary, ndarray, operand, plain

_UNARY = """
    absolute arccos arccosh arcsin arcsinh arctan arctanh bitwise_not cbrt ceil cos cosh degrees exp
    expm1 fix floor isfinite isinf isnan isneginf isposinf log log10 log1p log2 logical_not negative
    radians reciprocal rint sign sin sinh sqrt square tan tanh trunc
"""
_SYNONYMS = {
    "absolute": "abs fabs",
    "arccos": "acos",
    "arccosh": "acosh",
    "arcsin": "asin",
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctan2": "atan2",
    "arctanh": "atanh",
    "around": "round round_",
    "bitwise_not": "invert bitwise_invert",
    "degrees": "rad2deg",
    "left_shift": "bitwise_left_shift",
    "mod": "remainder",
    "power": "pow",
    "radians": "deg2rad",
    "right_shift": "bitwise_right_shift",
    "true_divide": "divide",
}


def _unary(name: str) -> Callable[..., Any]:
    op = f"_npi_{name}"

    def call(x: Any, out: Any = None) -> Any:
        if type(x) is not ndarray and isinstance(x, NUMBER):
            return getattr(onp, name)(x)
        return apply(op, operand(x), out=out)

    call.__name__ = call.__qualname__ = name
    return call


def _binary(name: str) -> Callable[..., Any]:
    def call(x1: Any, x2: Any, out: Any = None) -> Any:
        return binary(name, x1, x2, out)

    call.__name__ = call.__qualname__ = name
    return call


def positive(x: Any, out: Any = None) -> Any:
    return x if isinstance(x, NUMBER) else apply("_npi_copy", operand(x), out=out)


def around(x: Any, decimals: int = 0, out: Any = None) -> Any:
    """Rounds halves to the even neighbour."""
    if isinstance(x, NUMBER):
        return onp.around(plain(x), decimals)
    return apply("_npi_around", operand(x), decimals=decimals, out=out)


def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None) -> Any:
    if a_min is None and a_max is None:
        raise InvalidValue("clip needs a_min or a_max")
    low, high = -onp.inf if a_min is None else a_min, onp.inf if a_max is None else a_max
    if isinstance(low, NUMBER) and isinstance(high, NUMBER) and not isinstance(a, NUMBER):
        return apply("clip", operand(a), a_min=plain(low), a_max=plain(high), out=out)
    if a_min is None or a_max is None:
        return binary("minimum", a, high, out) if a_min is None else binary("maximum", a, low, out)
    return binary("minimum", binary("maximum", a, low), high, out)


def nan_to_num(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if isinstance(x, NUMBER):
        return onp.nan_to_num(plain(x), nan=nan, posinf=posinf, neginf=neginf)
    x = operand(x)
    out = None if copy else x
    return apply("_npi_nan_to_num", x, nan=nan, posinf=posinf, neginf=neginf, out=out)


def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return in_numpy(onp.nonzero, condition)
    if x is None or y is None:
        raise InvalidValue("where takes both x and y, or neither")
    if isinstance(condition, NUMBER):
        return x if condition else y
    condition = operand(condition, y if isinstance(x, NUMBER) else x)
    if isinstance(x, NUMBER) and isinstance(y, NUMBER):
        return apply("_npi_where_scalar2", condition, x=float(x), y=float(y))
    if isinstance(x, NUMBER):
        return apply("_npi_where_lscalar", condition, operand(y, condition), scalar=plain(x) * 1)
    if isinstance(y, NUMBER):
        return apply("_npi_where_rscalar", condition, operand(x, condition), scalar=plain(y) * 1)
    return apply("_npi_where", condition, operand(x, condition), operand(y, condition))


def polyval(p: Any, x: Any) -> Any:
    return apply("_npi_polyval", operand(p, x), operand(x, p))


FUNCTIONS = {name: _unary(name) for name in _UNARY.split()}
FUNCTIONS |= {name: _binary(name) for name in BINARY}
FUNCTIONS |= {f.__name__: f for f in (around, clip, nan_to_num, polyval, positive, where)}
FUNCTIONS |= {other: FUNCTIONS[name] for name in _SYNONYMS for other in _SYNONYMS[name].split()}
