"""Reductions that are more than one primitive. Each keeps its axes, with size 1."""

from collections.abc import Sequence

from refold.ir import elementwise as ew
from refold.ir.composites import EuclideanNorm, widen
from refold.ir.dtypes import FLOAT64, index_type
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.reductions import (
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
    sum_products,
)
from refold.ir.scans import RunningSum
from refold.ir.types import require
from refold.ir.views import positions_along


def first_largest(x: Value, axis: int) -> Value:
    """The index at which an axis first reaches its maximum, which is NaN if any element is."""
    return _first(x, reduce_max(x, [axis]), axis)


def first_smallest(x: Value, axis: int) -> Value:
    return _first(x, reduce_min(x, [axis]), axis)


def _first(x: Value, extreme: Value, axis: int) -> Value:
    size = x.shape[axis]
    require(size > 0, "cannot search an empty axis")
    beaten = ew.not_equal(x, extreme) & ew.equal(x, x)
    positions = positions_along(axis, x.shape, index_type(size))
    return reduce_min(select(beaten, size, positions), [axis])


def variance(x: Value, axes: Sequence[int]) -> Value:
    centred = widen(x) - reduce_mean(widen(x), axes)
    return cast(reduce_mean(centred * centred, axes), x.dtype)


def norm(x: Value, axes: Sequence[int], order: int) -> Value:
    """The L1 or L2 norm, as a float of at least 32 bits."""
    require(order in (1, 2), f"ord must be 1 or 2, not {order}")
    x = widen(x) if x.dtype.kind == "f" else cast(x, FLOAT64)
    return reduce_sum(ew.absolute(x), axes) if order == 1 else EuclideanNorm(tuple(axes))(x)


def running_sum(x: Value, axis: int) -> Value:
    return cast(RunningSum(axis)(widen(x)), x.dtype)


def length(x: Value, axes: Sequence[int]) -> Value:
    """The Euclidean norm, with a gradient of 0 where it is 0."""
    squares = sum_products(x, x, axes)
    return select(ew.equal(squares, 0), 0, ew.sqrt(select(ew.equal(squares, 0), 1, squares)))
