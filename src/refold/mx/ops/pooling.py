"""Pooling."""

from typing import Literal

from refold.ir.composites import sum_pool
from refold.ir.graph import Value
from refold.ir.reductions import reduce_mean, reduce_sum
from refold.ir.types import Shape, require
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


@operator("Pooling", "Pooling_v1", probed=True)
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
