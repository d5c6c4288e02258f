"""Pooling."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np

from refold.ir.composites import MaxPool, sum_pool, widen
from refold.ir.elementwise import cast, maximum, minimum, select, sqrt
from refold.ir.graph import Value
from refold.ir.indexing import gather
from refold.ir.reductions import reduce_mean, reduce_sum
from refold.ir.special import CubeRoot
from refold.ir.types import INT64, Axes, Shape, index_type, require
from refold.ir.views import iota, reshape
from refold.ir.windows import Window
from refold.mx.ops.layers import Layout, channel_axis, sliding
from refold.mx.ops.reductions import first_largest
from refold.mx.ops.registry import operator
from refold.mx.ops.shaping import along


@operator("Pooling", "Pooling_v1", probed=True)
def pooling(
    data: Value,
    *,
    kernel: Shape = (),
    pool_type: Literal["avg", "lp", "max", "sum"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["full", "same", "valid"] = "valid",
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
            return _global_max(data, axes)
        if pool_type == "avg":
            return reduce_mean(data, axes)
        return _norm(data, exponent, lambda x: reduce_sum(x, axes))
    require(len(kernel) == data.rank - 2, f"kernel must have {data.rank - 2} sizes, not {kernel}")
    window = _extended(sliding(kernel, stride, (), pad, first_axis), data.shape, pooling_convention)
    if pool_type == "max":
        return _lowest_where_empty(MaxPool(window)(data), data.shape, window)
    if pool_type == "avg":
        total = sum_pool(widen(data) if data.dtype.kind == "f" else cast(data, INT64), window)
        return cast(total / _areas(total, data.shape, window, count_include_pad), data.dtype)
    return _norm(data, exponent, lambda x: sum_pool(x, window))


def _global_max(x: Value, axes: Axes) -> Value:
    """Picks the first maximum, since a plain reduction would give every tie the gradient."""
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    flat = reshape(x, (*before, math.prod(x.shape[axis] for axis in axes), *after))
    largest = gather(flat, first_largest(flat, axes[0]), axes[0])
    return reshape(largest, before + (1,) * len(axes) + after)


def _lowest_where_empty(y: Value, shape: Shape, window: Window) -> Value:
    """The maximum of nothing but padding is the lowest finite number. Integers have it already."""
    for axis, taps, stride, pad in zip(
        window.axes, window.size, window.stride, window.before, strict=True
    ):
        count, size = y.shape[axis], shape[axis]
        if y.dtype.kind == "f" and (pad >= taps or (count - 1) * stride - pad >= size):
            starts = along(_starts(count, stride, pad, taps), axis, y.rank)
            y = select((starts <= -taps) | (starts >= size), float(np.finfo(y.dtype).min), y)
    return y


def _starts(count: int, stride: int, pad: int, taps: int) -> Value:
    """Where each window begins, in a type that also holds where it ends."""
    return iota((count,), index_type(count * stride + pad + taps)) * stride - pad


def _norm(x: Value, exponent: int | None, total: Callable[[Value], Value]) -> Value:
    """The root of a sum of powers, which keep their signs."""
    require(exponent in (1, 2, 3), f"p_value must be 1, 2 or 3, not {exponent}")
    if exponent == 1:
        return total(x)
    wide = widen(x)
    squares = wide * wide
    root = sqrt(total(squares)) if exponent == 2 else CubeRoot()(total(squares * wide))
    return cast(root, x.dtype)


def _extended(window: Window, shape: Shape, convention: str) -> Window:
    """Pads the far end for the windows that "full" and "same" add."""
    if convention == "valid":
        return window
    require(convention == "full" or not any(window.before), "'same' pooling cannot have a pad")
    after = []
    for axis, taps, stride, pad in zip(
        window.axes, window.size, window.stride, window.before, strict=True
    ):
        room = shape[axis] + 2 * pad - taps
        last = -(-room // stride) if convention == "full" else (shape[axis] - 1) // stride
        after.append(pad + max(last * stride - room, 0))
    return replace(window, after=tuple(after))


def _areas(total: Value, shape: Shape, window: Window, with_padding: bool | None) -> Value | float:
    """How many elements each window averages. What `_extended` added never counts."""
    areas: Value | float = 1
    for axis, taps, stride, pad in zip(
        window.axes, window.size, window.stride, window.before, strict=True
    ):
        margin = 0 if with_padding is False else pad
        low, high, count = -margin, shape[axis] + margin, total.shape[axis]
        if low <= -pad and (count - 1) * stride - pad + taps <= high:
            areas = areas * taps
            continue
        starts = _starts(count, stride, pad, taps)
        lengths = maximum(minimum(starts + taps, high) - maximum(starts, low), 1)
        areas = along(cast(lengths, total.dtype), axis, total.rank) * areas
    return areas
