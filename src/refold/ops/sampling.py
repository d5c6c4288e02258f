"""Reading images at places that are data."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from refold.ir.composites import widen
from refold.ir.contractions import matmul
from refold.ir.dtypes import BOOL, INT32, DType
from refold.ir.elementwise import add, cast, floor, minimum, multiply, select
from refold.ir.graph import Value
from refold.ir.indexing import gather
from refold.ir.types import Shape, require
from refold.ir.views import concat, full, positions_along, reshape
from refold.ir.windows import Window
from refold.ops.indexing import clipped
from refold.ops.shapes import equal_parts, expand_dims, pixels_of, stack


class Tap(NamedTuple):
    """Along one axis, a pixel that each point reads and its share. Both are [n, points]."""

    pixel: Value
    share: Value


def interpolated(images: Value, taps: Sequence[Sequence[Tap]]) -> Value:
    """Reads [n, c, *pixels] through the taps of each axis, as [n, c, points]. Outside, it is 0."""
    count, channels, *sizes = images.shape
    flat = reshape(images, (count, channels, math.prod(sizes)))
    terms = []
    for corner in itertools.product(*taps):
        offset, inside = full((), 0, corner[0].pixel.dtype), full((), True, BOOL)
        for (index, _), size in zip(corner, sizes, strict=True):
            offset, inside = offset * size + index, inside & (index >= 0) & (index < size)
        share = functools.reduce(multiply, [tap.share for tap in corner])
        # A share of 0 would not do: the pixel that stands in may be NaN.
        pixel = select(expand_dims(inside, 1), gather(flat, expand_dims(offset, 1), 2), 0)
        terms.append(pixel * expand_dims(share, 1))
    return functools.reduce(add, terms)


def _sampled(images: Value, y: Value, x: Value) -> Value:
    """Reads [n, c, h, w] bilinearly at the places [n, points], as [n, c, points]."""

    def neighbours(place: Value, size: int) -> list[Tap]:
        below, fraction = clipped(floor(place), -2, size), place - floor(place)
        pairs = ((below, 1 - fraction), (below + 1, fraction))
        return [Tap(at, select((at >= 0) & (at < size), share, 0)) for at, share in pairs]

    height, width = pixels_of(images)
    return interpolated(images, [neighbours(y, height), neighbours(x, width)])


def bilinear_sampler(data: Value, grid: Value) -> Value:
    """Reads images at the places in `grid` [n, 2, h, w], whose x and y run from -1 to 1."""
    height, width = pixels_of(data)
    target = pixels_of(grid)
    count, channels = data.shape[:2]
    require(grid.shape[:2] == (count, 2), "grid must have 2 channels for each image")
    x, y = equal_parts(reshape(widen(grid), (count, 2 * math.prod(target))), 2, 1)
    points = _sampled(widen(data), (y + 1) * ((height - 1) / 2), (x + 1) * ((width - 1) / 2))
    return cast(reshape(points, (count, channels, *target)), data.dtype)


def _places(pixels: Shape, dtype: DType) -> Value:
    """Each pixel's column and row, as [2, *pixels]."""
    return cast(stack([positions_along(axis, pixels, INT32) for axis in (1, 0)]), dtype)


def _centred(places: Value) -> Value:
    """Rescales places from pixels to the range -1 to 1."""
    height, width = places.shape[-2:]
    halves = [full((1, 1, 1), (size - 1) / 2, places.dtype) for size in (width, height)]
    return places / concat(halves, 0) - 1


def flow_grid(flow: Value) -> Value:
    """The grid for `bilinear_sampler` that moves each pixel by an optical flow."""
    require(flow.shape[1:2] == (2,), "a flow must have 2 channels")
    return _centred(flow + _places(pixels_of(flow), flow.dtype))


def affine_grid(maps: Value, target_shape: Shape) -> Value:
    """The grid for `bilinear_sampler` that applies an affine map to each image."""
    require(maps.shape[1:] == (6,), "an affine map must have 6 numbers for each image")
    require(len(target_shape) == 2 and min(target_shape) > 0, "target_shape must have 2 sizes")
    count, points = maps.shape[0], math.prod(target_shape)
    places = reshape(_centred(_places(target_shape, maps.dtype)), (2, points))
    places = concat([places, full((1, points), 1, maps.dtype)], 0)
    return reshape(matmul(reshape(maps, (2 * count, 3)), places), (count, 2, *target_shape))


def deformed(data: Value, offset: Value, mask: Value | None, window: Window, groups: int) -> Value:
    """The patches of a deformable convolution, [n, c * taps, windows]: each tap moves by its
    offset."""
    count, channels = data.shape[:2]
    height, width = pixels_of(data)
    target = window.slide(data.shape)[2:]
    for x, name, each in ((offset, "offset", 2), (mask, "mask", 1)):
        shape = (count, groups * window.taps * each, *target)
        require(x is None or x.shape == shape, f"{name} must have shape {shape}")
    require(channels % groups == 0, f"{channels} channels cannot form {groups} deformable groups")
    grid = *window.size, *target
    points = count * groups, window.taps * math.prod(target)
    shifts = equal_parts(reshape(widen(offset), (count * groups, window.taps, 2, *target)), 2, 2)
    places = []
    for axis, shift in enumerate(shifts):
        taps, windows = (positions_along(at, grid, INT32) for at in (axis, axis + 2))
        still = windows * window.stride[axis] + taps * window.dilation[axis] - window.before[axis]
        places.append(reshape(shift, points) + reshape(cast(still, shift.dtype), points[1:]))
    y, x = places
    weights = full(points, 1, y.dtype) if mask is None else cast(reshape(mask, points), y.dtype)
    if mask is None:  # the first version holds the last pixel, and ends sharply at the first
        weights = select((y >= 0) & (y < height) & (x >= 0) & (x < width), weights, 0)
        y, x = minimum(y, height - 1), minimum(x, width - 1)
    images = reshape(widen(data), (count * groups, channels // groups, height, width))
    seen = _sampled(images, y, x) * reshape(weights, (points[0], 1, points[1]))
    return cast(reshape(seen, (count, channels * window.taps, *target)), data.dtype)
