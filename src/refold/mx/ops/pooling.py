"""Pooling."""

import math
from typing import Literal

from refold.ir import views
from refold.ir.composites import sum_pool
from refold.ir.graph import Value
from refold.ir.reductions import reduce_max, reduce_mean, reduce_sum
from refold.ir.types import Shape, require
from refold.ir.windows import Unfold
from refold.mx.ops.layers import Layout, channel_axis
from refold.mx.ops.registry import operator
from refold.ops.convolution import sliding
from refold.ops.pooling import (
    Convention,
    average_pool,
    extended,
    global_max_pool,
    max_pool,
    power_pool,
)
from refold.ops.shapes import drop_axis


@operator("Pooling", probed=True)
def pooling(
    data: Value,
    *,
    kernel: Shape = (),
    pool_type: Literal["avg", "lp", "max", "sum"] = "max",
    global_pool: bool = False,
    pooling_convention: Convention = "valid",
    stride: Shape = (),
    pad: Shape = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: Layout = None,
    output_size: Shape | None = None,
) -> Value:
    require(output_size is None, "output_size belongs to contrib.AdaptiveAvgPooling2D")
    require(3 <= data.rank <= 5, "data must have 3 to 5 dimensions")
    first_axis = 2 if channel_axis(layout, data.rank) == 1 else 1
    exponent = p_value if pool_type == "lp" else 1
    if global_pool:
        axes = tuple(range(first_axis, first_axis + data.rank - 2))
        if pool_type == "max":
            return global_max_pool(data, axes)
        if pool_type == "avg":
            return reduce_mean(data, axes)
        return power_pool(data, exponent, lambda x: reduce_sum(x, axes))
    require(len(kernel) == data.rank - 2, f"kernel must have {data.rank - 2} sizes, not {kernel}")
    window = extended(sliding(kernel, stride, (), pad, first_axis), data.shape, pooling_convention)
    if pool_type == "max":
        return max_pool(data, window)
    if pool_type == "avg":
        return average_pool(data, window, count_include_pad is not False)
    return power_pool(data, exponent, lambda x: sum_pool(x, window))


@operator("Pooling_v1", probed=True)
def old_pooling(
    data: Value,
    *,
    kernel: Shape = (),
    pool_type: Literal["avg", "max", "sum"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["full", "valid"] = "valid",
    stride: Shape = (),
    pad: Shape = (),
) -> Value:
    """Unlike `Pooling`, it pads with zeros even for a maximum, gives the gradient to every element
    that ties for one, and always divides an average by the size of the whole kernel."""
    require(data.rank in (4, 5), "data must have 4 or 5 dimensions")
    if global_pool:
        kernel, stride, pad = data.shape[2:], (), ()
    require(len(kernel) == data.rank - 2, f"kernel must have {data.rank - 2} sizes, not {kernel}")
    for axis, width in enumerate(sliding(kernel, stride, (), pad).before, 2):
        data = views.pad(data, axis, width, width)
    window = extended(sliding(kernel, stride), data.shape, pooling_convention)
    if pool_type == "max":
        return drop_axis(reduce_max(Unfold(window, -math.inf)(data), [0]), 0)
    total = sum_pool(data, window)
    return total / window.taps if pool_type == "avg" else total
