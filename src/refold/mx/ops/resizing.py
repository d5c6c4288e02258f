"""Operators that resize or crop images."""

import functools
import math
from typing import Literal

import numpy as np

from refold.ir.composites import sum_pool, widen
from refold.ir.contractions import matmul
from refold.ir.elementwise import add, cast, floor, maximum, minimum, select
from refold.ir.graph import Value
from refold.ir.indexing import take
from refold.ir.reductions import reduce_mean
from refold.ir.types import FLOAT32, INT32, INT64, Shape, replaced, require
from refold.ir.views import (
    concat,
    iota,
    move_axis,
    reshape,
    slice_axis,
    transpose,
)
from refold.mx.ops.attributes import Count, Settings
from refold.mx.ops.layers import deconvolution, sliding
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, dtype_of_first
from refold.mx.ops.shaping import along, repeat


def pixels_of(images: Value) -> Shape:
    require(images.rank == 4, f"needs images of 4 dimensions, not {images.rank}")
    return images.shape[2:]


def _kernel_size(scale: int) -> int:
    return 2 * scale - scale % 2


def _upsampling_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if settings.sample_type == "bilinear":
        require(len(inputs) == 2, "bilinear sampling takes data and a weight")
        data, size = inputs[0].shape or (), _kernel_size(settings.scale)
        inputs[1].learn_shape((data[1] if len(data) > 1 else None, 1, size, size))


@operator(
    "UpSampling",
    shapes=_upsampling_shapes,
    named_inputs=lambda s: ("data", "weight") if s.sample_type == "bilinear" else (),
    initial={"weight": '["bilinear", {}]'},
)
def upsampling(
    *data: Value,
    scale: Count,
    num_filter: int = 0,
    sample_type: Literal["bilinear", "nearest"],
    multi_input_mode: Literal["concat", "sum"] = "concat",
) -> Value:
    target = [size * scale for size in pixels_of(data[0])]
    if sample_type == "bilinear":
        channels, size, pad = data[0].shape[1], _kernel_size(scale), scale // 2
        return deconvolution(
            *data,
            kernel=(size, size),
            stride=(scale, scale),
            pad=(pad, pad),
            num_filter=channels,
            num_group=channels,
        )
    grown = []
    for x in data:
        for axis, old, new in zip((2, 3), pixels_of(x), target, strict=True):
            require(old > 0 and new % old == 0, f"{old} pixels cannot be repeated to give {new}")
            x = repeat(x, repeats=new // old, axis=axis)
        grown.append(x)
    return concat(grown, 1) if multi_input_mode == "concat" else functools.reduce(add, grown)


@operator("Crop")
def crop(
    *data: Value, offset: Shape = (0, 0), h_w: Shape = (0, 0), center_crop: bool = False
) -> Value:
    require(len(data) <= 2, "takes data and at most one reference")
    require(len(offset) == len(h_w) == 2, "offset and h_w must each have 2 sizes")
    x, target = data[0], pixels_of(data[1]) if data[1:] else h_w
    for axis, old, new, start in zip((2, 3), pixels_of(x), target, offset, strict=True):
        start = (old - new) // 2 if center_crop else start
        require(0 <= start < start + new <= old, f"cannot take {new} of {old} pixels from {start}")
        x = slice_axis(x, axis, start, start + new)
    return x


@operator("_contrib_AdaptiveAvgPooling2D")
def adaptive_average(
    data: Value,
    *,
    output_size: tuple[Count, ...] | None = (),
    # MXNet 2.0 writes the attributes of Pooling here too, and does not read them.
    kernel: str = "",
    pool_type: str = "",
    global_pool: str = "",
    pooling_convention: str = "",
    stride: str = "",
    pad: str = "",
    p_value: str = "",
    count_include_pad: str = "",
    layout: str = "",
) -> Value:
    sizes, pixels = output_size or (1,), pixels_of(data)
    require(len(sizes) <= 2 and min(pixels) > 0, "needs pixels, and 1 or 2 output sizes")
    target, x = (sizes[0], sizes[-1]), widen(data)
    if target == (1, 1):
        return reduce_mean(data, (2, 3))
    taps, rests = zip(*map(divmod, pixels, target), strict=True)
    if not any(rests):
        return cast(sum_pool(x, sliding(taps, taps, (), ())) / math.prod(taps), data.dtype)
    for axis, old, new in zip((2, 3), pixels, target, strict=True):
        bins, places = iota((1, new), INT64), iota((old, 1), INT64)
        starts, stops = bins * old / new, ((bins + 1) * old + (new - 1)) / new
        shares = select((starts <= places) & (places < stops), 1 / cast(stops - starts, x.dtype), 0)
        rows = move_axis(x, axis, 3)
        flat = reshape(rows, (math.prod(rows.shape[:3]), old))
        x = move_axis(reshape(matmul(flat, shares), replaced(rows.shape, 3, new)), 3, axis)
    return cast(x, data.dtype)


def _stretched(x: Value, axis: int, new: int, align_corners: bool) -> Value:
    """Linear interpolation along one axis."""
    old, places = x.shape[axis], cast(iota((new,), INT32), x.dtype)
    if new == old:
        return x
    if align_corners:
        places = places * ((old - 1) / max(new - 1, 1))
    else:
        places = maximum((places + 0.5) * (old / new) - 0.5, 0)
    below, fraction = cast(places, INT32), along(places - floor(places), axis, x.rank)
    above = minimum(below + 1, old - 1)
    return take(x, below, axis) * (1 - fraction) + take(x, above, axis) * fraction


def _resized(mode: str, old: int, given: int, scale: float | None) -> int:
    if mode.startswith("to_"):
        wrong = old % 2 != mode.startswith("to_odd")
        return old + wrong * (1 if mode.endswith("up") else -1)
    if scale is None:
        require(mode == "size", "mode 'odd_scale' needs scale_height and scale_width")
        return given
    require(0 < scale < 2**31, f"a scale must be above 0, not {scale}")
    odd = int(mode == "odd_scale" and old % 2)
    return int(np.float32(scale) * np.float32(old - odd)) + odd


@operator(
    "_contrib_BilinearResize2D",
    dtypes=dtype_of_first,
    takes_optional=lambda settings: settings.mode == "like",
)
def bilinear_resize(
    data: Value,
    like: Value | None = None,
    *,
    height: Count = 1,
    width: Count = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: Literal[
        "like", "odd_scale", "size", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"
    ] = "size",
    align_corners: bool = True,
) -> Value:
    asked = zip(pixels_of(data), (height, width), (scale_height, scale_width), strict=True)
    rows, columns = pixels_of(like) if like else [_resized(mode, *each) for each in asked]
    wide = _stretched(cast(data, max(data.dtype, FLOAT32)), 3, columns, align_corners)
    return cast(_stretched(wide, 2, rows, align_corners), data.dtype)


@operator("depth_to_space")
def depth_to_space(data: Value, *, block_size: Count) -> Value:
    (height, width), (count, channels), side = pixels_of(data), data.shape[:2], block_size
    require(data.size > 0, "data cannot be empty")
    depth, rest = divmod(channels, side * side)
    require(not rest, f"{channels} channels cannot fill blocks of {side} by {side}")
    blocks = transpose(reshape(data, (count, side, side, depth, height, width)), (0, 3, 4, 1, 5, 2))
    return reshape(blocks, (count, depth, height * side, width * side))


@operator("space_to_depth")
def space_to_depth(data: Value, *, block_size: Count) -> Value:
    (height, width), (count, channels), side = pixels_of(data), data.shape[:2], block_size
    require(data.size > 0, "data cannot be empty")
    require(height % side == width % side == 0, f"the pixels do not fill blocks of {side}")
    rows, columns = height // side, width // side
    blocks = reshape(data, (count, channels, rows, side, columns, side))
    depth = channels * side * side
    return reshape(transpose(blocks, (0, 3, 5, 1, 2, 4)), (count, depth, rows, columns))
