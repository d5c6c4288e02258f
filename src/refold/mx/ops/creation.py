"""Operators that read no values. Their `ctx` is ignored: a graph runs where it is bound."""

import math

from refold.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from refold.ir.elementwise import cast, equal, select
from refold.ir.graph import Value
from refold.ir.types import Count, Shape, require
from refold.ir.views import full, iota
from refold.mx.ops import shaping
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, chosen_dtype, fixed_dtype, open_sizes
from refold.ops.shapes import axis_of, vector


def declared_shape(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    outputs[0].learn_shape(open_sizes(settings.shape))


_FILLED = {"shapes": declared_shape, "dtypes": chosen_dtype(), "inferred_shape": True}


@operator("_full", **_FILLED)
def filled(*, shape: Shape = (), ctx: str = "", dtype: DType = FLOAT32, value: float) -> Value:
    require(min(shape, default=0) >= 0, f"shape {shape} has a negative size")
    return full(shape, value, dtype)


@operator("_zeros", "_zeros_without_dtype", **_FILLED)
def zeros(*, shape: Shape = (), ctx: str = "", dtype: DType = FLOAT32) -> Value:
    return filled(shape=shape, dtype=dtype, value=0)


@operator("_ones", **_FILLED)
def ones(*, shape: Shape = (), ctx: str = "", dtype: DType = FLOAT32) -> Value:
    return filled(shape=shape, dtype=dtype, value=1)


@operator("_arange", dtypes=chosen_dtype())
def arange(
    *,
    start: float,
    stop: float | None = None,
    step: float = 1,
    repeat: Count = 1,
    infer_range: bool = False,
    ctx: str = "",
    dtype: DType = FLOAT32,
) -> Value:
    require(not (infer_range and stop is None), "infer_range is not supported; give stop")
    start, stop = (0, start) if stop is None else (start, stop)
    require(step != 0 and math.isfinite((stop - start) / step), "the range never ends")
    if start % 1 or stop % 1 or step % 1:
        count = math.ceil((stop - start) / step)
    else:  # exact past 2**53
        count = -((int(start) - int(stop)) // int(step))
    steps = iota((max(count, 0),), INT64)
    return shaping.repeat(_progression(steps, start, step, dtype), repeats=repeat)


def _progression(steps: Value, start: float, step: float, dtype: DType) -> Value:
    """Computes `start + steps * step`. For an integer type, `start` and `step` lose their fractions
    first, as in MXNet."""
    return cast(cast(steps, dtype if dtype.kind in "iu" else FLOAT64) * step + start, dtype)


@operator("_contrib_arange_like")
def arange_like(
    data: Value,
    *,
    start: float = 0,
    step: float = 1,
    repeat: Count = 1,
    ctx: str = "",
    axis: int | None = None,
) -> Value:
    shape = data.shape if axis is None else (data.shape[axis_of(axis, data.rank)],)
    return _progression(iota(shape, INT64) / repeat, start, step, data.dtype)


@operator("_linspace", dtypes=chosen_dtype())
def linspace(
    *,
    start: float,
    stop: float,
    num: Count,
    endpoint: bool = True,
    ctx: str = "",
    dtype: DType = FLOAT32,
) -> Value:
    step = (stop - start) / max(num - endpoint, 1)
    steps = iota((num,), INT64)
    points = cast(steps, FLOAT64) * step + start
    return cast(select(equal(steps, max(num - endpoint, 1)), stop, points), dtype)


@operator("_eye", dtypes=chosen_dtype())
def eye(*, N: Count, M: int = 0, k: int = 0, ctx: str = "", dtype: DType = FLOAT32) -> Value:
    require(M >= 0, f"M cannot be {M}")
    return cast(equal(iota((N, 1), INT64) + k, iota((1, M or N), INT64)), dtype)


@operator("shape_array", dtypes=fixed_dtype(INT64))
def shape_array(data: Value) -> Value:
    return vector(data.shape, INT64)


@operator("size_array", dtypes=fixed_dtype(INT64))
def size_array(data: Value) -> Value:
    return vector([data.size], INT64)
