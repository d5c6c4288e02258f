"""Operators that reduce axes away. Where none is left, the result has shape (1,)."""

import functools
from collections.abc import Callable, Sequence

from refold.ir import elementwise as ew
from refold.ir.dtypes import BOOL, INT64, DType
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.reductions import reduce, reduce_max, reduce_mean, reduce_min, reduce_sum
from refold.ir.types import Shape, require
from refold.ir.views import reshape
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import chosen_dtype, derived_dtype
from refold.ops import reductions
from refold.ops.reductions import first_largest, first_smallest, variance
from refold.ops.shapes import axis_of

Reducer = Callable[[Value, Sequence[int]], Value]


def _reduced(
    reducer: Reducer, x: Value, axis: Shape | None, keepdims: bool, exclude: bool = False
) -> Value:
    named = {axis_of(number, x.rank) for number in axis or ()}
    require(len(named) == len(axis or ()), f"axis {axis} names an axis twice")
    axes = [number for number in range(x.rank) if not named or (number in named) != exclude]
    kept = [size for number, size in enumerate(x.shape) if number not in axes]
    result = reducer(x, axes)
    return result if keepdims else reshape(result, kept or [1])


def _reduction(reducer: Reducer, *names: str) -> None:
    @operator(*names, probed=True)
    def lower(
        data: Value, *, axis: Shape | None = None, keepdims: bool = False, exclude: bool = False
    ) -> Value:
        return _reduced(reducer, data, axis, keepdims, exclude)


def _of_something(reducer: Reducer) -> Reducer:
    def checked_reducer(x: Value, axes: Sequence[int]) -> Value:
        require(x.size > 0, "an empty array has no largest or smallest element")
        return reducer(x, axes)

    return checked_reducer


_reduction(reduce_sum, "sum", "sum_axis")
_reduction(reduce_mean, "mean")
_reduction(_of_something(reduce_max), "max", "max_axis")
_reduction(_of_something(reduce_min), "min", "min_axis")
_reduction(lambda x, axes: reduce(ew.multiply, x, axes), "prod")
_reduction(lambda x, axes: reduce_sum(select(ew.equal(x, x), x, 0), axes), "nansum")
_reduction(lambda x, axes: reduce(ew.multiply, select(ew.equal(x, x), x, 1), axes), "nanprod")


@operator("norm", dtypes=chosen_dtype("out_dtype"))
def norm(
    data: Value,
    *,
    ord: int = 2,
    axis: Shape | None = None,
    out_dtype: DType | None = None,
    keepdims: bool = False,
) -> Value:
    total = _reduced(functools.partial(reductions.norm, order=ord), data, axis, keepdims)
    return cast(total, data.dtype if out_dtype is None else out_dtype)


def _search(find: Callable[[Value, int], Value], name: str) -> None:
    @operator(name)
    def lower(data: Value, *, axis: int | None = None, keepdims: bool = False) -> Value:
        if axis is None:
            found = find(reshape(data, (data.size,)), 0)
            found = reshape(found, (1,) * data.rank) if keepdims else found
        else:
            found = _reduced(lambda x, axes: find(x, axes[0]), data, (axis,), keepdims)
        return cast(found, data.dtype)


_search(first_largest, "argmax")
_search(first_smallest, "argmin")


@operator("argmax_channel")
def argmax_channel(data: Value) -> Value:
    return cast(_reduced(lambda x, axes: first_largest(x, axes[0]), data, (1,), False), data.dtype)


@operator("moments", outputs=lambda _: ["output0", "output1"])
def moments(data: Value, *, axes: Shape | None = None, keepdims: bool = False) -> list[Value]:
    return [_reduced(reducer, data, axes, keepdims) for reducer in (reduce_mean, variance)]


def _summed_as(chosen: DType | None, given: DType) -> DType:
    return chosen or (INT64 if given == BOOL else given)


@operator(
    *("_np_cumsum", "cumsum", "_npi_cumsum"),
    dtypes=derived_dtype(lambda settings, given: _summed_as(settings.dtype, given)),
)
def cumsum(a: Value, *, axis: int | None = None, dtype: DType | None = None) -> Value:
    x = cast(reshape(a, (a.size,)) if axis is None else a, _summed_as(dtype, a.dtype))
    return reductions.running_sum(x, axis_of(axis or 0, x.rank))
