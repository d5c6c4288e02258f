"""Pooling."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, TypeAlias

from refold.ir.composites import MaxPool, sum_pool, widen
from refold.ir.dtypes import INT64, index_type
from refold.ir.elementwise import cast, maximum, minimum, select, sqrt
from refold.ir.graph import Value
from refold.ir.indexing import gather, take
from refold.ir.reductions import reduce_mean, reduce_sum
from refold.ir.special import CubeRoot
from refold.ir.types import Axes, Shape, require
from refold.ir.views import full, iota, positions_along, reshape
from refold.ir.windows import Window
from refold.ops.convolution import sliding
from refold.ops.reductions import first_largest
from refold.ops.shapes import along, drop_axis

Convention: TypeAlias = Literal["full", "same", "valid"]


def max_pool(x: Value, window: Window) -> Value:
    return _lowest_where_empty(MaxPool(window)(x), x.shape, window)


def max_pool_with_places(x: Value, window: Window) -> tuple[Value, Value]:
    """Returns each window's maximum, and its offset over the window's axes as if they were one."""
    y, winner = MaxPool(window, always_found=True).apply(x)
    tap = cast(winner, INT64)
    places = full((), 0, INT64)
    taps = window.taps
    for i, axis in enumerate(window.axes):
        taps //= window.size[i]
        start = positions_along(axis, y.shape, INT64) * window.stride[i] - window.before[i]
        places = places * x.shape[axis] + start + tap / taps * window.dilation[i]
        tap -= tap / taps * taps
    return y, places


def with_count(window: Window, shape: Shape, counts: Shape) -> Window:
    """Pads the far ends, if need be, so that it slides over `shape` to give `counts`."""
    after = []
    for i, axis in enumerate(window.axes):
        end = (counts[axis] - 1) * window.stride[i] + (window.size[i] - 1) * window.dilation[i] + 1
        after.append(max(end - window.before[i] - shape[axis], window.after[i]))
    return replace(window, after=tuple(after))


def average_pool(x: Value, window: Window, counts_padding: bool = True) -> Value:
    total = sum_pool(widen(x) if x.dtype.kind == "f" else cast(x, INT64), window)
    return cast(total / _areas(total, x.shape, window, counts_padding), x.dtype)


def global_max_pool(x: Value, axes: Axes) -> Value:
    """Picks the first maximum, since `reduce_max` would give every tie the gradient."""
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    flat = reshape(x, (*before, math.prod(x.shape[axis] for axis in axes), *after))
    largest = gather(flat, first_largest(flat, axes[0]), axes[0])
    return reshape(largest, before + (1,) * len(axes) + after)


def _lowest_where_empty(y: Value, shape: Shape, window: Window) -> Value:
    """Gives the lowest finite float for each window that holds only padding.

    Integers have it already.
    """
    for axis, taps, stride, pad in zip(
        window.axes, window.size, window.stride, window.before, strict=True
    ):
        count, size = y.shape[axis], shape[axis]
        if y.dtype.kind == "f" and (pad >= taps or (count - 1) * stride - pad >= size):
            starts = along(_starts(count, stride, pad, taps), axis, y.rank)
            y = select((starts <= -taps) | (starts >= size), y.dtype.lowest, y)
    return y


def _starts(count: int, stride: int, pad: int, taps: int) -> Value:
    """Where each window begins, in a type that also holds where it ends."""
    return iota((count,), index_type(count * stride + pad + taps)) * stride - pad


def power_pool(x: Value, exponent: int | None, total: Callable[[Value], Value]) -> Value:
    """The root of a sum of powers, which keep their signs."""
    require(exponent in (1, 2, 3), f"p_value must be 1, 2 or 3, not {exponent}")
    if exponent == 1:
        return total(x)
    wide = widen(x)
    squares = wide * wide
    root = sqrt(total(squares)) if exponent == 2 else CubeRoot()(total(squares * wide))
    return cast(root, x.dtype)


def extended(window: Window, shape: Shape, convention: Convention) -> Window:
    """Pads the far end for the windows that "full" and "same" add."""
    if convention == "valid":
        return window
    require(convention == "full" or not any(window.before), "'same' pooling cannot have a pad")
    after = []
    for axis, taps, stride, pad in zip(
        window.axes, window.size, window.stride, window.before, strict=True
    ):
        slack = shape[axis] + 2 * pad - taps
        last = -(-slack // stride) if convention == "full" else (shape[axis] - 1) // stride
        after.append(pad + max(last * stride - slack, 0))
    return replace(window, after=tuple(after))


def _areas(total: Value, shape: Shape, window: Window, counts_padding: bool) -> Value | float:
    """How many elements each window averages. What `extended` added never counts."""
    areas: Value | float = 1
    for axis, taps, stride, pad in zip(
        window.axes, window.size, window.stride, window.before, strict=True
    ):
        margin = pad if counts_padding else 0
        low, high, count = -margin, shape[axis] + margin, total.shape[axis]
        if low <= -pad and (count - 1) * stride - pad + taps <= high:
            areas = areas * taps
            continue
        starts = _starts(count, stride, pad, taps)
        lengths = maximum(minimum(starts + taps, high) - maximum(starts, low), 1)
        areas = along(cast(lengths, total.dtype), axis, total.rank) * areas
    return areas


def adaptive_average_pool(images: Value, target: Shape) -> Value:
    """Averages the last axes down to the sizes in `target`."""
    axes = range(images.rank - len(target), images.rank)
    x = widen(images)
    pixels = images.shape[axes.start :]
    require(min(pixels) > 0, "needs pixels")
    if set(target) == {1}:
        return reduce_mean(images, axes)
    taps, rests = zip(*map(divmod, pixels, target), strict=True)
    if not any(rests):
        window = sliding(taps, taps, first_axis=axes.start)
        return cast(sum_pool(x, window) / math.prod(taps), images.dtype)
    for axis, old, new in zip(axes, pixels, target, strict=True):
        x = _averaged_bins(x, axis, old, new)
    return cast(x, images.dtype)


def _averaged_bins(x: Value, axis: int, old: int, new: int) -> Value:
    """Averages `new` stretches of an axis, which may overlap and differ in length by one.

    Each reads only its own elements. A product with a matrix of shares would spread a NaN to all.
    """
    bins, longest = iota((1, new), INT64), -(-old // new) + 1
    starts, stops = bins * old / new, ((bins + 1) * old + (new - 1)) / new
    places = starts + iota((longest, 1), INT64)
    taken = take(x, places, axis)
    trailing = (1,) * (x.rank - axis - 1)
    inside = reshape(places < stops, (longest, new, *trailing))
    sums = drop_axis(reduce_sum(select(inside, taken, 0), [axis]), axis)
    return sums / reshape(cast(stops - starts, x.dtype), (new, *trailing))
