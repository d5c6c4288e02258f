"""Preparing pictures [..., height, width, channels], whose colours run from 0 to 255."""

import functools
import math

import numpy as np

from refold.ir.constants import constant
from refold.ir.dtypes import FLOAT32, INT32, Array, DType, wider
from refold.ir.elementwise import add, cast, clip, equal, floor, maximum, minimum, select
from refold.ir.graph import Value
from refold.ir.indexing import take
from refold.ir.reductions import reduce_mean
from refold.ir.types import require
from refold.ir.views import concat, reverse, slice_axis
from refold.ops.shapes import along, equal_parts

NEAREST, LINEAR, CUBIC, AREA, LANCZOS = range(5)  # OpenCV's numbers
LUMA = np.array([0.299, 0.587, 0.114], np.float32)

# The principal components of ImageNet's colours.
EIGENVALUES = np.array([55.46, 4.794, 1.148])
EIGENVECTORS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)


def taps(old: int, new: int, method: int) -> tuple[Array, Array]:
    """For each tap and each new position, which old position it reads and with what weight."""
    scale, positions = old / new, np.arange(new)
    starts = positions * scale
    if method == NEAREST:
        return starts.astype(int)[None], np.ones((1, new))
    if method == AREA:
        places = starts.astype(int) + np.arange(math.ceil(scale) + 1)[:, None]
        covered = np.minimum(places + 1, starts + scale) - np.maximum(places, starts)
        return places, covered.clip(0) / scale
    reach = {LINEAR: 1, CUBIC: 2, LANCZOS: 4}[method]
    centres = starts + (scale - 1) / 2
    places = np.floor(centres).astype(int) + np.arange(1 - reach, 1 + reach)[:, None]
    d = np.abs(places - centres)
    if method == LINEAR:
        weights = 1 - d
    elif method == CUBIC:  # Keys' kernel, with a = -0.75
        weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    else:
        weights = np.sinc(d) * np.sinc(d / reach)
    return places, weights / weights.sum(0)


def _real(x: Value) -> Value:
    """Casts to a float of at least 32 bits."""
    return cast(x, wider(x.dtype, FLOAT32) if x.dtype.kind == "f" else FLOAT32)


def _saturated(x: Value, dtype: DType) -> Value:
    """Casts to `dtype`. Integers drop their fraction, and stop at the ends of their range."""
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        x = clip(x, limits.min, limits.max)
    return cast(x, dtype)


def _resampled(x: Value, axis: int, new: int, method: int) -> Value:
    if x.shape[axis] == new:
        return x
    terms = []
    for places, weights in zip(*taps(x.shape[axis], new, method), strict=True):
        seen = _real(take(x, constant(places.clip(0, x.shape[axis] - 1).astype(INT32)), axis))
        terms.append(
            seen * along(constant(weights.astype(FLOAT32).astype(seen.dtype)), axis, x.rank)
        )
    return functools.reduce(add, terms)


def resize(x: Value, height: int, width: int, method: int) -> Value:
    y = _real(_resampled(_resampled(x, x.rank - 3, height, method), x.rank - 2, width, method))
    return _saturated(y if x.dtype.kind == "f" else floor(y + 0.5), x.dtype)


def crop(x: Value, left: int, top: int, width: int, height: int) -> Value:
    rows, columns = x.shape[-3:-1]
    require(
        0 <= left < left + width <= columns and 0 <= top < top + height <= rows,
        f"a crop of {width} x {height} at ({left}, {top}) is not inside {columns} x {rows}",
    )
    return slice_axis(slice_axis(x, x.rank - 3, top, top + height), x.rank - 2, left, left + width)


def flipped(x: Value, axis: int, condition: Value) -> Value:
    """Reverses an axis if `condition` holds."""
    return select(condition, reverse(x, axis % x.rank), x)


def _is_grey(x: Value) -> bool:
    require(x.shape[-1] in (1, 3), f"needs 1 or 3 channels on the last axis, not {x.shape[-1]}")
    return x.shape[-1] == 1


def _luma(x: Value) -> Value:
    if _is_grey(x):
        return _real(x)
    planes = zip(equal_parts(_real(x), 3, x.rank - 1), LUMA.tolist(), strict=True)
    terms: list[Value] = [plane * weight for plane, weight in planes]
    return functools.reduce(add, terms)


def _blended(x: Value, anchor: Value | float, kept: Value) -> Value:
    """Computes x * kept + anchor * (1 - kept), in the type of `x`."""
    real = _real(x)
    kept = cast(kept, real.dtype)
    return _saturated(real * kept + (1 - kept) * anchor, x.dtype)


def scale_brightness(x: Value, factor: Value) -> Value:
    return _blended(x, 0, factor)


def scale_contrast(x: Value, factor: Value) -> Value:
    return _blended(x, reduce_mean(_luma(x), [x.rank - 3, x.rank - 2]), factor)


def scale_saturation(x: Value, factor: Value) -> Value:
    return x if _is_grey(x) else _blended(x, _luma(x), factor)


def turn_hue(x: Value, turns: Value) -> Value:
    """Turns each pixel round the colour wheel, which keeps its strongest and weakest level."""
    if _is_grey(x):
        return x
    red, green, blue = equal_parts(_real(x), 3, x.rank - 1)
    high = maximum(maximum(red, green), blue)
    chroma = high - minimum(minimum(red, green), blue)
    beyond_red = select(equal(high, green), 2 * chroma + blue - red, 4 * chroma + red - green)
    sixths = select(equal(high, red), green - blue, beyond_red) / select(chroma > 0, chroma, 1)
    sixths = sixths + cast(turns, sixths.dtype) * 6

    def channel(start: int) -> Value:
        place = sixths + start
        place = place - 6 * floor(place / 6)
        return high - chroma * clip(minimum(place, 4 - place), 0, 1)

    y = concat([channel(start) for start in (5, 3, 1)], x.rank - 1)
    return _saturated(y if x.dtype.kind == "f" else floor(y + 0.5), x.dtype)


def add_lighting(x: Value, amounts: Value) -> Value:
    """Adds so much of each principal component to every pixel."""
    if _is_grey(x):
        return x
    real = _real(x)
    components = map(constant, (EIGENVECTORS * EIGENVALUES).T.astype(real.dtype))
    pairs = zip(components, equal_parts(cast(amounts, real.dtype), 3, 0), strict=True)
    return _saturated(real + functools.reduce(add, [c * amount for c, amount in pairs]), x.dtype)
