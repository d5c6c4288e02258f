"""Tests of numbers. Each gives bool."""

import math

from refold.ir.composites import widen
from refold.ir.dtypes import BOOL, FLOAT64, INT32
from refold.ir.elementwise import absolute, cast, equal, not_equal
from refold.ir.graph import Value
from refold.ir.reductions import reduce_min
from refold.ir.views import full, reshape


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def is_infinite(x: Value) -> Value:
    return equal(absolute(x), math.inf) if x.dtype.kind == "f" else full(x.shape, False, BOOL)


def is_finite(x: Value) -> Value:
    return absolute(x) < math.inf if x.dtype.kind == "f" else full(x.shape, True, BOOL)


def is_close(a: Value, b: Value, relative: float, margin: float, equal_nan: bool) -> Value:
    """NumPy's `isclose`: the tolerance is relative to `b`, and an infinity is near only itself."""
    x, y = (widen(v) if v.dtype.kind == "f" else cast(v, FLOAT64) for v in (a, b))
    near = (absolute(x - y) <= absolute(y) * relative + margin) & is_finite(y) | equal(x, y)
    if equal_nan:
        return near | (is_nan(x) & is_nan(y))
    return near


def everywhere(holds: Value) -> Value:
    """Whether all elements are true, with no axes."""
    return reshape(reduce_min(cast(holds, INT32), range(holds.rank)), ()) > 0
