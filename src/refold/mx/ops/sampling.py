"""Operators that read images at displaced places, which most of them take as data."""

import functools
import itertools
import math
from typing import Literal

from refold.ir.composites import widen
from refold.ir.contractions import matmul
from refold.ir.elementwise import add, cast, floor, minimum, select
from refold.ir.graph import Value
from refold.ir.indexing import gather
from refold.ir.types import INT32, DType, Shape, require
from refold.ir.views import (
    concat,
    full,
    positions_along,
    reshape,
)
from refold.ir.windows import Window
from refold.mx.ops.attributes import Count, Settings
from refold.mx.ops.indexing import clipped
from refold.mx.ops.layers import convolution, convolution_shapes, sliding
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, tie_shapes
from refold.mx.ops.resizing import pixels_of
from refold.mx.ops.slicing import equal_parts, stack
from refold.ops.correlation import correlation


def _sampled(images: Value, y: Value, x: Value) -> Value:
    """[n, c, h, w] at the points [n, count], as [n, c, count]. Outside, pixels are 0."""
    count, channels, height, width = images.shape
    flat = reshape(images, (count, channels, height * width))

    def neighbours(place: Value, size: int) -> list[tuple[Value, Value]]:
        place = reshape(place, (count, 1, place.shape[1]))
        below, fraction = clipped(floor(place), -2, size), place - floor(place)
        pairs = ((below, 1 - fraction), (below + 1, fraction))
        return [(at, select((at >= 0) & (at < size), share, 0)) for at, share in pairs]

    corners = itertools.product(neighbours(y, height), neighbours(x, width))
    terms = [gather(flat, row * width + column, 2) * (a * b) for (row, a), (column, b) in corners]
    return functools.reduce(add, terms)


@operator("BilinearSampler")
def bilinear_sampler(data: Value, grid: Value) -> Value:
    (height, width), target = pixels_of(data), pixels_of(grid)
    count, channels = data.shape[:2]
    require(grid.shape[:2] == (count, 2), "grid must have 2 channels for each image")
    x, y = equal_parts(reshape(widen(grid), (count, 2 * math.prod(target))), 2, 1)
    points = _sampled(widen(data), (y + 1) * ((height - 1) / 2), (x + 1) * ((width - 1) / 2))
    return cast(reshape(points, (count, channels, *target)), data.dtype)


def _places(pixels: Shape, dtype: DType) -> Value:
    """[2, *pixels]: each pixel's column and row."""
    return cast(stack(*[positions_along(axis, pixels, INT32) for axis in (1, 0)]), dtype)


def _centred(places: Value) -> Value:
    """From pixels to the range -1 to 1."""
    height, width = places.shape[-2:]
    halves = [full((1, 1, 1), (size - 1) / 2, places.dtype) for size in (width, height)]
    return places / concat(halves, 0) - 1


@operator("GridGenerator")
def grid_generator(
    data: Value, *, transform_type: Literal["affine", "warp"], target_shape: Shape = (0, 0)
) -> Value:
    if transform_type == "warp":
        require(data.shape[1:2] == (2,), "a flow must have 2 channels")
        return _centred(data + _places(pixels_of(data), data.dtype))
    require(data.shape[1:] == (6,), "an affine map must have 6 numbers for each image")
    require(len(target_shape) == 2 and min(target_shape) > 0, "target_shape must have 2 sizes")
    count, points = data.shape[0], math.prod(target_shape)
    places = reshape(_centred(_places(target_shape, data.dtype)), (2, points))
    places = concat([places, full((1, points), 1, data.dtype)], 0)
    return reshape(matmul(reshape(data, (2 * count, 3)), places), (count, 2, *target_shape))


@operator("SpatialTransformer")
def spatial_transformer(
    data: Value,
    loc: Value,
    *,
    target_shape: Shape = (0, 0),
    transform_type: Literal["affine"],
    sampler_type: Literal["bilinear"],
) -> Value:
    grid = grid_generator(loc, transform_type=transform_type, target_shape=target_shape)
    return bilinear_sampler(data, grid)


def _deformed(data: Value, offset: Value, mask: Value | None, window: Window, groups: int) -> Value:
    """[n, c * taps, windows]: what each tap sees, once it has been moved."""
    (count, channels), (height, width) = data.shape[:2], pixels_of(data)
    target = window.slide(data.shape)[2:]
    for x, name, each in ((offset, "offset", 2), (mask, "mask", 1)):
        shape = (count, groups * window.taps * each, *target)
        require(x is None or x.shape == shape, f"{name} must have shape {shape}")
    require(channels % groups == 0, f"{channels} channels cannot form {groups} deformable groups")
    grid, points = (*window.size, *target), (count * groups, window.taps * math.prod(target))
    shifts = equal_parts(reshape(widen(offset), (count * groups, window.taps, 2, *target)), 2, 2)
    places = []
    for axis, shift in enumerate(shifts):
        taps, windows = (positions_along(at, grid, INT32) for at in (axis, axis + 2))
        still = windows * window.stride[axis] + taps * window.dilation[axis] - window.before[axis]
        places.append(reshape(shift, points) + reshape(cast(still, shift.dtype), points[1:]))
    y, x = places
    weights = cast(reshape(mask, points), y.dtype) if mask else full(points, 1, y.dtype)
    if mask is None:  # the first version holds the last pixel, and ends sharply at the first
        weights = select((y >= 0) & (y < height) & (x >= 0) & (x < width), weights, 0)
        y, x = minimum(y, height - 1), minimum(x, width - 1)
    images = reshape(widen(data), (count * groups, channels // groups, height, width))
    seen = _sampled(images, y, x) * reshape(weights, (points[0], 1, points[1]))
    return cast(reshape(seen, (count, channels * window.taps, *target)), data.dtype)


def _deformable_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    convolution_shapes(settings, [inputs[0], *inputs[-1 if settings.no_bias else -2 :]], outputs)


def _deformable(name: str, modulated: bool) -> None:
    def inputs(settings: Settings) -> list[str]:
        return ["data", "offset", *["mask"] * modulated, "weight"] + ["bias"] * (
            not settings.no_bias
        )

    old, new = f"_contrib_{name.title().replace('_', '')}", f"_npx_{name}"

    @operator(old, new, shapes=_deformable_shapes, named_inputs=inputs)
    def lower(
        data: Value,
        offset: Value,
        mask: Value | None,
        weight: Value,
        bias: Value | None = None,
        *,
        kernel: tuple[Count, ...],
        stride: Shape = (),
        dilate: Shape = (),
        pad: Shape = (),
        num_filter: Count,
        num_group: Count = 1,
        num_deformable_group: Count = 1,
        no_bias: bool = False,
        im2col_step: int = 64,
        layout: Literal["NCHW"] | None = None,
    ) -> Value:
        window = sliding(kernel, stride, dilate, pad)
        seen = _deformed(data, offset, mask, window, num_deformable_group)
        filters = reshape(weight, (num_filter, weight.size // num_filter, 1, 1))
        return convolution(
            seen, filters, bias, kernel=(1, 1), num_filter=num_filter, num_group=num_group
        )


_deformable("deformable_convolution", modulated=False)
_deformable("modulated_deformable_convolution", modulated=True)


@operator("Correlation", shapes=lambda _, ins, outs: tie_shapes(*ins))
def correlate(
    data1: Value,
    data2: Value,
    *,
    kernel_size: Count = 1,
    max_displacement: int = 1,
    stride1: Count = 1,
    stride2: Count = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
) -> Value:
    pixels_of(data1)
    require(kernel_size % 2 == 1, f"kernel_size must be odd, not {kernel_size}")
    require(
        min(max_displacement, pad_size) >= 0, "max_displacement and pad_size cannot be negative"
    )
    return correlation(
        data1, data2, kernel_size, stride1, max_displacement, stride2, pad_size, is_multiply
    )
