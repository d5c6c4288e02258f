"""Operators without inputs. Their `ctx` is ignored: a graph runs where it is bound."""

import math

from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.types import FLOAT32, FLOAT64, INT64, DType, Shape, require
from refold.ir.views import full, iota
from refold.mx.ops import shaping
from refold.mx.ops.attributes import Count, Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, chosen_dtype, open_sizes


def _declared_shape(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    outputs[0].learn_shape(open_sizes(settings.shape))


_FILLED = {"shapes": _declared_shape, "dtypes": chosen_dtype(), "inferred_shape": True}


@operator("_full", **_FILLED)
def filled(*, shape: Shape = (), ctx: str = "", dtype: DType = FLOAT32, value: float) -> Value:
    require(min(shape, default=0) >= 0, f"shape {shape} has a negative size")
    return full(shape, value, dtype)


@operator("_zeros", **_FILLED)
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
    steps = cast(iota((max(math.ceil((stop - start) / step), 0),), INT64), FLOAT64)
    return shaping.repeat(cast(steps * step + start, dtype), repeats=repeat)
