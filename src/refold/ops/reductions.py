"""Reductions that are more than one primitive. Each keeps its axes, with size 1."""

import math
from collections.abc import Sequence

from refold.ir import elementwise as ew
from refold.ir.checks import checked
from refold.ir.composites import EuclideanNorm, widen
from refold.ir.dtypes import FLOAT64, INT64, index_type
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.host import ArgSort
from refold.ir.indexing import gather, take
from refold.ir.reductions import (
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
    sum_products,
)
from refold.ir.scans import RunningSum
from refold.ir.types import require
from refold.ir.views import positions_along, reshape, slice_axis, transpose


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


def vector_norm(x: Value, axes: Sequence[int], order: float) -> Value:
    """The norm of any order, infinite ones too. Order 0 counts the elements that are not zero."""
    if order in (1, 2):
        return cast(norm(x, axes, int(order)), x.dtype)
    if order == 0:
        return reduce_sum(cast(ew.not_equal(x, 0), x.dtype), axes)
    if math.isinf(order):
        return (reduce_max if order > 0 else reduce_min)(ew.absolute(x), axes)
    return ew.power(reduce_sum(ew.power(ew.absolute(x), order), axes), 1 / order)


def weighted_mean(x: Value, weights: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean, and the sum of the weights."""
    total = reduce_sum(weights, axes)
    return sum_products(x, weights, axes) / total, total


def percentiles(x: Value, percents: Value, axes: Sequence[int], method: str) -> Value:
    """NumPy's `percentile`. The result has the axes of `percents`, and then one for the rest."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    require(count > 0, "an empty axis has no percentiles")
    columns = reshape(transpose(x, [*axes, *kept]), (count, x.size // count))
    ordered = gather(columns, ArgSort(0)(columns), 0)
    valid = (percents >= 0) & (percents <= 100)
    percents = checked(percents, valid, "a percentile must be from 0 to 100, not {}")
    place = cast(percents, FLOAT64) * (count - 1) / 100
    first = {"higher": ew.ceil, "nearest": ew.rint}.get(method, ew.floor)(place)
    y = take(ordered, cast(first, INT64), 0)
    if method in ("linear", "midpoint"):
        above = take(ordered, cast(ew.ceil(place), INT64), 0)
        share = reshape(cast(place - first, x.dtype), (*place.shape, 1))
        y = select(ew.equal(above, y), y, y + (above - y) * (share if method == "linear" else 0.5))
    largest = reshape(slice_axis(ordered, 0, -1, None), ordered.shape[1:])  # NaN sorts last
    return select(ew.equal(largest, largest), y, largest)
